// The pool as the configuration of one engine, in the fields that trainers check before they start.
import type { Model } from '../../generation/model.js';
import type { Worker } from '../../resources/pool/roster.js';

/** SGLang's launch arguments for a server that is alone on one node. Miles compares each with what it would give. */
export function sglangPlacement(ownUrl: string, workers: Worker[]) {
  const url = URL.parse(ownUrl);
  const gpus = workers.flatMap(({ status }) => /^cuda:(\d+)$/.exec(status.device)?.[1] ?? []).map(Number);
  return {
    host: url?.hostname ?? null,
    port: url && Number(url.port || (url.protocol === 'https:' ? 443 : 80)),
    nnodes: 1,
    node_rank: 0,
    base_gpu_id: gpus.length > 0 ? Math.min(...gpus) : 0,
    gpu_id_step: 1,
  };
}

export function vllmConfig({ description, names, maxLogprobs }: Model) {
  const { adapterLimits: adapters } = description;
  return {
    model_config: {
      model: description.model,
      served_model_name: names[0],
      max_model_len: description.maxModelLen,
      // Each worker's device decides it.
      dtype: 'auto',
      logprobs_mode: 'processed_logprobs',
      max_logprobs: maxLogprobs,
      return_sampling_mask: false,
    },
    // To TRL, several replicas mean that an adapter would reach only one. Ours reaches every worker.
    parallel_config: { tensor_parallel_size: 1, pipeline_parallel_size: 1, data_parallel_size: 1 },
    lora_config: adapters ? { max_loras: adapters.count, max_lora_rank: adapters.rank } : null,
    // Anything else would start an NCCL rendezvous that nobody joins.
    weight_transfer_config: null,
  };
}
