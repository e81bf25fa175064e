import type { Generation } from './generation.js';

const sum = (counts: number[]) => counts.reduce((total, count) => total + count, 0);

/** Token counts so far. A prompt counts once, however many choices it has. */
export function countTokens({ inputs, records }: Generation) {
  return {
    promptTokens: sum(inputs.map((input) => input.prompt.ids.length)),
    cachedTokens: sum(inputs.map((input) => input.cachedTokens)),
    outputTokens: sum(records.map((record) => record.ids.length)),
  };
}
