// Follows a trainer that publishes deltas in a folder. A version is made ahead of its update, while the pool still serves.
import { existsSync } from 'node:fs';
import { resolve } from 'node:path';
import { ApiError, invalid } from '../../ground/errors.js';
import { randomId } from '../../ground/random-id.js';
import { Checkpoints, type Taken } from '../checkpoints.js';
import type { Intake } from '../intake.js';
import { findFiles, findWeightFiles } from '../weight-files.js';
import type { WeightOptions, WeightUpdate } from '../weight-updater.js';
import { type Patching, wrongBase } from './patching.js';
import { findDelta, isWhole, slimeFolder } from './publishers.js';
import type { Run, RunRecord } from './run-record.js';

type Settings = Pick<WeightUpdate, 'label' | 'abort' | 'probe'>;

export interface PublishedDeps {
  record: RunRecord;
  patching: Patching;
  intake: Intake;
  update(update: WeightUpdate): Promise<string>;
}

const outOfTurn = (message: string) => new ApiError('conflict', message);
const NOT_BEGUN = 'No run of deltas has begun. Call /init_weight_transfer_engine first.';

/** A set that is there already, and is not the caller's to remove. */
const existing = (digest: string): Taken => ({ digest, manifest: '{}', created: false });

export class PublishedDeltas {
  private readonly roots: string[];
  private readonly kept: Checkpoints;
  /** A trainer calls once for each engine that it sees. The later calls find the version made. */
  private making: Promise<unknown> = Promise.resolve();
  private lastMade: Taken | undefined;

  constructor(
    { weightsRoot = [], checkpointDir = '' }: WeightOptions,
    private readonly deps: PublishedDeps,
  ) {
    this.roots = weightsRoot;
    this.kept = new Checkpoints(checkpointDir);
  }

  /** slime's and Miles's. A run begins with version 0, or with any version that goes back. */
  async pull(source: string, alias: string, target: number): Promise<void> {
    const folder = await this.allowed(source);
    const fresh = this.newRun({ by: 'slime', folder });
    const run = await this.deps.record.change((last) => {
      const goesOn = last?.by === 'slime' && last.folder === folder && target > 0 && target >= (last.target ?? 0);
      return { ...(goesOn ? last : fresh), alias: resolve(alias), target };
    });
    if (target > 0) await this.make(run);
  }

  /** The update, if `folder` stands for what was pulled. Once that has served, a real folder of that name comes first. */
  async loadPulled(folder: string, settings: Settings): Promise<string | undefined> {
    const run = await this.runIfAny();
    if (run?.alias !== resolve(folder) || (run.served?.version === run.target && existsSync(folder))) return undefined;
    return this.load(run, settings);
  }

  /** `model` may be a name on the Hub, or a path on the trainer's machine. The pool must then have started with it. */
  async beginSkyrl(model: string): Promise<void> {
    this.expectRoots();
    const baseFolder = await this.allowed(model).catch(() => undefined);
    await this.deps.record.change(() => this.newRun({ by: 'skyrl', baseFolder }));
  }

  async beginVllm(patchDir: string, baseVersion: number): Promise<void> {
    const folder = await this.allowed(patchDir, true);
    await this.deps.record.change((last) => {
      // These patches have no checksum, so nothing later would tell.
      const baseUsed = last?.by === 'vllm' && Boolean(last.made || last.baseUsed);
      if (baseUsed && last.baseVersion !== baseVersion) {
        const problem = `The pool started from version ${last.baseVersion}, not ${baseVersion}.`;
        throw wrongBase(`${problem} Start it again from that checkpoint.`);
      }
      return this.newRun({ by: 'vllm', folder, baseVersion, baseUsed });
    });
  }

  /** Whether vLLM's steps of an update are about deltas, and not about a broadcast. */
  async takesSteps(): Promise<boolean> {
    const run = await this.runIfAny();
    return run !== undefined && run.by !== 'slime';
  }

  async end(): Promise<void> {
    if (this.roots.length > 0) await this.deps.record.change(() => undefined);
  }

  async start(): Promise<void> {
    await this.deps.record.change((run) => run && { ...run, target: undefined });
  }

  /** Makes the version that `finish` will switch to. */
  async fetch(target: number, source?: string): Promise<void> {
    const given = source && (await this.allowed(source));
    const run = await this.deps.record.change((last) => {
      if (!last || last.by === 'slime') throw outOfTurn(NOT_BEGUN);
      const newest = last.made?.version ?? last.baseVersion;
      if (target < newest) throw wrongBase(`The run has reached version ${newest}, and cannot go back to ${target}.`);
      return { ...last, folder: given || last.folder, target };
    });
    await this.make(run);
  }

  async finish(settings: Settings): Promise<string> {
    const run = await this.deps.record.read();
    if (run?.target === undefined) throw outOfTurn('No version has been named. Call /update_weights first.');
    return this.load(run, settings);
  }

  /** Without a root no run can have begun, so the store is not asked. */
  private async runIfAny(): Promise<Run | undefined> {
    return this.roots.length > 0 ? this.deps.record.read() : undefined;
  }

  private async load(run: Run, settings: Settings): Promise<string> {
    const version = run.target as number;
    let digest = '';
    const keep = async () => {
      digest = await this.make(run);
      return existing(digest);
    };
    const source = { name: `${run.folder} (version ${version})`, keep };
    const label = await this.deps.update({ ...settings, label: settings.label ?? String(version), source });
    await this.note(run, { served: { version, digest } });
    return label;
  }

  /** Returns the digest of the run's target. */
  private make(run: Run): Promise<string> {
    const make = async () => {
      const current = await this.deps.record.read();
      const taken = await this.build(isSame(current, run) ? current : run);
      await this.note(run, { made: { version: run.target as number, digest: taken.digest } });
      if (!taken.created) return taken.digest;
      // One that was never committed would otherwise stay until the next update.
      if (this.lastMade && this.lastMade.digest !== taken.digest) await this.kept.remove(this.lastMade);
      this.lastMade = taken;
      return taken.digest;
    };
    const made = this.making.then(make);
    this.making = made.catch(() => {});
    return made;
  }

  private async build(run: Run): Promise<Taken> {
    const { patching } = this.deps;
    let { version, taken } = await this.nearest(run);
    try {
      while (version < (run.target as number)) {
        const delta = await findDelta(run.by, run.folder as string, ++version, this.roots);
        const next = await patching.apply(this.kept, taken?.digest ?? '', delta);
        if (taken?.created) await this.kept.remove(taken);
        taken = next;
      }
    } catch (error) {
      if (taken?.created) await this.kept.remove(taken);
      throw error;
    }
    return taken ?? patching.keepStarting(this.kept);
  }

  /** The newest version up to the target that needs no delta. Without `taken`, it is the starting weights. */
  private async nearest(run: Run): Promise<{ version: number; taken?: Taken }> {
    const { patching, intake } = this.deps;
    const keepWhole = (folder: string) => intake.sourceOf({ folder }, this.roots).keep(this.kept, findWeightFiles);
    const marks = [run.made, run.served].flatMap((mark) => mark ?? []);
    for (let version = run.target as number; ; version--) {
      const mark = marks.find((each) => each.version === version);
      if (mark && (await patching.has(mark.digest))) return { version, taken: existing(mark.digest) };
      if (version <= run.baseVersion)
        return { version, taken: run.baseFolder ? await keepWhole(run.baseFolder) : undefined };
      if (!run.folder) throw invalid('sync_dir', 'name the folder that holds the deltas');
      const whole = slimeFolder(run.folder, version);
      if (run.by === 'slime' && (await isWhole(whole, this.roots))) return { version, taken: await keepWhole(whole) };
      // A gap is told before any work is done.
      await findDelta(run.by, run.folder, version, this.roots);
    }
  }

  private async note(run: Run, marks: Pick<Run, 'made' | 'served'>): Promise<void> {
    await this.deps.record.change((current) => (isSame(current, run) ? { ...current, ...marks } : current));
  }

  private newRun(given: Pick<Run, 'by'> & Partial<Run>): Run {
    return { id: randomId(), baseVersion: 0, startingWeights: this.deps.record.startingWeights, ...given };
  }

  /** A trainer may create its folder only with the first version. */
  private async allowed(folder: string, mayBeMissing = false): Promise<string> {
    this.expectRoots();
    if (URL.canParse(folder) && folder.includes('://'))
      throw new ApiError('forbidden', 'No URL is fetched. Publish the deltas in a folder under --weights-root.');
    await findFiles(folder, this.roots, () => []).catch((error) => {
      if (!mayBeMissing || error.kind === 'forbidden') throw error;
    });
    return resolve(folder);
  }

  private expectRoots(): void {
    if (this.roots.length > 0) return;
    throw new ApiError('forbidden', 'Folders are not read without --weights-root. Set it to where the deltas are.');
  }
}

const isSame = (current: Run | undefined, run: Run): current is Run =>
  current?.id === run.id && current.target === run.target;
