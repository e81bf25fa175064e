// What chat and completions replies have around their choices.
import { z } from 'zod';
import type { Generation } from '../../generation/generation.js';
import { countTokens } from '../../generation/usage.js';
import { stringifyLater } from '../../ground/json/stringify.js';
import { frame } from '../http/event-stream.js';
import type { TokenFields } from './token-fields.js';

/** Fields that change nothing here, and so are not reported as ignored. */
export const clientFields = {
  user: z.unknown().optional(),
  safety_identifier: z.string().optional(),
  service_tier: z.string().optional(),
};

export const streamOptionsField = z
  .object({ include_usage: z.boolean().nullish(), continuous_usage_stats: z.boolean().nullish() })
  .optional();

export function usageOf(generation: Generation, reasoningTokens = 0) {
  const { promptTokens, cachedTokens, outputTokens } = countTokens(generation);
  return {
    prompt_tokens: promptTokens,
    completion_tokens: outputTokens,
    total_tokens: promptTokens + outputTokens,
    reasoning_tokens: reasoningTokens,
    prompt_tokens_details: { cached_tokens: cachedTokens },
    completion_tokens_details: { reasoning_tokens: reasoningTokens },
  };
}

export interface EnvelopeOptions {
  id: string;
  object: string;
  model: string;
  streamOptions: z.infer<typeof streamOptionsField>;
  tokens: TokenFields;
  /** The chunk with the IDs is a named event, which a router can pick out without parsing it. */
  namesIds?: boolean;
  usage(): ReturnType<typeof usageOf>;
}

export class Envelope {
  private readonly head;
  /** The head is the same in every chunk, so it is serialized once. */
  private readonly chunkStart: string;
  private finishes = 0;

  constructor(private readonly options: EnvelopeOptions) {
    const { id, object, model } = options;
    this.head = { id, object, created: Math.floor(Date.now() / 1000), model };
    this.chunkStart = `data: ${JSON.stringify(this.head).slice(0, -1)},`;
  }

  whole(choices: unknown, extra?: object) {
    const { tokens, usage } = this.options;
    return { ...this.head, choices, usage: usage(), ...extra, metadata: tokens.metadata(), sglext: tokens.sglext() };
  }

  chunk(choice: { finish_reason: string | null }, extra?: object): string {
    const { streamOptions, usage, tokens } = this.options;
    const last = choice.finish_reason !== null && ++this.finishes === tokens.generation.records.length;
    if (last && !tokens.sglextHasIds) extra = { ...extra, sglext: tokens.sglext() };
    const body = { choices: [choice], usage: streamOptions?.continuous_usage_stats ? usage() : undefined, ...extra };
    return `${this.chunkStart}${stringifyLater(body).slice(1)}\n\n`;
  }

  /** A chunk of one choice, given as JSON, and nothing else. */
  bareChunk(choice: string): string {
    return `${this.chunkStart}"choices":[${choice}]}\n\n`;
  }

  /** The chunks after every choice has finished. */
  closing(): string {
    const { tokens, streamOptions, usage } = this.options;
    const sglext = tokens.sglextHasIds && tokens.sglext();
    const bare = (fields: object, event?: string) => frame({ ...this.head, choices: [], ...fields }, event);
    const event = this.options.namesIds ? 'sglext_ids' : undefined;
    return (sglext ? bare({ sglext }, event) : '') + (streamOptions?.include_usage ? bare({ usage: usage() }) : '');
  }
}
