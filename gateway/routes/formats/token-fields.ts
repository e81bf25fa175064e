// Token IDs under each name that clients read them by.
import { z } from 'zod';
import { type Delta, wholeDelta } from '../../generation/cursor.js';
import type { Generation } from '../../generation/generation.js';
import type { PromptRecord } from '../../generation/prompt-record.js';
import type { TokenRecord } from '../../generation/token-record.js';
import { LazyList, type RawJson, toRawJson } from '../../ground/json/stringify.js';
import { maskRows, sglangRoutes, vllmRoutes } from './replay-data.js';

/** `sglang` is the choices' SGLang fields and the IDs in `sglext`; `sglext` is the latter alone. */
export const spellings = ['sglang', 'vllm', 'sglext'] as const;
export type Spelling = (typeof spellings)[number];

export const tokenFlagFields = z
  .object({
    return_token_ids: z.boolean().describe('Return the exact IDs of the prompt and of the output'),
    return_prompt_token_ids: z.boolean(),
    return_input_ids_in_sglext: z.boolean(),
    return_output_ids_in_sglext: z.boolean(),
    return_tokens_as_token_ids: z.boolean(),
  })
  .partial().shape;

export type TokenFlags = z.infer<z.ZodObject<typeof tokenFlagFields>> & {
  return_weight_versions?: boolean;
  return_meta_info?: boolean;
  return_routed_experts?: boolean;
};

/** The ID fields of one reply. A field that was not asked for is undefined, and so is left out. */
export class TokenFields {
  private readonly sglang: boolean;
  private readonly vllm: boolean;
  private readonly inSglext: boolean;
  private readonly serialized = new Map<PromptRecord, RawJson>();
  private lastOutput: { record: TokenRecord; json: RawJson } | undefined;

  constructor(
    readonly generation: Generation,
    private readonly flags: TokenFlags,
    kept: readonly Spelling[] = spellings,
  ) {
    const on = (spelling: Spelling) => Boolean(flags.return_token_ids) && kept.includes(spelling);
    this.sglang = on('sglang');
    this.vllm = on('vllm');
    this.inSglext = this.sglang || on('sglext');
  }

  /** A choice's new output IDs, their masks, and at its end the weights' versions and the routed experts. */
  output(delta: Delta) {
    const { record, start, end, finish } = delta;
    const inMetaInfo = this.flags.return_meta_info;
    const all = end - start > 16 && end - start === record.ids.length && record.finish;
    const ids = this.sglang || this.vllm ? (all ? this.outputOf(record) : record.ids.slice(start, end)) : undefined;
    return {
      response_token_ids: this.sglang ? ids : undefined,
      token_ids: this.vllm ? ids : undefined,
      loss_mask: record.lossMask(start, end),
      sampling_mask: inMetaInfo ? undefined : maskRows(delta),
      routed_experts: inMetaInfo ? undefined : vllmRoutes(delta, this.generation.model),
      weight_versions: finish && this.flags.return_weight_versions ? record.versions : undefined,
    };
  }

  /** `output` as JSON members, each after a comma, for a choice that has no sampling mask and goes on. */
  outputJson({ record, start, end }: Delta): string {
    const ids = end - start === 1 ? `[${record.ids[start]}]` : `[${record.ids.slice(start, end)}]`;
    const mask = record.lossMask(start, end);
    return (
      (this.sglang ? `,"response_token_ids":${ids}` : '') +
      (this.vllm ? `,"token_ids":${ids}` : '') +
      (mask ? `,"loss_mask":[${mask}]` : '')
    );
  }

  /** With `inVllm`, vLLM's spelling has the prompt here too, as on completions. */
  choicePrompt(record: TokenRecord, inVllm = false): RawJson | undefined {
    const wanted = this.sglang || this.flags.return_prompt_token_ids || (this.vllm && inVllm);
    return wanted ? this.promptOf(record.input) : undefined;
  }

  rootPrompt(): RawJson | undefined {
    return this.vllm ? this.onlyPrompt() : undefined;
  }

  /** Spans appear only on request, because strict clients type `metadata` as strings. */
  metadata() {
    const { weightVersion, versions } = this.generation.records[0] as TokenRecord;
    return { weight_version: weightVersion, weight_versions: this.flags.return_token_ids ? versions : undefined };
  }

  /** Whether `sglext` holds IDs. If not, a stream must do without a chunk that has no choice, which vLLM never sends. */
  get sglextHasIds(): boolean {
    return Boolean(this.inSglext || this.flags.return_input_ids_in_sglext || this.flags.return_output_ids_in_sglext);
  }

  sglext() {
    const {
      return_token_ids: all,
      return_input_ids_in_sglext: input,
      return_output_ids_in_sglext: output,
    } = this.flags;
    const { records } = this.generation;
    const routed = this.flags.return_routed_experts && !this.flags.return_meta_info;
    const routes = routed ? sglangRoutes(wholeDelta(records[0] as TokenRecord)) : undefined;
    if (!all && !input && !output) return routes;
    const outputs = new LazyList(records, (record) => this.outputOf(record));
    return {
      prompt_token_ids: this.inSglext ? this.onlyPrompt() : undefined,
      completion_token_ids: this.inSglext ? outputs : undefined,
      input_ids: input ? this.onlyPrompt() : undefined,
      output_ids: output ? outputs : undefined,
      weight_versions: all ? records.map((record) => record.versions) : undefined,
      sampling: all ? this.sampling() : undefined,
      ...routes,
    };
  }

  /** Prompts of a batch differ only in a default budget that the context cut short. */
  private sampling() {
    const all = this.generation.inputs.map((input) => input.prompt.settings);
    return all.reduce((least, settings) => (settings.max_tokens < least.max_tokens ? settings : least));
  }

  private onlyPrompt(): RawJson | undefined {
    const [input, another] = this.generation.inputs;
    return input && !another ? this.promptOf(input) : undefined;
  }

  /** A reply has it up to three times. Only the last is kept, as a reply may be larger than memory. */
  private outputOf(record: TokenRecord): RawJson {
    if (this.lastOutput?.record !== record) this.lastOutput = { record, json: toRawJson(record.ids) };
    return this.lastOutput.json;
  }

  private promptOf(input: PromptRecord): RawJson {
    const json = this.serialized.get(input) ?? toRawJson(input.prompt.ids);
    this.serialized.set(input, json);
    return json;
  }
}

/** Why a choice stopped, as SGLang and vLLM each say it. vLLM does not name the model's usual EOS. */
export function stopFields({ finish }: Delta, { model }: Generation) {
  if (!finish) return undefined;
  const { matched } = finish;
  return { matched_stop: matched, stop_reason: matched === model.description.eosTokenIds[0] ? null : matched };
}
