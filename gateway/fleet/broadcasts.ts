import { randomUUID } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import type { Logger } from 'pino';
import { BROADCAST_DIGEST, isBroadcast, type Probe, probeMismatch, v1, workerService } from '../../proto/contract.js';
import { ApiError } from '../ground/errors.js';
import type { Roster, Worker } from '../resources/pool/roster.js';
import {
  broadcastError,
  expectProtocol,
  formGroup,
  membersOf,
  type Placement,
  type Receiver,
  receiversAmong,
} from './broadcast-group.js';
import { nextLabel, type StateChange } from './desired-state.js';
import { outcomeOf } from './outcomes.js';
import type { ProbeCheck } from './trainer-probe.js';

const Step = v1.BroadcastStep;

const AFTER_FAILURE =
  'The update is given up. /workers shows which engines serve, and which must be restarted. Then start the trainer ' +
  'again, or call /update_weights_from_disk.';

type Request = v1.BroadcastRequest.$Properties;

/** A call that tells the engines of tensors, or has them work on their weights. */
export interface Bucket {
  /** Whether tensors are broadcast during the call. */
  receives: boolean;
  body: object;
  tensors?: string[];
  group?: string;
  label?: string;
}

export interface BroadcastsDeps {
  roster: Roster;
  logger: Logger;
  /** How long an update may stand still. */
  patienceMs: number;
  count(outcome: 'switched' | 'failed'): void;
  change(decide: (state: v1.FleetState) => StateChange): Promise<v1.FleetState>;
}

/**
 * A trainer's broadcasts, for the pool as one large engine. Each call goes to all engines at once, since each blocks
 * until every rank has made it, and is never repeated. Nothing is kept here from one call to the next.
 */
export class Broadcasts {
  constructor(private readonly deps: BroadcastsDeps) {}

  /** Refuses a call that the pool's engines lack, whatever its body. */
  expect(protocol: v1.BroadcastProtocol): void {
    expectProtocol(this.deps.roster.workers(), protocol);
  }

  /** `bodyAt` gives the call's body for the engine with that first rank. */
  async join(protocol: v1.BroadcastProtocol, placement: Placement, bodyAt: (rank: number) => object): Promise<void> {
    const workers = await this.look();
    const { members, offsets, group } = formGroup(workers, placement);
    const requestFor = (member: Receiver) => {
      const body = JSON.stringify(bodyAt(offsets.get(member) as number));
      return { step: Step.BROADCAST_STEP_JOIN, protocol, group, body };
    };
    await this.orAbandon(() => this.fanOut(members, requestFor));
    this.deps.logger.info({ group: group.name, engines: group.engines }, 'broadcast group formed');
  }

  async leave(protocol: v1.BroadcastProtocol, name: string): Promise<void> {
    const able = receiversAmong(await this.look()).filter(({ broadcast }) => !broadcast.stuck);
    await this.fanOut(able, () => ({ step: Step.BROADCAST_STEP_LEAVE, protocol, group: { name } }), true);
  }

  async begin(protocol: v1.BroadcastProtocol, body: object): Promise<void> {
    const members = membersOf(await this.look());
    const request = { step: Step.BROADCAST_STEP_BEGIN, protocol, body: JSON.stringify(body) };
    await this.orAbandon(() => this.fanOut(members, () => request));
  }

  /** With no update open, a pause stands for its beginning, and the resume will stand for its end. */
  async pass(protocol: v1.BroadcastProtocol, { receives, body, tensors, group, label }: Bucket): Promise<void> {
    const workers = await this.look();
    const { BROADCAST_PROTOCOL_SGLANG: sglang, BROADCAST_PROTOCOL_AREAL: areal } = v1.BroadcastProtocol;
    const mayBegin = protocol === sglang || protocol === areal;
    if (openAmong(workers).length === 0 && !(mayBegin && this.deps.roster.state.pause)) {
      const advice = mayBegin
        ? 'Send the weights between /begin_weight_update and /end_weight_update, or between a pause and a resume.'
        : 'Call /start_weight_update first.';
      throw notOpen(workers, advice);
    }
    await this.orAbandon(async () => {
      const members = membersOf(workers, group);
      const closed = members.filter(({ broadcast }) => !broadcast.open);
      if (mayBegin) await this.fanOut(closed, () => ({ step: Step.BROADCAST_STEP_BEGIN, protocol, implicit: true }));
      const step = receives ? Step.BROADCAST_STEP_RECEIVE : Step.BROADCAST_STEP_PREPARE;
      const request = { step, protocol, body: JSON.stringify(body), tensors, label };
      await this.fanOut(members, () => request);
    });
  }

  /** Gives the label to the update that is open, and returns whether there is one. */
  async name(label: string): Promise<boolean> {
    const open = openAmong(await this.look());
    await this.fanOut(open, () => ({ step: Step.BROADCAST_STEP_NAME, label }));
    return open.length > 0;
  }

  /** Commits the update, and returns its label. */
  async end(label?: string, check?: ProbeCheck): Promise<string> {
    const workers = await this.look();
    const open = openAmong(workers);
    if (open.length > 0) return this.orAbandon(() => this.commit(open, label, check));
    const { checkpointDigest, weightVersion } = this.deps.roster.state;
    const repeated = isBroadcast(checkpointDigest) && (label ?? weightVersion) === weightVersion;
    if (repeated && !lastProblem(workers)) return weightVersion;
    throw notOpen(workers, 'Begin one, and send the weights.');
  }

  /** Commits an update that a pause has begun. */
  async endImplicit(): Promise<void> {
    const open = openAmong(await this.look());
    if (open.some(({ broadcast }) => broadcast.implicit)) await this.orAbandon(() => this.commit(open));
  }

  /** Frees the engines for another use, as after a trainer has died in the middle of an update. */
  async interrupt(by: string): Promise<void> {
    if (openAmong(await this.look()).length > 0)
      await this.abandon(`The trainer's broadcast was interrupted by ${by}.`);
  }

  private async commit(open: Receiver[], given?: string, check?: ProbeCheck): Promise<string> {
    const { roster, change, logger, count } = this.deps;
    const base = roster.state;
    const label = given ?? open.find(({ broadcast }) => broadcast.label)?.broadcast.label;
    const checkpointDigest = BROADCAST_DIGEST + randomUUID();
    const request = { step: Step.BROADCAST_STEP_END, digest: checkpointDigest, scoreIds: check?.tokenIds };
    // Every tensor has arrived by now, so the others can do without an engine that is lost.
    const replies = await this.fanOut(open, () => request, true);
    const probe = agreedProbe(replies);
    for (const [{ address }, { logprobs }] of replies) check?.take(address, { logprobs, storedDtype: '' });
    const { weightVersion } = await change((state) => {
      if (state.checkpointDigest !== base.checkpointDigest) {
        throw broadcastError(`Another update, to version ${state.weightVersion}, was committed meanwhile.`);
      }
      // A trainer that starts again may send its first weights again, under its first label.
      if (label === state.weightVersion && !isDeepStrictEqual(probe.logprobs, state.probe?.logprobs)) {
        const problem = `Version "${label}" is serving, with other weights than these.`;
        throw broadcastError(`${problem} Use a new label, or first rename those with /update_weight_version.`);
      }
      return { checkpointDigest, weightVersion: label ?? nextLabel(state), probe };
    });
    count('switched');
    logger.info({ weightVersion, engines: replies.size }, 'weights updated by broadcast');
    return weightVersion;
  }

  /** The workers as they are now. A heartbeat would not do, as it may be older than another gateway's call. */
  private async look(): Promise<Worker[]> {
    const { roster } = this.deps;
    const ask = async (worker: Worker) => {
      if (!worker.status.broadcast) return worker;
      const reply = await worker.connection.channel.call(workerService.getStatus, {}).catch(() => undefined);
      if (reply?.status?.state) roster.adopt(reply.status.state);
      return reply?.status ? { ...worker, status: reply.status } : [];
    };
    return (await Promise.all(roster.workers().map(ask))).flat();
  }

  /** Fails with the first engine that does, since the others may wait for it for ever. */
  private async fanOut(members: Receiver[], requestFor: (member: Receiver) => Request, mayBeLost = false) {
    const replies = new Map<Receiver, v1.BroadcastResponse>();
    const send = async (member: Receiver) => {
      const request = { ...requestFor(member), patienceMs: this.deps.patienceMs };
      const call = member.connection.channel.call(workerService.broadcast, request);
      const outcome = await outcomeOf(member, call);
      if (outcome instanceof ApiError) throw broadcastError(outcome.message);
      if (outcome === 'done') replies.set(member, await call);
      else if (!mayBeLost) throw broadcastError(`Worker ${member.address} or its engine was lost.`);
    };
    await Promise.all(members.map(send));
    return replies;
  }

  private async orAbandon<Result>(step: () => Promise<Result>): Promise<Result> {
    try {
      return await step();
    } catch (error) {
      if (!(error instanceof ApiError)) this.deps.logger.error({ err: error }, 'broadcast failed');
      const problem = (error instanceof ApiError ? error.message : 'The gateway failed.').replace(/\.?\s*$/, '.');
      await this.abandon(problem);
      const message = `${problem} ${AFTER_FAILURE}`;
      const ofProbe = error instanceof ApiError && error.kind === 'unprocessable';
      throw ofProbe ? new ApiError(error.kind, message, error.param, error.code) : broadcastError(message);
    }
  }

  private async abandon(problem: string): Promise<void> {
    const { roster, logger, count } = this.deps;
    count('failed');
    logger.error({ problem }, 'broadcast given up');
    const request = { step: Step.BROADCAST_STEP_ABANDON, problem };
    const tell = ({ connection }: Worker) => connection.channel.call(workerService.broadcast, request);
    await Promise.allSettled(receiversAmong(roster.workers()).map(tell));
  }
}

const openAmong = (workers: Worker[]) => receiversAmong(workers).filter(({ broadcast }) => broadcast.open);

const lastProblem = (workers: Worker[]) =>
  receiversAmong(workers).find(({ broadcast }) => broadcast.problem && broadcast.groups.length > 0)?.broadcast.problem;

function notOpen(workers: Worker[], advice: string): ApiError {
  const problem = lastProblem(workers);
  return broadcastError(`No update is open. ${advice}${problem ? ` The last was given up: ${problem}` : ''}`);
}

/** The probe of the new weights, once all engines are seen to have them whole. */
function agreedProbe(replies: Map<Receiver, v1.BroadcastResponse>): Probe {
  const [first] = replies.values();
  if (!first?.probe) throw broadcastError('Every engine was lost.');
  const ever = Math.max(1, ...[...replies.values()].map(({ tensorsEver }) => tensorsEver));
  for (const [{ address, broadcast }, { probe, tensors, hadWeights }] of replies) {
    if (tensors !== first.tensors) throw broadcastError(`Worker ${address} has missed a part of the update.`);
    // A resume is no word that the trainer has sent all that it meant to, and a part mends no engine that is in doubt.
    if (tensors < ever && (broadcast.implicit || !hadWeights)) {
      throw broadcastError(`The update has ${tensors} tensors, and worker ${address} needs all that are trained.`);
    }
    const figures = probeMismatch(probe?.logprobs ?? [], first.probe);
    if (!figures) continue;
    throw broadcastError(
      `With the new weights, the logprobs of worker ${address} differ from another's by ${figures}.`,
    );
  }
  return first.probe;
}
