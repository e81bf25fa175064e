import { randomUUID } from 'node:crypto';
import { setTimeout as delay } from 'node:timers/promises';
import { readTextConfig } from '../../ground/hub/model-files.js';
import { internal } from '../../ground/refusal.js';
import { type EngineClient, EngineError } from './engine-client.js';
import { type EngineControl, precisionOf } from './engine-control.js';
import type { SglangInfo } from './server-info.js';

interface ModelConfig {
  dtype?: string;
  torch_dtype?: string;
  quantization_config?: { quant_method?: string };
}

interface Scores {
  meta_info: { input_token_logprobs?: [logprob: number | null, id: number][] };
}

const FLUSH = { tries: 50, waitMs: 200 };
const DTYPES: Record<string, string> = { half: 'float16', float: 'float32' };

/** Under "auto" SGLang follows the model, but takes float16 in place of float32. */
function sglangPrecision({ dtype, quantization, kv_cache_dtype }: SglangInfo, folder: string): string {
  const config = readTextConfig<ModelConfig>(folder);
  const automatic = (config.dtype ?? config.torch_dtype) === 'bfloat16' ? 'bfloat16' : 'float16';
  const main = dtype === 'auto' ? automatic : (DTYPES[dtype] ?? dtype);
  return precisionOf(main, quantization ?? config.quantization_config?.quant_method, kv_cache_dtype);
}

async function command(client: EngineClient, path: string, body = {}): Promise<void> {
  const answer = await client.json<{ success?: boolean; message?: string } | null>(path, body, { admin: true });
  if (answer?.success === false) throw new EngineError(400, answer.message ?? path);
}

/** Its loaders for other families, Qwen3's among them, pass over fused experts without a word. */
export const sglangReadsFusedExperts = (modelType: string) => modelType.startsWith('qwen3_5');

/** A worker may have died while its engine was paused or asleep. SGLang shows neither. */
export async function rouseSglang(client: EngineClient): Promise<void> {
  await command(client, '/resume_memory_occupation');
  await command(client, '/continue_generation');
}

export function sglangControl(client: EngineClient, info: SglangInfo, folder: string): EngineControl {
  const post = (path: string, body?: object) => command(client, path, body);
  const losesWeights = info.enable_memory_saver && !info.enable_weights_cpu_backup;
  const canSleep = info.enable_memory_saver || info.device === 'cpu';
  return {
    readsFusedExperts: sglangReadsFusedExperts,
    startingPath: info.model_path,
    precision: sglangPrecision(info, folder),
    asleep: canSleep ? (losesWeights ? 'lost' : 'parked') : undefined,
    receiver: {
      ranks: (info.tp_size ?? 1) * (info.pp_size ?? 1),
      obstacle: (info.dp_size ?? 1) > 1 ? 'SGLang needs a --dp-size of 1. Give each replica a worker.' : '',
    },

    async pause(recompute) {
      if (!recompute) return post('/pause_generation', { mode: 'in_place' });
      for (let tries = 1; ; tries++) {
        await post('/pause_generation', { mode: 'retract' });
        try {
          return void (await client.text('/flush_cache', {}, { admin: true }));
        } catch (error) {
          if (!(error instanceof EngineError && error.status === 400)) throw error;
          if (tries === FLUSH.tries) throw internal(error.message);
        }
        // A request whose grammar is being compiled holds up a flush, and gets further only while the engine runs.
        await post('/continue_generation');
        await delay(FLUSH.waitMs);
      }
    },

    resume: () => post('/continue_generation'),
    // The pause has flushed. A flush that failed here would be reported as a failed load.
    load: (model_path) => post('/update_weights_from_disk', { model_path, flush_cache: false }),
    label: async () => (await client.json<{ weight_version: string }>('/model_info')).weight_version,
    setLabel: (new_version) => post('/update_weight_version', { new_version, abort_all_requests: false }),
    sleep: () => post('/release_memory_occupation'),
    wake: (part) => post('/resume_memory_occupation', { tags: part === 'cache' ? ['kv_cache', 'cuda_graph'] : [part] }),

    async score(tokenIds, adapter) {
      const { meta_info } = await client.json<Scores>('/generate', {
        input_ids: tokenIds,
        return_logprob: true,
        logprob_start_len: 0,
        extra_key: randomUUID(),
        lora_path: adapter,
        sampling_params: { max_new_tokens: 0, temperature: 0 },
      });
      return tokenIds.slice(1).map((id, index) => {
        const [logprob, scored] = meta_info.input_token_logprobs?.[index + 1] ?? [];
        return scored === id && typeof logprob === 'number' ? logprob : Number.NaN;
      });
    },
  };
}
