// Guesses a sequence's next tokens from what followed its last few before: in its prompt, in its own output, and in the
// other samples of that prompt. Only those with the same prompt and cache salt share anything, so timing betrays no text.
//
// It is a hash table of fixed size, in which new entries overwrite old ones. A collision only makes a guess wrong.
import type { v1 } from '../../../../proto/contract.js';
import type { Sequence } from '../sequence.js';
import { hashOfSalt, mix } from '../token-hash.js';

export interface Guess {
  token: number;
  /** That it is right, and all the guesses before it. */
  chance: number;
}

interface Odds {
  rate: number;
  trials: number;
}

/** The lengths of the contexts that are listed, and how often each is taken to be right until that is measured. */
const priors = new Map([
  [1, 0.15],
  [2, 0.3],
  [3, 0.45],
  [5, 0.6],
  [8, 0.75],
]);
const longestContext = Math.max(...priors.keys());
const entries = 2 ** 20;
/** A token gains a vote each time that it follows a context, and loses one when another does. */
const mostVotes = 3;
/** How much of a prompt's end is listed. */
const promptTokens = 8192;
const leastChance = 0.05;
/** A rate is the mean of about this many trials: at first, when they are its prior's, and later. */
const trials = { first: 4, most: 100 };

const placeOf = (key: number) => key & (entries - 1);

export class Lookup {
  private readonly keys = new Int32Array(entries);
  private readonly tokens = new Int32Array(entries);
  private readonly votes = new Uint8Array(entries);
  /** How often a guess has been right, by the length of its context and its votes. */
  private readonly odds = [...priors.values()].flatMap((rate) =>
    Array.from({ length: mostVotes }, (): Odds => ({ rate, trials: trials.first })),
  );
  private readonly scopes = new WeakMap<v1.Submission, number>();
  private readonly listedPrompts = new WeakSet<v1.Submission>();
  /** Where the listed part of each output ends. */
  private readonly listed = new WeakMap<Sequence, number>();

  /** Lists what is new in its output. Each token also shows whether the guess for it would have been right. */
  read(sequence: Sequence): void {
    const start = this.listed.get(sequence) ?? sequence.submission.promptIds.length;
    if (start < sequence.length) this.list(sequence, start, sequence.length, true);
    this.listed.set(sequence, sequence.length);
  }

  /** Up to `most` tokens that may follow the sequence and then `draft`. */
  guess(sequence: Sequence, draft: number[], most: number): Guess[] {
    const { submission, length } = sequence;
    if (!this.listedPrompts.has(submission)) {
      const end = submission.promptIds.length;
      this.list(sequence, Math.max(end - promptTokens, 1), end, false);
      this.listedPrompts.add(submission);
    }
    const scope = this.scopeOf(submission);
    const text = sequence.tokens(Math.max(length - longestContext, 0), length).concat(draft);
    const guesses: Guess[] = [];
    for (let chance = 1; guesses.length < most; ) {
      const found = this.find(keysBefore(scope, text, text.length));
      if (!found || submission.sampling.stopTokenIds.includes(found.token)) break;
      chance *= found.odds.rate;
      if (chance < leastChance) break;
      guesses.push({ token: found.token, chance });
      text.push(found.token);
    }
    return guesses;
  }

  private scopeOf(submission: v1.Submission): number {
    let scope = this.scopes.get(submission);
    scope ??= submission.promptIds.reduce(mix, hashOfSalt(submission.cacheSalt));
    this.scopes.set(submission, scope);
    return scope;
  }

  private list(sequence: Sequence, start: number, end: number, learn: boolean): void {
    const scope = this.scopeOf(sequence.submission);
    const first = Math.max(start - longestContext, 0);
    const text = sequence.tokens(first, end);
    for (let at = start - first; at < text.length; at++) {
      const keys = keysBefore(scope, text, at);
      const found = learn && this.find(keys);
      if (found) {
        const { odds, token } = found;
        odds.trials = Math.min(odds.trials + 1, trials.most);
        odds.rate += (Number(token === text[at]) - odds.rate) / odds.trials;
      }
      for (const key of keys) this.vote(key, text[at] as number);
    }
  }

  /** What follows the longest of these contexts that is listed. */
  private find(keys: number[]): { token: number; odds: Odds } | undefined {
    const longest = keys.findLastIndex((key) => this.votesOf(key) > 0);
    const key = keys[longest];
    if (key === undefined) return undefined;
    const odds = this.odds[longest * mostVotes + this.votesOf(key) - 1] as Odds;
    return { token: this.tokens[placeOf(key)] as number, odds };
  }

  private votesOf(key: number): number {
    return this.keys[placeOf(key)] === key ? (this.votes[placeOf(key)] as number) : 0;
  }

  private vote(key: number, token: number): void {
    const place = placeOf(key);
    const votes = this.votesOf(key) + (this.tokens[place] === token ? 1 : -1);
    if (votes <= 0) this.tokens[place] = token;
    this.keys[place] = key;
    this.votes[place] = Math.min(Math.max(votes, 1), mostVotes);
  }
}

/** The keys of the contexts that end before `end`, shortest first. */
function keysBefore(scope: number, text: number[], end: number): number[] {
  const keys: number[] = [];
  for (let length = 1, hash = scope; length <= Math.min(longestContext, end); length++) {
    hash = mix(hash, text[end - length] as number);
    if (priors.has(length)) keys.push(hash);
  }
  return keys;
}
