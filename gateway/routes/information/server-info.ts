// The pool as the configuration of one engine, in the fields that trainers check before they start.
import { poolRanks } from '../../fleet/broadcast-group.js';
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

/** A trainer that broadcasts takes the pool's ranks from the tensor-parallel size. */
export function sglangSizes(workers: Worker[]) {
  const ranks = poolRanks(workers);
  return { tp_size: ranks ?? 1, pp_size: 1, ep_size: 1, dp_size: ranks ? 1 : workers.length };
}

/** The shape of a row of routed experts, and how many experts a layer has. */
export function routingInfo({ description: { routing } }: Model) {
  return routing ? { layers: routing.layers, per_token: routing.perToken, experts: routing.experts } : null;
}

export function vllmConfig({ description, names, maxLogprobs, replay }: Model, workers: Worker[]) {
  const ranks = poolRanks(workers);
  const receiver = ranks ? workers[0]?.status.broadcast : undefined;
  const { adapterLimits: adapters } = description;
  return {
    model_config: {
      model: description.model,
      served_model_name: names[0],
      max_model_len: description.maxModelLen,
      // Our own engine's precision is no type of torch's.
      dtype: receiver ? `torch.${description.precision.split(' ')[0]}` : 'auto',
      sleep_preserve_parameter_names: receiver?.preservedNames,
      logprobs_mode: 'processed_logprobs',
      max_logprobs: maxLogprobs,
      return_sampling_mask: Boolean(replay.returnSamplingMask),
    },
    aux_output_config: { enable_return_routed_experts: Boolean(replay.enableReturnRoutedExperts) },
    // To TRL, several replicas mean that an adapter would reach only one. Ours reaches every worker.
    parallel_config: { tensor_parallel_size: ranks ?? 1, pipeline_parallel_size: 1, data_parallel_size: 1 },
    lora_config: adapters ? { max_loras: adapters.count, max_lora_rank: adapters.rank } : null,
    // With a backend here, TRL starts a rendezvous and waits for engines to join it.
    weight_transfer_config: receiver?.backend ? { backend: receiver.backend } : null,
  };
}
