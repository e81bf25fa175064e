import { oneOf, repeated } from './character-set.js';
import type { Rules } from './rules.js';

/**
 * XGrammar passes over the vocabulary once for every position at which a grammar counts a character. So all runs of a
 * character share rules that count up to a block, and longer runs count blocks.
 */
const BLOCK = 32;

/** EBNF for runs of a character, given the ways to write it and what ends the run. */
export class CharacterRun {
  private readonly key: string;

  constructor(
    private readonly rules: Rules,
    private readonly spellings: string[],
    private readonly end = '""',
  ) {
    this.key = `${spellings.join('|')} ${end}`;
  }

  /** `most` may be infinite. */
  between(least: number, most: number): string {
    const start = least > 0 ? `${this.blocks(Math.floor(least / BLOCK))} ${this.exactly(least % BLOCK)} ` : '';
    return `${start}${this.upTo(most - least)}`;
  }

  private upTo(most: number): string {
    if (most === 0) return this.end;
    if (most < BLOCK || most === Infinity) {
      return this.rules.define(`up to ${most} ${this.key}`, () => `${this.end} | ${this.before(this.upTo(most - 1))}`);
    }
    const blocks = Math.floor(most / BLOCK);
    const shorter = `${repeated(this.exactly(BLOCK), 0, blocks - 1)} ${this.upTo(BLOCK - 1)}`;
    return oneOf([shorter, `${this.blocks(blocks)} ${this.upTo(most % BLOCK)}`]);
  }

  private exactly(count: number): string {
    if (count === 0) return '""';
    return this.rules.define(`exactly ${count} ${this.key}`, () => this.before(this.exactly(count - 1)));
  }

  private blocks(count: number): string {
    return count === 0 ? '""' : repeated(this.exactly(BLOCK), count, count);
  }

  private before(next: string): string {
    return this.spellings.map((spelling) => `${spelling} ${next}`).join(' | ');
  }
}
