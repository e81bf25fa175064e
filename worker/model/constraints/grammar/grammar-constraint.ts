import type { v1 } from '../../../../proto/contract.js';
import { Refusal } from '../../../ground/refusal.js';
import type { Constraint, Restriction } from '../constraint.js';
import { allow } from '../token-mask.js';
import type { GrammarCache } from './grammar-cache.js';
import type { GrammarThread } from './grammar-thread.js';
import type { CachedGrammar } from './lane.js';

/** An output is replayed in pieces, so that a long one neither holds up other grammars nor passes for a slow mask. */
const REPLAY_TOKENS = 128;

/** One sequence's place in a grammar. */
export class GrammarConstraint implements Constraint {
  /** The output position from which the grammar holds, once that is known. */
  private start?: number;
  private searched = 0;
  /** The matcher, and the output position up to which it has been fed. */
  private matcher?: { id: number; thread: GrammarThread; fed: number };
  private disposed = false;

  /** `grammar` has been acquired for this sequence. */
  constructor(
    private readonly cache: GrammarCache,
    private readonly grammar: CachedGrammar,
    private readonly afterTokenIds: readonly number[],
    private readonly sampling: v1.Sampling,
  ) {}

  next(outputIds: readonly number[]): Restriction | Promise<Restriction> {
    while (this.start === undefined && this.searched + this.afterTokenIds.length <= outputIds.length) {
      const from = this.searched++;
      if (this.afterTokenIds.every((id, index) => outputIds[from + index] === id)) {
        this.start = from + this.afterTokenIds.length;
      }
    }
    return this.start === undefined ? {} : this.restrict(outputIds, this.start);
  }

  dispose(): void {
    if (this.disposed) return;
    this.disposed = true;
    this.matcher?.thread.release(this.grammar.id, this.matcher.id);
    this.cache.release(this.grammar);
  }

  private async restrict(outputIds: readonly number[], start: number): Promise<Restriction> {
    const { mask, canGoOn, canEnd } = await this.cache.withThread(this.grammar, async (thread) => {
      if (this.disposed) throw new Error('The sequence has ended.');
      if (this.matcher?.thread !== thread) {
        this.matcher?.thread.release(this.grammar.id, this.matcher.id);
        this.matcher = { id: this.cache.nextId(), thread, fed: start };
      }
      const { id, fed } = this.matcher;
      const grammar = this.grammar.id;
      this.matcher.fed = outputIds.length;
      const replay: Promise<unknown>[] = [];
      let from = fed;
      for (; outputIds.length - from > REPLAY_TOKENS; from += REPLAY_TOKENS) {
        replay.push(thread.call(grammar, 'feed', id, grammar, outputIds.slice(from, from + REPLAY_TOKENS)));
      }
      const allowed = thread.call(grammar, 'advance', id, grammar, outputIds.slice(from));
      await Promise.all([...replay, allowed]);
      return allowed;
    });
    const stops = canEnd ? this.stopsAt(outputIds.length) : [];
    if (canGoOn || stops.length > 0) return { mask: allow(mask, stops) };
    if (canEnd) return { complete: true };
    throw new Refusal('The grammar cannot be used: no token of the vocabulary goes on with it.', 'grammar');
  }

  /** The stop tokens that the request lets the sampler choose at this position. */
  private stopsAt(position: number): number[] {
    const { stopTokenIds, allowedTokenIds, minTokens } = this.sampling;
    if (position < minTokens) return [];
    return stopTokenIds.filter((id) => allowedTokenIds.length === 0 || allowedTokenIds.includes(id));
  }
}
