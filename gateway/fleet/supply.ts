// Gets kept weights to whoever lacks them. Workers dial nobody, so a worker says what it lacks and a gateway sends it.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { status as grpc, type ServiceError } from '@grpc/grpc-js';
import type { Logger } from 'pino';
import { workerService } from '../../proto/contract.js';
import { deltaSet } from '../../proto/deltas/kept-deltas.js';
import { type KeptSet, type Piece, pathOf, readSet, setsOf } from '../../proto/kept-sets.js';
import { ApiError } from '../ground/errors.js';
import type { Connection } from '../resources/pool/connection.js';
import type { Roster, Worker } from '../resources/pool/roster.js';
import { Checkpoints } from './checkpoints.js';
import { Lineage } from './deltas/lineage.js';

const isLacking = (error: unknown) => (error as ServiceError).code === grpc.NOT_FOUND;

export class Supply {
  readonly lineage = new Lineage();
  private readonly sending = new WeakMap<Connection, Map<string, Promise<void>>>();
  /** The last set that could be found nowhere. */
  private missing: string | undefined;

  constructor(
    private readonly checkpointDir: string | undefined,
    private readonly roster: Roster,
    private readonly logger: Logger,
  ) {}

  /** Whether no copy is left of weights that the fleet should serve, so that only a trainer can help. */
  get awaitsUpdate(): boolean {
    const waiting = this.roster.workers().some(({ condition }) => condition === 'behind');
    return waiting && setsOf(this.roster.state).some((set) => pathOf(set) === this.missing);
  }

  /** Makes a call for which the worker needs these sets, and sends them if it answers that it lacks one. */
  async calling<Reply>(worker: Worker, sets: KeptSet[], call: () => Promise<Reply>): Promise<Reply> {
    try {
      return await call();
    } catch (error) {
      if (!isLacking(error)) throw error;
    }
    for (const set of sets) await this.provide(worker, set);
    return call();
  }

  /** Resolves once the worker has the set. */
  provide(worker: Worker, set: KeptSet): Promise<void> {
    const path = pathOf(set);
    const sending = this.sending.get(worker.connection) ?? new Map<string, Promise<void>>();
    this.sending.set(worker.connection, sending);
    const sent = sending.get(path) ?? this.send(worker, set).finally(() => sending.delete(path));
    sending.set(path, sent);
    return sent;
  }

  /** This gateway's copy of a set. One that was committed through a gateway with another disk comes from a worker. */
  async folderOf(set: KeptSet): Promise<string> {
    if (!this.checkpointDir) throw new ApiError('forbidden', 'The gateway was started without --checkpoint-dir.');
    const folder = join(this.checkpointDir, pathOf(set));
    if (existsSync(folder)) return folder;
    await new Checkpoints(join(this.checkpointDir, set.shelf)).receive(set.digest, this.relay(set));
    return folder;
  }

  /** Has the worker make the set from its own weights and the deltas since, if it can. */
  private async patch(worker: Worker, { shelf, digest }: KeptSet): Promise<boolean> {
    const { address, connection } = worker;
    const held = (connection.status ?? worker.status).state?.checkpointDigest ?? '';
    const steps = shelf ? [] : this.lineage.between(held, digest);
    if (steps.length === 0) return false;
    const deltas = steps.map(({ delta }) => deltaSet(delta));
    try {
      await this.calling(worker, deltas, () => connection.channel.call(workerService.patchKept, { steps }));
      return true;
    } catch (error) {
      this.logger.warn({ worker: address, problem: (error as Error).message }, 'delta not applied, so all is sent');
      return false;
    }
  }

  private async send(worker: Worker, set: KeptSet): Promise<void> {
    if (await this.patch(worker, set)) return;
    const { address, connection } = worker;
    const started = performance.now();
    let bytes = 0;
    async function* counted(pieces: AsyncIterable<Piece>) {
      for await (const piece of pieces) {
        bytes += piece.data.length;
        yield piece;
      }
    }
    await connection.channel.transfers.send(set, counted(this.pieces(set, connection)));
    if (this.missing === pathOf(set)) this.missing = undefined;
    const ms = Math.round(performance.now() - started);
    if (bytes > 0) this.logger.info({ worker: address, set: pathOf(set), bytes, ms }, 'weights sent');
  }

  private async *pieces(set: KeptSet, receiver: Connection): AsyncGenerator<Piece> {
    const folder = this.checkpointDir && join(this.checkpointDir, pathOf(set));
    if (!(folder && existsSync(folder))) return yield* this.relay(set, receiver);
    try {
      yield* readSet(folder);
    } catch (error) {
      const { code } = error as NodeJS.ErrnoException;
      throw new ApiError('internal', `The gateway cannot read ${pathOf(set)} in its --checkpoint-dir (${code}).`);
    }
  }

  /** From the first worker that has it. They are asked in a random order, which spreads the load and passes a bad copy by. */
  async *relay(set: KeptSet, receiver?: Connection): AsyncGenerator<Piece> {
    const others = this.roster.workers().filter(({ connection }) => connection !== receiver);
    others.push(...others.splice(0, Math.floor(Math.random() * others.length)));
    for (const { address, connection } of others) {
      try {
        return yield* connection.channel.transfers.read(set);
      } catch (error) {
        if (isLacking(error)) continue;
        throw new ApiError(
          'unavailable',
          `Worker ${address} broke off sending ${set.digest ? pathOf(set) : 'its weights'}. Try again.`,
        );
      }
    }
    if (!set.digest)
      throw new ApiError('unavailable', 'No worker was available to give its starting weights. Try again.');
    this.missing = pathOf(set);
    const problem = `Neither this gateway's --checkpoint-dir nor any worker has ${pathOf(set)}.`;
    throw new ApiError('unavailable', `${problem} If no other gateway has it, send the weights again.`);
  }
}
