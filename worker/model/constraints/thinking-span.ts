// Follows an output through its <think> span. It reads text, not IDs, because a model may spell a marker with one token
// or with several, and in more than one way.
import { Refusal } from '../../ground/refusal.js';
import type { Model } from './plugin.js';
import type { TokenTable } from './token-table.js';

const OPEN = '<think>';
const CLOSE = '</think>';

/** Given the whole output so far, the token that must come next, if any. */
export type Closer = (outputIds: readonly number[]) => number | undefined;

export class ThinkingSpans {
  /** By how many characters of CLOSE have been written: the longest token that goes on with it. */
  private readonly closers: (number | undefined)[];

  constructor(private readonly model: Pick<Model, 'tokens' | 'special'>) {
    this.closers = Array.from(CLOSE, (_, written) => {
      const candidates = Array.from(CLOSE.slice(written), (_, cut) => CLOSE.slice(written, CLOSE.length - cut));
      return candidates.map((text) => model.tokens.lastIndexOf(text)).find((id) => id >= 0);
    });
    if (this.closers.includes(undefined)) throw new Error(`The vocabulary cannot spell ${CLOSE}.`);
  }

  /**
   * Closes the span once the output has spent `budget` tokens in it. There is one span, which the prompt or the start of
   * the output opens: an answer may merely mention the marker. `awaited` are the tokens that a grammar waits for, which
   * are the ones to force if they spell the close.
   */
  closer(budget: number, promptIds: readonly number[], awaited: readonly number[] = []): Closer {
    const { tokens, special } = this.model;
    const textOf = (ids: readonly number[]) => ids.map((id) => tokens[id]).join('');
    // Only the turn that is being written counts.
    const turn = textOf(
      promptIds.slice(
        Math.max(
          promptIds.findLastIndex((id) => special.has(id)),
          0,
        ),
      ),
    );
    const exact = textOf(awaited).trim() === CLOSE;
    let state = turn.lastIndexOf(OPEN) > turn.lastIndexOf(CLOSE) ? 'open' : 'ahead';
    /** The end of the text, where a marker may have begun. */
    let tail = state === 'open' ? turn.slice(1 - CLOSE.length) : '';
    let position = 0;
    let spent = 0;
    return (outputIds) => {
      for (; position < outputIds.length && state !== 'over'; position++) {
        tail += tokens[outputIds[position] as number];
        if (state === 'open') spent++;
        else {
          tail = tail.trimStart();
          if (tail.startsWith(OPEN)) state = 'open';
          else if (!OPEN.startsWith(tail)) state = 'over';
        }
        if (tail.includes(CLOSE)) state = 'over';
        tail = tail.slice(1 - CLOSE.length);
      }
      if (state !== 'open' || spent < budget) return undefined;
      if (!exact) return this.closers[this.closers.findLastIndex((_, length) => tail.endsWith(CLOSE.slice(0, length)))];
      const isWritten = (count: number) => awaited.slice(0, count).every((id, at) => outputIds.at(at - count) === id);
      return awaited.findLast((_, count) => isWritten(count));
    };
  }
}

/** Refuses the budget if the vocabulary cannot close a span. */
export function thinkingSpansOf({ bytes, special }: Pick<TokenTable, 'bytes' | 'special'>): ThinkingSpans {
  const decoder = new TextDecoder();
  try {
    return new ThinkingSpans({ special, tokens: bytes.map((token) => decoder.decode(token)) });
  } catch (error) {
    throw new Refusal((error as Error).message, 'thinking_token_budget');
  }
}
