import { randomUUID } from 'node:crypto';
import { status } from '@grpc/grpc-js';
import type { Logger } from 'pino';
import { v1 } from '../../proto/contract.js';
import type { Backend, Ending } from '../backends/backend.js';
import { Refusal, unavailable } from '../ground/refusal.js';
import { checkImages, checkSubmission } from './check-submission.js';
import { Control } from './control.js';
import { FleetMember, type WeightFolders } from './fleet-member.js';
import { GatewayStream, type GenerateCall } from './gateway-stream.js';
import { createMetrics } from './metrics.js';
import { logContext } from './request-record.js';
import { type QueueLimits, SequenceTable } from './sequence-table.js';

export interface ServiceOptions extends QueueLimits, WeightFolders {
  backend: Backend;
  description: v1.DescribeResponse;
  heartbeatMs: number;
  /** How much may wait for one gateway before its stream is closed. */
  maxBacklogBytes?: number;
  logger: Logger;
}

const endings = ({ sequences }: v1.Submission, ending: Ending) =>
  sequences.map(({ attempt, outputIds }) => ({ attempt, start: outputIds.length, ...ending }));

/** What the calls of tokenwire.v1.WorkerService do, over any backend. */
export class WorkerService {
  readonly metrics: ReturnType<typeof createMetrics>;
  readonly table: SequenceTable;
  readonly control: Control;
  readonly fleet: FleetMember;
  private readonly instance = randomUUID();
  private readonly streams = new Set<GatewayStream>();
  private draining = false;

  constructor(private readonly options: ServiceOptions) {
    const { backend, logger } = options;
    this.metrics = createMetrics({ status: () => this.status(), counters: () => backend.counters() });
    this.table = new SequenceTable(backend, options, { logger, metrics: this.metrics });
    this.control = new Control(backend, this.table);
    this.fleet = new FleetMember(backend, this.control, options, () => {
      const { epoch, weightVersion, pause, asleep } = this.fleet.state;
      logger.info({ epoch, weightVersion, pause: v1.PauseMode[pause], asleep }, 'fleet state applied');
      this.announce();
      this.table.emit('change');
    });
  }

  get ready(): boolean {
    return !this.draining && !this.fleet.lacksWeights;
  }

  status(): v1.WorkerStatus {
    const { backend, heartbeatMs, maxQueuedRequests, maxQueuedTokens } = this.options;
    const { running, size } = this.table;
    return new v1.WorkerStatus({
      instance: this.instance,
      slots: backend.slots,
      running,
      queued: Math.max(0, size - running),
      state: this.fleet.state,
      draining: this.draining,
      device: backend.device,
      heartbeatMs,
      outputAsPrompt: backend.outputAsPrompt,
      readsImages: backend.readsImages,
      cache: backend.counters().cache,
      mostSequences: backend.slots + maxQueuedRequests,
      mostQueuedTokens: maxQueuedTokens,
      adapterLimits: backend.adapterLimits,
      canSleep: Boolean(backend.prepareWake),
      loadsInPlace: Boolean(backend.inPlace),
      ...backend.inPlace?.status(),
      broadcast: backend.broadcasts?.status(),
      lackedSnapshots: this.fleet.snapshots.lacked(this.fleet.state),
      heldAdapters: backend.heldAdapters?.(),
    });
  }

  /** Sends the status to every gateway. This is also the heartbeat. */
  announce(streams: Iterable<GatewayStream> = this.streams): void {
    const message = { status: this.status(), weightVersion: this.fleet.state.weightVersion };
    for (const stream of streams) stream.send(message);
  }

  generate(call: GenerateCall): void {
    const { logger, maxBacklogBytes = 128 * 1024 * 1024 } = this.options;
    const peer = call.getPeer();
    const stream = new GatewayStream(call, maxBacklogBytes, (problem) => {
      logger[problem ? 'warn' : 'debug']({ peer, sequences: stream.attempts.size, problem }, 'gateway stream closed');
      this.streams.delete(stream);
      this.table.cancel(stream, stream.attempts.keys());
    });
    this.streams.add(stream);
    call.on('data', (request: v1.GenerateRequest) => {
      // Submissions come first, since one message may also cancel them.
      for (const submission of request.submissions) if (stream.open) this.submit(stream, submission);
      this.table.cancel(stream, request.cancel);
    });
    this.announce([stream]);
  }

  /** Resolves once the state is in force. A newer state, such as a resume, ends the wait for running sequences. */
  async applyState(state: v1.FleetState | null): Promise<void> {
    await this.fleet.apply(state);
    const waits = (each: v1.FleetState | null) => each?.pause === v1.PauseMode.PAUSE_MODE_WAIT && !each.asleep;
    await this.control.settle(() => waits(state) && waits(this.fleet.state));
  }

  /** Hands back the queue, lets running sequences finish or move until the deadline, and then ends every stream. */
  async drain(timeoutMs: number): Promise<void> {
    this.draining = true;
    this.announce();
    const evict = () =>
      this.table.evict(unavailable('The worker reached its drain deadline.'), this.fleet.state.weightVersion);
    const deadline = setTimeout(evict, timeoutMs);
    await this.control.drain();
    clearTimeout(deadline);
    for (const stream of this.streams) stream.end();
  }

  private submit(stream: GatewayStream, submission: v1.Submission): void {
    const attempts = new Set(submission.sequences.map(({ attempt }) => attempt));
    if (attempts.size === 0) return;
    if (attempts.size < submission.sequences.length || [...attempts].some((attempt) => stream.attempts.has(attempt))) {
      // An error update could not say which of the two sequences it is about.
      stream.fail(status.INVALID_ARGUMENT, 'An attempt number was used twice on one stream.');
      return;
    }
    const { epoch, weightVersion } = this.fleet.state;
    try {
      if (this.draining) throw unavailable('The worker is draining.');
      if (submission.epoch > epoch) throw unavailable(`The worker is at epoch ${epoch}, behind ${submission.epoch}.`);
      checkSubmission(submission, this.options.description);
      checkImages(submission, this.options.description, Boolean(this.options.backend.readsImages));
      this.fleet.snapshots.check(submission, this.fleet.state);
      if (this.control.isOrphan(submission)) {
        const updates = endings(submission, { finishReason: v1.FinishReason.FINISH_REASON_ABORT });
        stream.send({ accepted: [...attempts], updates, weightVersion });
      } else this.table.submit(stream, submission);
    } catch (refusal) {
      if (!(refusal instanceof Refusal)) throw refusal;
      const code = v1.ErrorCode[refusal.code].replace('ERROR_CODE_', '').toLowerCase();
      this.metrics.refused.inc({ code });
      this.options.logger.info({ ...logContext(submission), code, param: refusal.param }, 'request refused');
      stream.send({ updates: endings(submission, refusal.ending), weightVersion });
    }
  }
}
