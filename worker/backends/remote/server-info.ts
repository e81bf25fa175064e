// What an engine says of how it was started. vLLM lists its packages for each answer, so a worker asks once.
import { type EngineClient, unlessStatus } from './engine-client.js';

export interface VllmInfo {
  vllm_config: {
    model_config: {
      model: string;
      dtype: string;
      quantization?: string | null;
      max_model_len?: number;
      logprobs_mode: string;
      max_logprobs: number;
      enable_sleep_mode: boolean;
      sleep_preserve_parameter_names?: string[] | null;
      enable_trace_replay?: boolean;
      return_sampling_mask?: boolean;
    };
    aux_output_config?: { enable_return_routed_experts?: boolean };
    cache_config?: { cache_dtype: string };
    device_config: object;
    lora_config: { max_lora_rank: number } | null;
    scheduler_config?: { policy: string; stream_interval: number; enable_chunked_prefill: boolean };
    weight_transfer_config?: { backend: string } | null;
  };
  vllm_env: { VLLM_ALLOW_RUNTIME_LORA_UPDATING?: boolean };
}

export interface SglangInfo {
  model_path: string;
  dtype: string;
  quantization?: string | null;
  kv_cache_dtype?: string;
  device?: string;
  tp_size?: number;
  pp_size?: number;
  dp_size?: number;
  max_req_input_len?: number;
  stream_interval?: number;
  tokenizer_worker_num?: number;
  incremental_streaming_output?: boolean;
  enable_deterministic_inference?: boolean;
  enable_return_routed_experts?: boolean;
  sampling_mask_max_tokens?: number;
  enable_memory_saver?: boolean;
  enable_weights_cpu_backup?: boolean;
  enable_lora?: boolean | null;
  max_lora_rank?: number | null;
  admin_api_key?: string | null;
}

/** vLLM has the route only in its development mode. */
export type ServerInfo = { engine: 'vllm'; info: VllmInfo | undefined } | { engine: 'sglang'; info: SglangInfo };

export async function readServerInfo(client: EngineClient, engine: ServerInfo['engine']): Promise<ServerInfo> {
  if (engine === 'sglang') return { engine, info: await client.json<SglangInfo>('/server_info') };
  const info = await unlessStatus([404], client.json<VllmInfo>('/server_info?config_format=json')).catch((error) => {
    if (error.status !== 500) throw error;
    throw new Error(`${error.message} (vLLM's /server_info lists its packages. Install pip in its environment.)`);
  });
  return { engine, info };
}
