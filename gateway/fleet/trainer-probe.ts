// Compares what staged weights compute with what the trainer's own do, which shows an update that has not really arrived.
import { meanGap, type Probe } from '../../proto/contract.js';
import { ApiError } from '../ground/errors.js';

export interface TrainerProbe {
  tokenIds: number[];
  /** The trainer's, of all but the first token. */
  logprobs: number[];
  /** What the trainer computed them in. If absent, the type that the weights are stored in. */
  dtype?: string;
  tolerance?: number;
}

/** What a reply says of its probe. The gap is the largest of any worker, or null if the check waits for a wake. */
export interface ProbeResult {
  mean_gap: number | null;
  tolerance: number;
}

/** The mean gap, in nats, that right weights stay well within. docs/weights.md has the measurements. */
const TOLERANCES: Record<string, number> = { float32: 0.001, float16: 0.03, bfloat16: 0.15, int8: 0.2 };
/** For another engine's quantization, which has not been measured. */
const OTHER_TOLERANCE = 0.4;

const toleranceOf = (precision: string) => TOLERANCES[precision] ?? OTHER_TOLERANCE;

/** One update's probe, as the workers answer it. */
export class ProbeCheck {
  private gap: number | null = null;
  private storedDtype = '';

  /** `precision` is the pool's. */
  constructor(
    private readonly probe: TrainerProbe,
    private readonly precision: string,
  ) {}

  get tokenIds(): number[] {
    return this.probe.tokenIds;
  }

  /** The probe with its tolerance. The coarser of the two sides decides the default. */
  get expected(): Probe {
    const { tokenIds, logprobs, dtype, tolerance } = this.probe;
    const usual = Math.max(toleranceOf(this.precision), toleranceOf(dtype ?? (this.storedDtype || 'float32')));
    return { tokenIds, logprobs, tolerance: tolerance ?? usual };
  }

  get result(): ProbeResult {
    return { mean_gap: this.gap, tolerance: this.expected.tolerance };
  }

  /** Takes a worker's answer to its staging, which has no logprobs if the worker could not score. */
  take(address: string, { logprobs, storedDtype }: { logprobs: number[]; storedDtype: string }): void {
    this.storedDtype = storedDtype;
    if (logprobs.length === 0) return;
    const { expected } = this;
    const gap = meanGap(logprobs, expected.logprobs);
    if (!(gap <= expected.tolerance)) throw this.mismatch(address, gap);
    this.gap = Math.max(this.gap ?? 0, gap);
  }

  expectScored(): void {
    if (this.gap !== null) return;
    const problem = 'No worker can score the probe now: their engines are asleep, or their devices are full.';
    throw new ApiError('conflict', `${problem} Wake the pool, or send no probe.`, 'probe', 'probe_not_scored');
  }

  private mismatch(address: string, gap: number): ApiError {
    const message =
      `On worker ${address}, the probe's logprobs differ from the trainer's by a mean of ${gap.toPrecision(3)}, and the ` +
      `tolerance is ${this.expected.tolerance}. The update is refused. Look for a tensor that is stale or transposed, ` +
      "or an adapter that is missing or on another base. If the cause is rounding, give the probe the trainer's dtype or a tolerance.";
    return new ApiError('unprocessable', message, 'probe', 'probe_mismatch');
  }
}
