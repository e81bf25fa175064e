// Tells the turns of episodes under way from new ones, and guesses which of those that have ended will go on.
//
// A prompt that extends the prompt of an ended sequence is its episode's next turn. Whether one will come is learnt from
// how outputs end: one that closes a tool call ends with another token than an answer does.
import { LRUCache } from 'lru-cache';
import type { v1 } from '../../../proto/contract.js';
import type { Sequence } from './sequence.js';
import { hashOfSalt, mix } from './token-hash.js';

/** Of the turns with one kind of ending: how many were waited for, and how many went on, in that time or at all. */
interface Odds {
  turns: number;
  soon: number;
  ever: number;
}

interface Turn {
  odds: Odds;
  priority: number;
  /** Its last token but a stop token, and where that stands. */
  token: number;
  position: number;
  /** It is waited for until this step, and has left so many blocks idle. */
  until: number;
  blocks: number;
}

/** A prompt, and those of its outputs that have yet to go on. */
interface Prompt {
  length: number;
  episode: number;
  turns: Turn[];
}

/** Older turns count for less and less beyond this many. */
const mostTurns = 128;
const mostPrompts = 2 ** 14;

export class Episodes {
  /** By their hashes. */
  private readonly prompts = new LRUCache<number, Prompt>({ max: mostPrompts });
  private readonly arrivals = new WeakMap<v1.Submission, { hash: number; episode?: number }>();
  /** By an output's last token before its stop token. Outputs without one count as one kind. */
  private readonly endings = new Map<number | undefined, Odds>();
  private readonly overall = { turns: 0, soon: 0, ever: 0 };
  private readonly awaited = new Set<Turn>();
  private step = 0;

  /** A next turn is taken to add so many blocks. */
  constructor(private readonly growth: number) {}

  /** Gives a next turn the place of its episode's first. */
  arrive(sequence: Sequence): void {
    const { submission } = sequence;
    const arrival = this.arrivals.get(submission) ?? this.recognize(submission);
    this.arrivals.set(submission, arrival);
    sequence.episode = arrival.episode;
  }

  /** How likely a sequence that ends now is to have a next turn. */
  chanceOfMore(sequence: Sequence): number {
    const { ever, turns } = this.oddsOf(sequence);
    return Math.min(ever / (turns + 1), 1);
  }

  /**
   * For a sequence that has sampled and is over. It has left so many `blocks` idle. It is waited for about twice
   * as long as it ran, so that episodes with slow tools never leave the engine idle.
   */
  end(sequence: Sequence, blocks: number): void {
    const { submission, length, outputIds, episode = sequence.arrival } = sequence;
    const hash = this.arrivals.get(submission)?.hash as number;
    const position = length - 1 - Number(stopped(sequence));
    const [token = 0] = sequence.tokens(position, position + 1);
    const until = this.step + 2 * outputIds.length + 16;
    const turn = { odds: this.oddsOf(sequence), priority: submission.priority, token, position, until, blocks };
    const turns = this.prompts.get(hash)?.turns.slice(1 - mostTurns) ?? [];
    this.prompts.set(hash, { length: submission.promptIds.length, episode, turns: [...turns, turn] });
    this.awaited.add(turn);
  }

  /** Called once a step. */
  tick(): void {
    this.step++;
    for (const turn of this.awaited) if (turn.until < this.step) this.stopWaiting(turn, false);
  }

  /** How many blocks a new episode should leave to next turns: of those that are waited for, and of so many `running`. */
  awaitedBlocks(priority: number, running: number): number {
    let sum = (running * this.growth * this.overall.soon) / (this.overall.turns + 1);
    for (const { odds, blocks, priority: own } of this.awaited) {
      if (own <= priority) sum += ((blocks + this.growth) * odds.soon) / (odds.turns + 1);
    }
    return Math.floor(sum);
  }

  private recognize({ promptIds, cacheSalt }: v1.Submission): { hash: number; episode?: number } {
    let hash = hashOfSalt(cacheSalt);
    let last: Prompt | undefined;
    for (let length = 0; length < promptIds.length; length++) {
      const earlier = this.prompts.peek(hash);
      if (earlier?.length === length) last = earlier;
      hash = mix(hash, promptIds[length] as number);
    }
    // A template may have rewritten the output, and then any of the prompt's will do.
    const own = last?.turns.findIndex(({ token, position }) => promptIds[position] === token) ?? 0;
    const [turn] = last?.turns.splice(Math.max(own, 0), 1) ?? [];
    if (turn) turn.odds.ever++;
    if (turn && this.awaited.has(turn)) this.stopWaiting(turn, true);
    return { hash, episode: last?.episode };
  }

  private stopWaiting(turn: Turn, wentOn: boolean): void {
    this.awaited.delete(turn);
    for (const odds of [turn.odds, this.overall]) {
      odds.soon += Number(wentOn);
      if (++odds.turns < mostTurns) continue;
      for (const count of ['turns', 'soon', 'ever'] as const) odds[count] /= 2;
    }
  }

  private oddsOf(sequence: Sequence): Odds {
    const ending = stopped(sequence) ? sequence.outputIds.at(-2) : undefined;
    const odds = this.endings.get(ending) ?? { turns: 0, soon: 0, ever: 0 };
    this.endings.set(ending, odds);
    return odds;
  }
}

const stopped = ({ submission, lastToken }: Sequence) => submission.sampling.stopTokenIds.includes(lastToken);
