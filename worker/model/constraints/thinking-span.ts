// Follows an output through its span of reasoning. It reads text, not IDs, because a model may spell a marker with one token
// or with several, and in more than one way.
import { LRUCache } from 'lru-cache';
import { Refusal } from '../../ground/refusal.js';
import type { Markers, Model } from './plugin.js';
import type { TokenTable } from './token-table.js';

export const THINK: Markers = { open: '<think>', close: '</think>' };

/** Given the whole output so far, the token that must come next, if any. */
export type Closer = (outputIds: readonly number[]) => number | undefined;

export class ThinkingSpans {
  private readonly spellings = new LRUCache<string, (number | undefined)[]>({
    max: 8,
    memoMethod: (close) => this.spell(close),
  });

  constructor(private readonly model: Pick<Model, 'tokens' | 'special'>) {}

  /** By how many characters of `close` have been written: the longest token that goes on with it. */
  private spell(close: string): (number | undefined)[] {
    return Array.from(close, (_, written) => {
      const candidates = Array.from(close.slice(written), (_, cut) => close.slice(written, close.length - cut));
      const id = candidates.map((text) => this.model.tokens.lastIndexOf(text)).find((each) => each >= 0);
      // A model that has the marker as a token need not have its characters.
      if (id === undefined && written === 0)
        throw new Refusal(`The vocabulary cannot spell ${close}.`, 'thinking_token_budget');
      return id;
    });
  }

  /**
   * Closes the span once the output has spent `budget` tokens in it. There is one span, which the prompt or the start of
   * the output opens: an answer may merely mention the marker. `awaited` are the tokens that a grammar waits for, which
   * are the ones to force if they spell the close.
   */
  closer(
    budget: number,
    promptIds: readonly number[],
    awaited: readonly number[] = [],
    markers?: Markers | null,
  ): Closer {
    const { open, close } = markers ?? THINK;
    const closers = this.spellings.memo(close);
    const { tokens, special } = this.model;
    const textOf = (ids: readonly number[]) => ids.map((id) => tokens[id]).join('');
    // Only the turn that is being written counts.
    const turn = textOf(
      promptIds.slice(
        Math.max(
          promptIds.findLastIndex((id) => special.has(id) && !(open + close).includes(tokens[id] as string)),
          0,
        ),
      ),
    );
    const exact = textOf(awaited).trim() === close;
    let state = turn.lastIndexOf(open) > turn.lastIndexOf(close) ? 'open' : 'ahead';
    /** The end of the text, where a marker may have begun. */
    let tail = state === 'open' ? turn.slice(1 - close.length) : '';
    let position = 0;
    let spent = 0;
    return (outputIds) => {
      for (; position < outputIds.length && state !== 'over'; position++) {
        tail += tokens[outputIds[position] as number];
        if (state === 'open') spent++;
        else {
          tail = tail.trimStart();
          if (tail.startsWith(open)) state = 'open';
          else if (!open.startsWith(tail)) state = 'over';
        }
        if (tail.includes(close)) state = 'over';
        if (state === 'open') tail = tail.slice(1 - close.length);
      }
      if (state !== 'open' || spent < budget) return undefined;
      if (!exact) return closers[closers.findLastIndex((_, length) => tail.endsWith(close.slice(0, length)))];
      const isWritten = (count: number) => awaited.slice(0, count).every((id, at) => outputIds.at(at - count) === id);
      return awaited.findLast((_, count) => isWritten(count));
    };
  }
}

export function thinkingSpansOf({ bytes, special }: Pick<TokenTable, 'bytes' | 'special'>): ThinkingSpans {
  const decoder = new TextDecoder();
  return new ThinkingSpans({ special, tokens: bytes.map((token) => decoder.decode(token)) });
}
