// The one path from a dialect's request to running sequences.
import type { FastifyReply } from 'fastify';
import { z } from 'zod';
import { ApiError, invalid } from '../errors.js';
import { limits } from '../limits.js';
import type { Model } from '../model/model.js';
import type { JobRunner } from '../pool/job.js';
import type { ModelDefaults } from '../sampling/defaults.js';
import { nameField, type SamplingFields } from '../sampling/fields.js';
import { fitContext, resolveSettings } from '../sampling/settings.js';
import { Generation } from './generation.js';
import type { GenerationMetrics } from './metrics.js';
import type { Prompt } from './prompt-record.js';

/** The fields that say which model a request is for, what it is called, and where and how long it may run. */
export const requestFields = {
  model: z.string().optional(),
  stream: z.boolean().optional(),
  rid: nameField.optional(),
  request_id: nameField.optional(),
  prompt_cache_key: z.string().optional(),
  timeout: z.number().positive().max(2_000_000).optional().describe('Seconds until the request fails with a 504'),
};

export type RequestFields = z.infer<z.ZodObject<typeof requestFields>>;

/** What a dialect decides about a request's prompts, besides the sampling fields. */
export interface PromptOptions
  extends Partial<Pick<Prompt, 'n' | 'firstChoice' | 'logprobs' | 'scoring' | 'grammar' | 'markers'>> {
  requestId: string;
  defaults: ModelDefaults;
}

/** Resolves and checks prompts that share their settings, a drawn seed included. */
export function resolvePrompts(
  model: Model,
  batch: number[][],
  fields: SamplingFields,
  options: PromptOptions,
): Prompt[] {
  const { requestId, defaults, n = 1, firstChoice = 0, logprobs, grammar, markers = [] } = options;
  const settings = resolveSettings(model, fields, defaults);
  model.tokenizer.check(grammar?.afterTokenIds ?? [], 'structured_outputs.after_token_ids');
  const scored = fields.prompt_logprobs === undefined ? undefined : { from: 1, top: fields.prompt_logprobs };
  return batch.map((untruncated, index) => {
    const { promptIds, lengths } = fitContext(untruncated, fields, defaults, model.description.maxModelLen);
    return {
      requestId,
      ids: promptIds,
      settings: { ...settings, ...lengths },
      // Counted across the batch, so that two equal prompts in it are two samples.
      firstChoice: firstChoice + index * n,
      n,
      logprobs,
      scoring: options.scoring ?? scored,
      grammar,
      markers,
      priority: fields.priority ?? 0,
      cacheSalt: fields.cache_salt ?? '',
    };
  });
}

/** Each prompt of a batch takes its own copy of the settings to a worker. */
export function checkSharedSettings(fields: SamplingFields, prompts: number): void {
  const lists = [
    Object.keys(fields.logit_bias ?? {}),
    fields.allowed_token_ids,
    fields.stop_token_ids,
    fields.forced_token_ids,
  ];
  const total = prompts * lists.reduce((sum, list) => sum + (list?.length ?? 0), 0);
  if (total > limits.settingTokens) {
    const message = `The token IDs in the settings, times the prompts, come to ${total}; the limit is ${limits.settingTokens}`;
    throw new ApiError('invalid', message);
  }
}

/** The ID by which a request is logged and can be aborted. */
export function requestIdOf({ request }: FastifyReply, fields: RequestFields): string {
  return fields.rid || (request.headers['x-request-id'] ? request.id : fields.request_id) || request.id;
}

const traceparentFormat = /^(?!ff)[\da-f]{2}-(?!0{32})([\da-f]{32})-(?!0{16})[\da-f]{16}-[\da-f]{2}$/;

export class Pipeline {
  private readonly running = new Set<Generation>();

  constructor(
    private readonly pool: JobRunner,
    private readonly metrics: GenerationMetrics,
  ) {}

  /** Starts a generation that lasts no longer than its client's connection. */
  start(
    reply: FastifyReply,
    model: Model,
    prompts: Prompt[],
    fields: Omit<RequestFields, 'rid'>,
    runner = this.pool,
  ): Generation {
    checkSize(prompts);
    const { request, raw } = reply;
    const header = (name: string) => request.headers[name]?.toString();
    const [traceparent, traceId] = header('traceparent')?.match(traceparentFormat) ?? [];
    const { session } = request.params as { session?: string };
    const generation = new Generation(model, prompts, {
      stream: Boolean(fields.stream),
      affinity: header('x-session-id') || header('x-smg-routing-key') || fields.prompt_cache_key || session,
      timeoutMs: fields.timeout && fields.timeout * 1000,
      traceparent,
      tracestate: traceparent && header('tracestate')?.slice(0, 512),
    });
    const log = request.server.log.child({ requestId: prompts[0]?.requestId, traceId });
    this.metrics.observe(generation, request.routeOptions.url ?? '', log);
    this.running.add(generation);
    generation.over.then(() => this.running.delete(generation));
    // The request's own `close` fires as soon as its body is read. The response's tells a hang-up.
    raw.once('close', () => generation.cancel());
    if (request.socket.destroyed) generation.cancel();
    generation.start(runner);
    return generation;
  }

  failAll(error: ApiError): void {
    for (const generation of this.running) generation.fail(error);
  }
}

function checkSize(prompts: Prompt[]): void {
  const choices = prompts.reduce((total, { n }) => total + n, 0);
  if (choices > limits.choices)
    throw invalid('n', `${choices} choices exceed the limit of ${limits.choices} a request`);
  const tokens = prompts.reduce((total, { n, ids }) => total + n * ids.length, 0);
  if (tokens > limits.choicePromptTokens) {
    throw invalid('n', `prompt tokens times n come to ${tokens}, past the limit of ${limits.choicePromptTokens}`);
  }
}
