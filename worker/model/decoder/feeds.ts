// A step's spans as the inputs that architectures/program.ts describes.
import type { Tensors } from '../../ground/onnx/session.js';
import { hostTensor } from '../../ground/onnx/tensor.js';

/** Adjacent tokens of one sequence, from position `start` on. The blocks hold all before them, and have room for them. */
export interface Span {
  /** The name of the frozen weights that it runs on, in place of the serving ones. */
  frozen?: string;
  blocks: readonly number[];
  start: number;
  tokens: number[];
  /** Its adapter's. */
  slot?: number;
  /** Earlier positions run without the adapter. */
  slotFrom?: number;
  /** The experts that its tokens go to are kept with its blocks. */
  routed?: boolean;
  /**
   * For a hybrid, the row of the fixed states that it reads, and the row that it writes. Both are 0 unless given. At
   * position 0 it reads zeros, whatever its row holds.
   */
  state?: { from: number; to: number };
}

/**
 * The two blocks that follow a cache's own. The blank one stays zero, and pads block tables. Rows that only fill a
 * batch up write into the sink. The fixed states have two such rows too.
 */
export const spareBlocks = (blocks: number) => ({ blank: blocks, sink: blocks + 1 });

export const tableWidth = (spans: Span[]) => spans.reduce((most, { blocks }) => Math.max(most, blocks.length), 0);

export const slotAt = ({ slot = 0, slotFrom = 0 }: Span, position: number) => (position < slotFrom ? 0 : slot);

/** The `slotFrom` of an adapter that acts from the last place where a prompt has these tokens, if it names any. */
export function invokedAt(prompt: readonly number[], invocation: number[] | undefined): number {
  if (!invocation) return 0;
  const at = prompt.findLastIndex((_, start) => invocation.every((id, offset) => prompt[start + offset] === id));
  return at < 0 ? Infinity : at;
}

export const slotFeed = (spans: Span[]) =>
  hostTensor(Int32Array.from(spans.flatMap((span) => span.tokens.map((_, at) => slotAt(span, span.start + at)))));

export const stateToRead = ({ start, state }: Span, blank: number) => (start === 0 ? blank : (state?.from ?? 0));

export function stateFeeds(spans: Span[], blank: number): Tensors {
  return {
    states_from: hostTensor(Int32Array.from(spans, (span) => stateToRead(span, blank))),
    states_to: hostTensor(Int32Array.from(spans, ({ state }) => state?.to ?? 0)),
  };
}

/**
 * The same tokens in shorter spans. One run can take them all, as attention stores every key before it reads any. That
 * does not hold for fixed states.
 */
export function cutSpans(spans: Span[], longest: number): Span[] {
  return spans.flatMap((span) =>
    Array.from({ length: Math.ceil(span.tokens.length / longest) }, (_, piece) => ({
      ...span,
      start: span.start + piece * longest,
      tokens: span.tokens.slice(piece * longest, (piece + 1) * longest),
    })),
  );
}

export function raggedFeeds(spans: Span[], wanted: number[], blank: number): Tensors {
  const width = tableWidth(spans);
  const table = new Int32Array(spans.length * width).fill(blank);
  const bounds = new Int32Array(spans.length + 1);
  let longestSpan = 0;
  let longest = 0;
  for (const [index, { blocks, start, tokens }] of spans.entries()) {
    table.set(blocks, index * width);
    bounds[index + 1] = (bounds[index] as number) + tokens.length;
    longestSpan = Math.max(longestSpan, tokens.length);
    longest = Math.max(longest, start + tokens.length);
  }
  return {
    token_ids: hostTensor(Int32Array.from(spans.flatMap(({ tokens }) => tokens))),
    bounds: hostTensor(bounds),
    starts: hostTensor(Int32Array.from(spans, ({ start }) => start)),
    block_table: hostTensor(table, [spans.length, width]),
    reach: hostTensor(Int32Array.of(longestSpan, longest, longest)),
    wanted: hostTensor(Int32Array.from(wanted)),
  };
}
