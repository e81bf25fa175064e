import { EventEmitter } from 'node:events';
import type { Logger } from 'pino';
import {
  CONTRACT_VERSION,
  compareFleetStates,
  contractMismatch,
  initialFleetState,
  isBroadcast,
  v1,
} from '../../../proto/contract.js';
import { readChannelCredentials } from './channel.js';
import { Connection } from './connection.js';
import { Discovery, type Endpoint, type Resolver } from './discovery.js';
import { HOW_TO_TAKE_OVER, otherArithmetic, otherWeights, type PoolIdentity } from './identity.js';
import type { PoolSettings } from './options.js';
import { otherPool } from './pool-names.js';

const RECONNECT_MS = { first: 50, longest: 1000 };

export const AWAITS_BROADCAST =
  "The pool's weights came by broadcast, so no copy is kept. An engine that lacks them waits for the next broadcast to a " +
  'group that it is in, or for /update_weights_from_disk.';

/** Only a `serving` worker gets new sequences. One that is `draining` is shutting down or is no longer listed. */
export const conditions = ['serving', 'behind', 'draining', 'down'] as const;
export type Condition = (typeof conditions)[number];

/** An address that the gateway keeps connected. */
export interface Member extends Endpoint {
  listed: boolean;
  connection?: Connection;
  /** The present connection's, without its files. */
  description?: v1.DescribeResponse;
  /** Whether the present connection has had the newest state, and has not failed to apply one since. */
  caughtUp: boolean;
  /** Why the last connection ended, for as long as the worker is down. */
  problem?: string;
  reconnectMs: number;
  timer?: NodeJS.Timeout;
}

/** A member that is connected. */
export interface Worker {
  address: string;
  connection: Connection;
  status: v1.WorkerStatus;
  maxModelLen: number;
  condition: Condition;
}

/**
 * Who the workers are, and the newest fleet state that anyone has told this gateway of.
 * Emits `change` when a worker's condition may have changed, and `state` with the old state when there is a newer one.
 * Emits `outdated` when the workers have all had another model for `workerWait`, which only a new gateway can serve.
 * Emits `identity` when a worker has set or changed the pool's identity, and `replaced` when the store has overruled it.
 */
export class Roster extends EventEmitter<{
  change: [];
  state: [previous: v1.FleetState];
  outdated: [];
  identity: [];
  replaced: [];
}> {
  readonly members = new Map<string, Member>();
  /** From the first worker to answer, with the shortest context of those connected. All must have its fingerprint. */
  readonly model: Promise<v1.DescribeResponse>;
  described: v1.DescribeResponse | undefined;
  /** Whether any worker of this pool has told of itself. */
  answered = false;
  state = initialFleetState;
  identity: PoolIdentity | undefined;
  /** While it is set, the store may hold a state that nobody else remembers. */
  private storeUnread = false;
  private readonly discovery: Discovery;
  /** Since when only workers with another fingerprint have been heard of. */
  private refusingSince: number | undefined;
  private resolveModel!: (model: v1.DescribeResponse) => void;

  constructor(
    private readonly settings: PoolSettings,
    private readonly logger: Logger,
    resolver: Resolver,
  ) {
    super();
    // Bad TLS flags stop start-up here, where later they would only fail a connection.
    readChannelCredentials(settings);
    this.model = new Promise((resolve) => {
      this.resolveModel = resolve;
    });
    const intervalMs = settings.dnsInterval * 1000;
    const isConnected = ({ address }: Endpoint) => Boolean(this.members.get(address)?.connection?.status);
    this.discovery = new Discovery(intervalMs, resolver, logger, isConnected, (endpoints) => this.list(endpoints));
    this.follow(settings.worker);
  }

  /** Empty for the first model. */
  get name(): string {
    return this.settings.pool ?? '';
  }

  follow(workers: string[]): void {
    this.discovery.follow(workers);
  }

  conditionOf({ connection, listed }: Member): Condition {
    const status = connection?.status;
    if (!status) return 'down';
    if (status.draining || !listed) return 'draining';
    return this.isBehind(status) || !this.informed ? 'behind' : 'serving';
  }

  /** Until the store or a worker has told of the state, new workers would serve their starting weights. */
  get informed(): boolean {
    return !this.storeUnread || this.state.epoch > 0;
  }

  /** Holds all workers back until the function that it returns is called. */
  awaitStore(): () => void {
    this.storeUnread = true;
    return () => {
      if (!this.storeUnread) return;
      this.storeUnread = false;
      for (const member of this.members.values()) member.caughtUp ||= this.conditionOf(member) === 'serving';
      this.changed();
    };
  }

  isBehind({ state, adapterLimits, lacksWeights }: v1.WorkerStatus): boolean {
    if (lacksWeights || (this.state.adapters.length > 0 && !adapterLimits)) return true;
    return compareFleetStates(state ?? initialFleetState, this.state) < 0;
  }

  workers(): Worker[] {
    return [...this.members.values()].flatMap((member) => {
      const { address, connection } = member;
      const maxModelLen = member.description?.maxModelLen ?? 0;
      if (!connection?.status) return [];
      return { address, connection, status: connection.status, maxModelLen, condition: this.conditionOf(member) };
    });
  }

  /** A worker that has served, and is a moment behind during a switch, is about to serve again. */
  get ready(): boolean {
    return [...this.members.values()].some((member) => member.caughtUp && this.conditionOf(member) !== 'draining');
  }

  /** Whether some engine lacks weights that only a trainer can give it. */
  get awaitsBroadcast(): boolean {
    return isBroadcast(this.state.checkpointDigest) && this.workers().some(({ status }) => status.lacksWeights);
  }

  /** The worker could not apply a state, so it is no longer about to serve. */
  fellBehind(connection: Connection): void {
    const member = [...this.members.values()].find((each) => each.connection === connection);
    if (member) member.caughtUp = this.conditionOf(member) === 'serving';
  }

  /** Takes the state if it is newer than the one known. */
  adopt(state: v1.FleetState): void {
    const previous = this.state;
    if (compareFleetStates(state, previous) <= 0) return;
    this.state = state;
    this.emit('state', previous);
  }

  /** Takes the identity that the store has, and lets go of the workers that do not fit it. */
  adoptIdentity(identity: PoolIdentity): void {
    this.identity = identity;
    const connected = [...this.members.values()].filter(({ connection }) => connection?.status);
    if (connected.filter((member) => !this.admit(member)).length > 0) this.emit('replaced');
  }

  close(): void {
    this.discovery.close();
    for (const member of this.members.values()) this.remove(member);
  }

  private list(endpoints: Endpoint[]): void {
    const addresses = new Set(endpoints.map(({ address }) => address));
    for (const member of this.members.values()) member.listed = addresses.has(member.address);
    for (const endpoint of endpoints) {
      if (this.members.has(endpoint.address)) continue;
      const member = { ...endpoint, listed: true, caughtUp: false, reconnectMs: RECONNECT_MS.first };
      this.members.set(member.address, member);
      this.connect(member);
    }
    this.changed();
  }

  /** A worker that is no longer listed stays connected until its sequences have finished or moved. */
  private changed(): void {
    for (const member of this.members.values()) {
      if (!member.listed && (!member.connection || member.connection.idle)) this.remove(member);
    }
    const contexts = this.workers().map(({ maxModelLen }) => maxModelLen);
    if (this.described && contexts.length > 0) this.described.maxModelLen = Math.min(...contexts);
    this.emit('change');
  }

  private remove(member: Member): void {
    this.members.delete(member.address);
    clearTimeout(member.timer);
    member.connection?.end('crash', 'removed');
  }

  private connect(member: Member): void {
    try {
      member.connection = new Connection(member, this.settings, {
        check: (model) => {
          this.check(model);
          member.description = new v1.DescribeResponse({ ...model, files: {} });
        },
        status: () => this.heard(member),
        ended: (problem) => this.reconnect(member, problem),
      });
      member.problem ??= 'connecting';
    } catch (error) {
      this.reconnect(member, String(error));
    }
  }

  private check(model: v1.DescribeResponse): void {
    if (model.contractVersion !== CONTRACT_VERSION) {
      throw new Error(contractMismatch({ gateway: CONTRACT_VERSION, worker: model.contractVersion }));
    }
    if (model.pool !== this.name) throw new Error(otherPool(model.pool, this.name));
    this.answered = true;
    if (this.name && !this.described) this.expectKnownModel(model);
    this.described ??= model;
    this.resolveModel(model);
    if (model.fingerprint === this.described.fingerprint) return;
    this.refusingSince ??= performance.now();
    const waited = performance.now() - this.refusingSince > this.settings.workerWait * 1000;
    if (waited && this.workers().length === 0) this.emit('outdated');
    throw new Error(`its fingerprint (${model.model}) differs from the pool's (${this.described.model})`);
  }

  /** A gateway with several models never starts again for one of them, so a stranger must not give it its tokenizer. */
  private expectKnownModel(model: v1.DescribeResponse): void {
    const { identity, state } = this;
    if (this.storeUnread) throw new Error('the store has yet to say which model has this name');
    if (identity?.label !== state.weightVersion) return;
    const difference = otherArithmetic(model, identity) ?? otherWeights(model, identity, state);
    if (difference) throw new Error(`${difference}. ${HOW_TO_TAKE_OVER}`);
  }

  private difference({ description, connection }: Member): string | undefined {
    const { identity, state } = this;
    if (!description || !identity) return undefined;
    const { arithmetic, precision, startingWeights, hasCheckpointDir } = description;
    const own = {
      arithmetic,
      precision,
      startingWeights,
      hasCheckpointDir,
      startingProbe: connection?.status?.startingProbe,
    };
    return otherArithmetic(own, identity) ?? otherWeights(own, identity, state);
  }

  /** A worker that differs from the pool is let go, unless all that fit are gone and have not used the present label. */
  private admit(member: Member): boolean {
    const { identity, state } = this;
    const { arithmetic, precision, startingWeights } = member.description as v1.DescribeResponse;
    const startingProbe = member.connection?.status?.startingProbe ?? undefined;
    const difference = this.difference(member);
    if (identity && !difference) {
      const known = {
        startingWeights: identity.startingWeights || startingWeights,
        startingProbe: identity.startingProbe ?? startingProbe,
        label: state.weightVersion,
      };
      if (Object.entries(known).some(([key, value]) => identity[key as keyof PoolIdentity] !== value)) {
        this.setIdentity({ ...identity, ...known });
      }
      return true;
    }
    const fits = (other: Member) => other.connection?.status && !this.difference(other);
    const labelInUse = identity?.label === state.weightVersion || state.snapshots.length > 0;
    if (identity && (labelInUse || [...this.members.values()].some(fits))) {
      member.connection?.end('crash', `${difference}. ${HOW_TO_TAKE_OVER}`);
      return false;
    }
    if (difference) this.logger.warn({ worker: member.address, difference }, 'worker takes the pool over');
    this.setIdentity({ arithmetic, precision, startingWeights, startingProbe, label: state.weightVersion });
    return true;
  }

  private setIdentity(identity: PoolIdentity): void {
    this.identity = identity;
    this.emit('identity');
  }

  private heard(member: Member): void {
    const { connection, description } = member;
    // The state comes first, since it may name a checkpoint that makes the starting weights irrelevant.
    const foreign = description && this.identity && otherArithmetic(description, this.identity);
    if (!foreign) this.adopt(connection?.status?.state ?? initialFleetState);
    if (!this.admit(member)) return;
    if (member.problem) this.logger.info({ worker: member.address }, 'worker joined');
    member.problem = undefined;
    this.refusingSince = undefined;
    member.reconnectMs = RECONNECT_MS.first;
    member.caughtUp ||= this.conditionOf(member) === 'serving';
    if (connection?.status?.lacksWeights && !connection.status.loading) member.caughtUp = false;
    this.changed();
  }

  private reconnect(member: Member, reason: string): void {
    if (this.members.get(member.address) !== member) return;
    // gRPC puts the time into some messages, which would make each look new.
    const problem = reason.replace(/ \(\d{4}-\S+Z\)/, '');
    if (problem !== member.problem) this.logger.warn({ worker: member.address, problem }, 'worker unavailable');
    Object.assign(member, { problem, connection: undefined, caughtUp: false });
    member.timer = setTimeout(() => this.connect(member), member.reconnectMs);
    member.reconnectMs = Math.min(2 * member.reconnectMs, RECONNECT_MS.longest);
    this.changed();
  }
}
