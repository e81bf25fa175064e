// Runs the steps that need the most memory, so that onnxruntime's arenas have their final size before the cache is sized.
import type { Decoder, DecoderSizes } from './decoder/decoder.js';
import type { Span } from './decoder/feeds.js';
import type { ModelSpec } from './model-spec.js';
import type { Sampler } from './sampler/sampler.js';

export interface ModelSizes extends DecoderSizes {
  /** The most tokens that a step prefills. */
  prefillTokens: number;
}

/** The results mean nothing: the cache has one block, which every position of every span shares. */
export function runLargestSteps(decoder: Decoder, sampler: Sampler, spec: ModelSpec, sizes: ModelSizes): void {
  const { context, sequences, rows, prefillTokens } = sizes;
  const spans = (count: number, length: number, end: number): Span[] => {
    const blocks = Array<number>(Math.ceil(end / spec.operators.blockSize)).fill(0);
    return Array<Span>(count).fill({ blocks, start: end - length, tokens: Array<number>(length).fill(0) });
  };
  const wanted = (count: number) => Array<number>(count).fill(0);
  decoder.setCache({ blocks: 1 }, true);

  const short = Math.min(Math.ceil(prefillTokens / sequences), context);
  sampler.runLargest(decoder.run(spans(sequences, short, short), wanted(rows)), sequences);
  const long = Math.min(prefillTokens, context);
  decoder.run(spans(Math.min(Math.ceil(prefillTokens / long), sequences), long, context), wanted(rows));
  decoder.run(spans(sequences, 1, context), wanted(sequences));
}
