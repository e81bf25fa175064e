import type { Logger } from 'pino';
import { v1 } from '../../../proto/contract.js';
import { inTurns } from '../../ground/in-turns.js';
import { Refusal } from '../../ground/refusal.js';
import type { BroadcastReceiver } from '../backend.js';
import type { CallEngine, EngineStep } from './broadcast-routes.js';
import { EngineError } from './engine-client.js';
import type { EngineDriver } from './engine-driver.js';
import type { EngineHealth } from './engine-health.js';
import type { EngineLoan } from './engine-loan.js';

const Step = v1.BroadcastStep;

const STUCK = 'The engine is still waiting for other ranks in a call that was given up. Restart it.';

/** An update from its beginning to its end. */
interface Update {
  protocol: v1.BroadcastProtocol;
  implicit: boolean;
  label: string;
  /** The names of the tensors that the engine has been told to receive. */
  tensors: Set<string>;
  /** Whether the engine has had a call that may change its weights. */
  touched: boolean;
}

export interface BroadcastDeps {
  call: CallEngine;
  driver: EngineDriver;
  loan: EngineLoan;
  health: EngineHealth;
  logger: Logger;
  changed(): void;
}

/**
 * One engine's part in a trainer's broadcasts. All that is known of them is kept here and shown in the status, so each
 * call may come from another gateway. A call blocks the engine until every rank has made it, and cannot be taken back.
 */
export class EngineBroadcasts implements BroadcastReceiver {
  private readonly inTurn = inTurns();
  private readonly groups = new Map<string, v1.BroadcastGroup>();
  /** The names of all tensors that have been broadcast since the engine last joined a group with its weights whole. */
  private readonly overwritten = new Set<string>();
  /** The steps that have been asked for and have not ended. */
  private readonly pending = new Set<v1.BroadcastRequest>();
  private update?: Update;
  /** The digest of the update that has just ended. */
  private ended = '';
  private patience?: NodeJS.Timeout;
  private problem = '';
  /** Set from when an update is given up until the engine has answered and been put right. */
  private abandoning?: Promise<void>;
  private stuck = false;
  private restarts = 0;

  constructor(private readonly deps: BroadcastDeps) {}

  status(): v1.BroadcastStatus.$Properties {
    const { update, stuck } = this;
    const { receiver } = this.deps.driver.control;
    const groups = this.restarts === this.deps.driver.restarts ? [...this.groups.values()] : [];
    const problem = stuck ? `${this.problem} ${STUCK}` : this.problem;
    return {
      ...receiver,
      groups,
      open: Boolean(update && !this.abandoning),
      implicit: update?.implicit,
      label: update?.label,
      stuck,
      problem,
    };
  }

  async step(request: v1.BroadcastRequest): Promise<v1.BroadcastResponse.$Properties> {
    const { step } = request;
    if (step === Step.BROADCAST_STEP_ABANDON) return this.abandon(request.problem).then(() => ({}));
    if (this.replaces(request)) await this.abandon('The trainer began again before its last call or update had ended.');
    if (this.stuck) throw new Refusal(STUCK);
    const { abandoning } = this;
    const run = async () => {
      await abandoning;
      if (this.stuck) throw new Refusal(STUCK);
      return this.deps.health.excuse(() =>
        step === Step.BROADCAST_STEP_END ? this.end(request) : this.run(request).then(() => ({})),
      );
    };
    this.pending.add(request);
    this.wait(request.patienceMs);
    try {
      return await this.inTurn(run);
    } finally {
      this.pending.delete(request);
      this.wait(request.patienceMs);
      this.deps.changed();
    }
  }

  close(): void {
    clearTimeout(this.patience);
  }

  /** Whether the call shows that the trainer has left behind whatever is open here. */
  private replaces({ step, group, implicit }: v1.BroadcastRequest): boolean {
    if (step === Step.BROADCAST_STEP_BEGIN) return !implicit && Boolean(this.update);
    if (step !== Step.BROADCAST_STEP_JOIN) return false;
    const sameJoin = (other: v1.BroadcastRequest) => other.step === step && other.group?.name === group?.name;
    return Boolean(this.update) || [...this.pending].some(sameJoin);
  }

  private wait(ms: number): void {
    clearTimeout(this.patience);
    if (!this.update && this.pending.size === 0) return;
    const giveUp = () => this.abandon(`The trainer's broadcast stood still for ${ms / 1000} s (--control-timeout).`);
    this.patience = setTimeout(giveUp, ms);
  }

  private async run(request: v1.BroadcastRequest): Promise<void> {
    switch (request.step) {
      case Step.BROADCAST_STEP_JOIN:
        return this.join(request);
      case Step.BROADCAST_STEP_BEGIN:
        return this.begin(request);
      case Step.BROADCAST_STEP_PREPARE:
        return this.pass('prepare', request);
      case Step.BROADCAST_STEP_RECEIVE:
        return this.pass('receive', request);
      case Step.BROADCAST_STEP_NAME:
        this.opened().label = request.label;
        return;
      case Step.BROADCAST_STEP_LEAVE:
        return this.leave(request.protocol, request.group?.name ?? '');
      default:
        throw new Refusal(`This worker does not know the broadcast step ${request.step}.`);
    }
  }

  private opened(): Update {
    if (!this.update) throw new Refusal(this.problem || 'No update is open.');
    return this.update;
  }

  private async join({ protocol, group, body }: v1.BroadcastRequest): Promise<void> {
    const { call, driver, loan } = this.deps;
    if (!group) throw new Refusal('A join needs a group.');
    await loan.recognize();
    if (this.restarts !== driver.restarts) this.groups.clear();
    this.restarts = driver.restarts;
    if (loan.whole) this.overwritten.clear();
    // SGLang refuses a name that it has, as from the run before, and the worker may be younger than its engine.
    if (protocol === v1.BroadcastProtocol.BROADCAST_PROTOCOL_SGLANG) await this.leave(protocol, group.name);
    this.groups.delete(group.name);
    await call(protocol, 'join', body);
    if (this.stuck) return;
    this.groups.set(group.name, group);
    this.problem = '';
  }

  /** To leave a group that the engine is not in is no error. */
  private async leave(protocol: v1.BroadcastProtocol, name: string): Promise<void> {
    this.groups.delete(name);
    await this.deps.call(protocol, 'leave', JSON.stringify({ group_name: name || undefined })).catch(unlessAnswered);
  }

  private async begin({ protocol, implicit, body }: v1.BroadcastRequest): Promise<void> {
    const { call, driver, loan } = this.deps;
    if (this.update) return;
    await loan.recognize();
    if (this.restarts !== driver.restarts) throw new Refusal('The engine has restarted, and so has left the group.');
    this.update = { protocol, implicit, label: '', tensors: new Set(), touched: false };
    this.problem = '';
    this.ended = '';
    await loan.lend();
    await call(protocol, 'begin', body).catch(async (error) => {
      // An update that was begun under an earlier worker.
      if (!(error instanceof EngineError && /already (active|open)/.test(error.message))) throw error;
      this.opened().touched = true;
      await call(protocol, 'end').catch(unlessAnswered);
      await call(protocol, 'begin', body);
    });
  }

  private async pass(step: EngineStep, { protocol, body, tensors, label }: v1.BroadcastRequest): Promise<void> {
    const update = this.opened();
    update.touched = true;
    update.label = label || update.label;
    for (const name of tensors) {
      update.tensors.add(name);
      this.overwritten.add(name);
    }
    await this.deps.call(protocol, step, body);
  }

  private async end({ digest, scoreIds, patienceMs }: v1.BroadcastRequest): Promise<v1.BroadcastResponse.$Properties> {
    const { call, loan } = this.deps;
    const { protocol, tensors } = this.opened();
    await call(protocol, 'end');
    const received = await loan.receive(digest, scoreIds, patienceMs);
    this.update = undefined;
    this.ended = digest;
    return { ...received, tensors: tensors.size, tensorsEver: this.overwritten.size };
  }

  /** Does not wait for an engine that may be blocked. It then gets no traffic until it has answered. */
  private async abandon(problem: string): Promise<void> {
    const { call, loan, logger, changed } = this.deps;
    if (this.abandoning) return this.stuck ? undefined : this.abandoning;
    clearTimeout(this.patience);
    this.problem = problem;
    this.stuck = this.pending.size > 0;
    logger.error({ problem }, 'broadcast given up');
    if (this.stuck) loan.block();
    changed();
    const tidy = async () => {
      const { update } = this;
      this.update = undefined;
      if (this.pending.size === 0) clearTimeout(this.patience);
      // The engine refuses to load or to begin while an update is open in it.
      if (update) await call(update.protocol, 'end').catch(() => {});
      await loan.takeBack(update?.touched ?? false, this.ended).catch(() => {});
      this.stuck = false;
      this.abandoning = undefined;
      changed();
    };
    this.abandoning = this.inTurn(tidy);
    if (!this.stuck) await this.abandoning;
  }
}

function unlessAnswered(error: unknown): void {
  if (!(error instanceof EngineError)) throw error;
}
