// The one path from a dialect's request to running sequences.

import type { Logger } from 'pino';
import { ApiError, invalid } from '../ground/errors.js';
import { limits } from '../ground/limits.js';
import type { JobRunner } from '../resources/pool/job.js';
import type { Caller } from './caller.js';
import { whenAborted } from './caller.js';
import { Generation } from './generation.js';
import type { GenerationMetrics } from './metrics.js';
import type { Model } from './model.js';
import type { Prompt } from './prompt-record.js';
import { askedColumns } from './settings/asked-columns.js';
import type { ModelDefaults } from './settings/defaults.js';
import type { SamplingFields } from './settings/fields.js';
import { guardOf } from './settings/guard.js';
import { columnModes } from './settings/logprobs-modes.js';
import { resolveReplay, type Storing } from './settings/replay.js';
import { drawsSeed, fitContext, resolveSettings, type Settings } from './settings/settings.js';

/** What a dialect decides about a request's prompts, besides the sampling fields. */
export interface PromptOptions
  extends Partial<
    Pick<Prompt, 'n' | 'firstChoice' | 'logprobs' | 'scoring' | 'grammar' | 'markers' | 'given' | 'exchangeId'>
  > {
  /** Those of each prompt. */
  images?: Prompt['images'][];
  /** The request's `model`, which may name an adapter. */
  name: string | undefined;
  requestId: string;
  defaults: ModelDefaults;
  storing?: Storing;
}

/** Resolves and checks prompts that share their settings, a drawn seed included. */
export function resolvePrompts(
  model: Model,
  batch: number[][],
  fields: SamplingFields,
  options: PromptOptions,
): Prompt[] {
  const { requestId, defaults, n = 1, firstChoice = 0, grammar, markers = [] } = options;
  const settings = resolveSettings(model, fields, defaults, options.name);
  const listed = Boolean(fields.logprob_token_ids?.length);
  const given = model.tokenizer.check((listed ? fields.logprob_token_ids : options.given) ?? [], 'logprob_token_ids');
  const logprobs = listed ? 0 : options.logprobs;
  const counts = { logprobs, prompt_logprobs: fields.prompt_logprobs, logprob_token_ids: given.length };
  for (const [param, count = 0] of Object.entries(counts)) {
    if (count > model.maxLogprobs)
      throw invalid(param, `${count} exceeds the limit of ${model.maxLogprobs} (--max-logprobs)`);
  }
  model.tokenizer.check(grammar?.afterTokenIds ?? [], 'structured_outputs.after_token_ids');
  const scored = fields.prompt_logprobs === undefined ? undefined : { from: 1, top: fields.prompt_logprobs };
  let fitted: Settings | undefined;
  return batch.map((untruncated, index) => {
    const { promptIds, lengths } = fitContext(untruncated, fields, defaults, model.description.maxModelLen);
    const images = options.images?.[index];
    if (images && promptIds !== untruncated) throw invalid('truncate_prompt_tokens', 'cannot cut a prompt with images');
    // Nearly always a batch has one budget, and so one copy of the settings.
    if (!fitted || fitted.max_tokens !== lengths.max_tokens) fitted = { ...settings, ...lengths };
    const modes = columnModes(fitted, grammar);
    const replay = resolveReplay(model, fields, promptIds.length, options.storing);
    return {
      requestId,
      ids: promptIds,
      images,
      settings: fitted,
      guard: guardOf(fields),
      seedDrawn: drawsSeed(fields),
      // Counted across the batch, so that two equal prompts in it are two samples.
      firstChoice: firstChoice + index * n,
      n,
      logprobs,
      alternatives: options.storing ? Math.max(logprobs ?? 0, fields.kept?.top_logprobs ?? 0) : logprobs,
      given,
      listsGiven: listed,
      exchangeId: options.exchangeId,
      modes,
      columns: askedColumns(fields, modes, replay, Boolean(options.exchangeId)),
      replay,
      returnsLossMask: fields.return_loss_mask ?? false,
      scoring: options.scoring ?? scored,
      grammar,
      markers,
      priority: fields.priority ?? 0,
      cacheSalt: saltOf(fields),
    };
  });
}

function saltOf({ cache_salt: salt = '', extra_key: key = '' }: SamplingFields): string {
  return salt && key ? JSON.stringify([salt, key]) : salt || key;
}

/** Each prompt of a batch takes its own copy of the settings to a worker. */
export function checkSharedSettings(fields: SamplingFields, prompts: number): void {
  const lists = [
    Object.keys(fields.logit_bias ?? {}),
    fields.allowed_token_ids,
    fields.stop_token_ids,
    fields.forced_token_ids,
    fields.logprob_token_ids,
  ];
  const total = prompts * lists.reduce((sum, list) => sum + (list?.length ?? 0), 0);
  if (total > limits.settingTokens) {
    const message = `The token IDs in the settings, times the prompts, come to ${total}; the limit is ${limits.settingTokens}`;
    throw new ApiError('invalid', message);
  }
}

/** Where one model's generations run, and are measured. */
export interface Lane {
  pool: JobRunner;
  metrics: GenerationMetrics;
}

export class Pipeline {
  private readonly running = new Set<Generation>();

  constructor(
    private readonly laneOf: (model: Model) => Lane,
    private readonly logger: Logger,
  ) {}

  /** Starts a generation that lasts no longer than its caller waits. */
  start(caller: Caller, model: Model, prompts: Prompt[], runner?: JobRunner): Generation {
    checkSize(prompts);
    const { pool, metrics } = this.laneOf(model);
    const generation = new Generation(model, prompts, caller);
    const log = this.logger.child({ requestId: prompts[0]?.requestId, traceId: caller.traceparent?.split('-')[1] });
    metrics.observe(generation, caller.route, log);
    this.running.add(generation);
    generation.over.then(() => this.running.delete(generation));
    whenAborted(caller.signal, () => generation.cancel());
    generation.start(runner ?? pool);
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
  let outputs = 0;
  let alternatives = 0;
  for (const { n, ids, settings, alternatives: logprobs = 0, scoring, given } of prompts) {
    outputs += n * settings.max_tokens;
    alternatives +=
      n * settings.max_tokens * (logprobs + given.length) + (scoring ? ids.length * (scoring.top + given.length) : 0);
  }
  const beyond = `, past the limit of ${limits.recordEntries}. Give a smaller max_tokens, or split the request`;
  if (outputs > limits.recordEntries) throw invalid('max_tokens', `the choices' budgets come to ${outputs}${beyond}`);
  if (alternatives > limits.recordEntries)
    throw invalid('logprobs', `the alternatives could come to ${alternatives}${beyond}`);
}
