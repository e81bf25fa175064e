import { randomUUID } from 'node:crypto';
import { mayTieHead } from './checkpoint-check.js';
import type { EngineClient } from './engine-client.js';
import { type EngineControl, precisionOf } from './engine-control.js';
import { isLogprob } from './engine-dialect.js';
import type { VllmInfo } from './server-info.js';

interface Scores {
  prompt_logprobs?: (Record<number, { logprob: number }> | null)[];
}

/** It packs a copy of each matrix as it loads, and a reload passes over a head that is tied. */
const STALE_HEAD =
  "vLLM's CPU build would keep the old head of a model with tied embeddings. " +
  'Serve a copy with an lm_head.weight and "tie_word_embeddings": false.';

export const onCpu = (config?: { device_config: object }) => Object.values(config?.device_config ?? {}).includes('cpu');

/** A worker may have died while its engine was paused or asleep. Waking ends both. */
export async function rouseVllm(client: EngineClient): Promise<void> {
  const { is_sleeping } = await client.json<{ is_sleeping: boolean }>('/is_sleeping');
  if (is_sleeping) await client.text('/wake_up', {});
}

/** These routes are there with VLLM_SERVER_DEV_MODE=1. */
export async function vllmControl(
  client: EngineClient,
  { vllm_config: config }: VllmInfo,
  folder: string,
): Promise<EngineControl> {
  const { model, dtype, quantization, enable_sleep_mode } = config.model_config;
  const { world_size } = await client.json<{ world_size: number }>('/get_world_size');
  const post = async (path: string, body = {}) => void (await client.text(path, body));
  return {
    // The configuration is that of the API's process, which a reload does not change.
    startingPath: model,
    cannotLoad: onCpu(config) && mayTieHead(folder) ? STALE_HEAD : undefined,
    precision: precisionOf(dtype.replace('torch.', ''), quantization, config.cache_config?.cache_dtype),
    asleep: enable_sleep_mode || onCpu(config) ? 'parked' : undefined,
    receiver: {
      ranks: world_size,
      backend: config.weight_transfer_config?.backend,
      preservedNames: config.model_config.sleep_preserve_parameter_names ?? [],
    },
    pause: (recompute) => post(`/pause?mode=keep&clear_cache=${recompute}`),
    resume: () => post('/resume'),
    load: (weights_path) => post('/collective_rpc', { method: 'reload_weights', kwargs: { weights_path } }),
    label: async () => (await client.json<{ weight_version: string }>('/weight_info')).weight_version,
    setLabel: (new_version) => post('/update_weight_version', { new_version }),
    sleep: () => post('/sleep?level=1&mode=keep'),
    wake: (part) => post(`/wake_up?tags=${part === 'cache' ? 'kv_cache' : part}`),

    async score(tokenIds, adapter) {
      const { prompt_logprobs } = await client.json<Scores>('/inference/v1/generate', {
        model: adapter,
        token_ids: tokenIds,
        cache_salt: randomUUID(),
        priority: config.scheduler_config?.policy === 'priority' ? -1 : undefined,
        sampling_params: { max_tokens: 1, top_k: 1, prompt_logprobs: 0, detokenize: false },
      });
      return tokenIds.slice(1).map((id, index) => {
        const logprob = prompt_logprobs?.[index + 1]?.[id]?.logprob;
        return isLogprob(logprob) ? logprob : Number.NaN;
      });
    },
  };
}
