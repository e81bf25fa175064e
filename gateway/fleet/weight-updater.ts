import { existsSync } from 'node:fs';
import type { Logger } from 'pino';
import { Counter, type Registry } from 'prom-client';
import type { v1 } from '../../proto/contract.js';
import { ApiError } from '../ground/errors.js';
import type { Roster } from '../resources/pool/roster.js';
import { Checkpoints } from './checkpoints.js';
import { expectNewLabel, nextLabel, type StateChange } from './desired-state.js';
import type { Intake, Origin } from './intake.js';
import { inOneFormat } from './one-format.js';
import type { Supply } from './supply.js';
import type { TextCheckOptions } from './text-check.js';
import type { ProbeCheck } from './trainer-probe.js';
import type { UploadOptions } from './uploads.js';
import { findWeightFiles } from './weight-files.js';
import { WeightStage } from './weight-stage.js';

export interface WeightOptions extends TextCheckOptions, UploadOptions {
  weightsRoot?: string[];
  checkpointDir?: string;
  keepCheckpoints?: number;
  loraModules?: { name: string; folder: string }[];
}

export type WeightUpdate = Origin & {
  /** One more than the highest integer label so far, if absent. */
  label?: string;
  /** Ends all requests just before the switch. */
  abort?: boolean;
  probe?: ProbeCheck;
};

export interface UpdaterDeps {
  roster: Roster;
  logger: Logger;
  registry: Registry;
  intake: Intake;
  supply: Supply;
  /** Brings the roster up to the newest state that the store or any worker has. */
  refresh(): Promise<unknown>;
  abortAll(): Promise<unknown>;
  /** Commits a change, and resolves once it is in force. */
  change(decide: (state: v1.FleetState) => StateChange): Promise<v1.FleetState>;
}

/** A weight update as a transaction: keep a copy, stage it on the workers, commit, and prune. */
export class WeightUpdater {
  private readonly roots: string[];
  private readonly checkpoints: Checkpoints | undefined;
  readonly updates: Counter<'outcome'>;

  constructor(
    { weightsRoot = [], checkpointDir, keepCheckpoints }: WeightOptions,
    private readonly deps: UpdaterDeps,
  ) {
    if (weightsRoot.length > 0 && !checkpointDir) {
      throw new Error('With Redis, --weights-root needs --checkpoint-dir, a folder to keep the weights in.');
    }
    this.roots = weightsRoot;
    this.checkpoints = checkpointDir ? new Checkpoints(checkpointDir, keepCheckpoints) : undefined;
    // Neither stops start-up: a trainer may create its folder later, and generation needs neither.
    for (const folder of weightsRoot.filter((root) => !existsSync(root))) {
      deps.logger.warn({ folder }, '--weights-root does not exist, or the gateway may not see it');
    }
    const problem = weightsRoot.length > 0 && this.checkpoints?.problem();
    if (problem) deps.logger.warn({ problem }, 'weight updates will fail');
    this.updates = new Counter({
      name: 'tokenwire_gateway_weight_updates_total',
      help: 'Weight updates through this gateway',
      labelNames: ['outcome'],
      registers: [deps.registry],
    });
  }

  /** Returns the new label. Until it has committed, a failure leaves the old weights serving everywhere. */
  async run(update: WeightUpdate): Promise<string> {
    try {
      const label = await this.switchWeights(update);
      this.updates.inc({ outcome: 'switched' });
      return label;
    } catch (error) {
      this.updates.inc({ outcome: 'failed' });
      const folder = 'folder' in update ? update.folder : update.source.name;
      this.deps.logger.warn({ folder, problem: (error as Error).message }, 'weight update failed');
      throw error;
    }
  }

  private async switchWeights({ label, abort, probe, ...origin }: WeightUpdate): Promise<string> {
    const { deps } = this;
    const { roster, logger } = deps;
    const source = deps.intake.sourceOf(origin, this.roots);
    const checkpoints = this.checkpoints as Checkpoints;
    const started = performance.now();
    await deps.refresh();
    const base = roster.state;
    const checkpoint = await source.keep(checkpoints, inOneFormat(findWeightFiles));
    const { digest } = checkpoint;
    const stage = new WeightStage(roster, deps.supply, digest, probe);
    // True of a repeated call, and of one that ran beside its own repetition.
    const isDone = (state: v1.FleetState) =>
      state.checkpointDigest === digest && (label ?? state.weightVersion) === state.weightVersion;
    const decide = (state: v1.FleetState): StateChange => {
      if (isDone(state)) return {};
      if (state.checkpointDigest !== base.checkpointDigest || state.weightVersion !== base.weightVersion) {
        throw new ApiError('conflict', `Another update, to version ${state.weightVersion}, was committed meanwhile.`);
      }
      expectNewLabel(label, state.weightVersion);
      return { checkpointDigest: digest, weightVersion: label ?? nextLabel(state), probe: stage.probe };
    };

    try {
      decide(roster.state);
      await stage.run();
      // An update that has already lost must not abort the winner's requests.
      decide(roster.state);
    } catch (error) {
      await stage.undo();
      if (checkpoint.created) await checkpoints.remove(checkpoint);
      throw checkpoints.blame(error, checkpoint, source.name);
    }
    const commit = async () => {
      await checkpoints.claim(checkpoint);
      if (abort && !isDone(roster.state)) await deps.abortAll();
      return deps.change(decide);
    };
    const { weightVersion } = await commit().finally(() =>
      roster.state.checkpointDigest === digest ? stage.end() : stage.undo(),
    );
    logger.info({ weightVersion, digest, ms: Math.round(performance.now() - started) }, 'weights updated');
    const held = roster.state.snapshots.map(({ checkpointDigest }) => checkpointDigest);
    await checkpoints.prune(digest, held).catch((err) => logger.warn({ err }, 'old checkpoints were not pruned'));
    return weightVersion;
  }
}
