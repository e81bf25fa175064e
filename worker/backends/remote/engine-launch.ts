// How vLLM and SGLang are started, so that a worker can use all that they have.

export interface EngineSettings {
  /** A folder, or a Hugging Face ID at `revision`. */
  model: string;
  revision?: string;
  port: number;
  /** Opens whichever routes the engine guards. It travels in a variable, which other users cannot read. */
  key: string;
  /** Sleep, NCCL, trace replay and vLLM's own masks need GPUs, and vLLM does not start with them on a CPU. */
  onGpu: boolean;
  maxLogprobs: number;
  maxModelLen?: number;
  maxNumSeqs?: number;
  gpuMemoryUtilization?: number;
  enforceEager?: boolean;
  returnSamplingMask?: boolean;
  maxSamplingMask?: number;
  enableReturnRoutedExperts?: boolean;
  adapterLimits?: { count: number; rank: number };
}

export interface EngineLaunch {
  command: string;
  args: string[];
  env: Record<string, string>;
}

/** The only values of vLLM's --max-lora-rank. */
const VLLM_RANKS = [1, 8, 16, 32, 64, 128, 256, 320, 512];

export const vllmRank = (rank: number) => VLLM_RANKS.find((each) => each >= rank) ?? rank;

function words(flags: Record<string, string | number | boolean | undefined>): string[] {
  return Object.entries(flags).flatMap(([name, value]) => {
    if (value === undefined || value === false) return [];
    return value === true ? [`--${name}`] : [`--${name}`, String(value)];
  });
}

function vllm({ model, key, onGpu, adapterLimits, ...settings }: EngineSettings): EngineLaunch {
  const flags = words({
    revision: settings.revision,
    'enable-scale-out': true,
    'logprobs-mode': 'processed_logprobs',
    // A list starts with the sampled token, so the worker asks for one more.
    'max-logprobs': settings.maxLogprobs + 1,
    // The gateway resolves every default.
    'generation-config': 'vllm',
    // On a CPU, a request with a seed ends the engine if its prompt is read in chunks.
    'no-enable-chunked-prefill': !onGpu,
    'enable-sleep-mode': onGpu,
    'enable-trace-replay': onGpu,
    'return-sampling-mask': onGpu && settings.returnSamplingMask,
    'enable-return-routed-experts': settings.enableReturnRoutedExperts,
    'weight-transfer-config': onGpu && '{"backend":"nccl"}',
    'max-model-len': settings.maxModelLen,
    'max-num-seqs': settings.maxNumSeqs,
    'gpu-memory-utilization': settings.gpuMemoryUtilization,
    'enforce-eager': settings.enforceEager,
    'enable-lora': Boolean(adapterLimits),
    'max-loras': adapterLimits?.count,
    'max-lora-rank': adapterLimits && vllmRank(adapterLimits.rank),
    'disable-uvicorn-access-log': true,
  });
  return {
    command: 'vllm',
    args: ['serve', model, ...flags],
    env: {
      VLLM_SERVER_DEV_MODE: '1',
      VLLM_API_KEY: key,
      ...(adapterLimits && { VLLM_ALLOW_RUNTIME_LORA_UPDATING: '1' }),
    },
  };
}

function sglang({ model, key, onGpu, adapterLimits, ...settings }: EngineSettings): EngineLaunch {
  const flags = words({
    'model-path': model,
    revision: settings.revision,
    device: !onGpu && 'cpu',
    'incremental-streaming-output': true,
    'enable-memory-saver': onGpu,
    'enable-weights-cpu-backup': onGpu,
    // It aborts a request whose mask is longer, which ties at the edge of top-k can make it.
    'sampling-mask-max-tokens': settings.maxSamplingMask && 2 * settings.maxSamplingMask,
    'enable-return-routed-experts': settings.enableReturnRoutedExperts,
    'context-length': settings.maxModelLen,
    'max-running-requests': settings.maxNumSeqs,
    'mem-fraction-static': settings.gpuMemoryUtilization,
    'disable-decode-cuda-graph': settings.enforceEager,
    'disable-prefill-cuda-graph': settings.enforceEager,
    'enable-lora': Boolean(adapterLimits),
    'max-lora-rank': adapterLimits?.rank,
    'lora-target-modules': adapterLimits && 'all',
    'log-level-http': 'warning',
  });
  return { command: 'sglang', args: ['serve', ...flags], env: { SGLANG_ADMIN_API_KEY: key } };
}

/**
 * Both engines take the last of a repeated flag. So the operator's own words, `extra`, override ours, but for the address:
 * an engine's control routes must stay on loopback.
 */
export function engineLaunch(engine: 'vllm' | 'sglang', settings: EngineSettings, extra: string[]): EngineLaunch {
  const launch = { vllm, sglang }[engine](settings);
  return { ...launch, args: [...launch.args, ...extra, ...words({ host: '127.0.0.1', port: settings.port })] };
}
