// What an engine must have been started with. A large engine takes minutes to start, so all that it lacks is named at once.
import type { Logger } from 'pino';
import { type EngineClient, unlessStatus } from './engine-client.js';
import { vllmRank } from './engine-launch.js';
import type { ServerInfo, SglangInfo, VllmInfo } from './server-info.js';
import { onCpu } from './vllm-control.js';

interface Requirement {
  /** A flag or a variable, as the operator would write it. */
  setting: string;
  /** What needs it. Without this, the worker cannot run at all. */
  onlyFor?: string;
  /** Undefined if the engine does not show it. */
  met: boolean | undefined;
}

interface Wanted {
  adapterLimits?: { rank: number };
}

/** OpenAI's limit, and the gateway's default. */
const USUAL_ALTERNATIVES = 20;

/** An engine that gathers tokens would send some of the old weights' after a switch. */
const streamsEachToken = (interval = 1): Requirement => ({ setting: '--stream-interval 1', met: interval === 1 });

async function vllm(
  client: EngineClient,
  info: VllmInfo | undefined,
  { adapterLimits }: Wanted,
): Promise<Requirement[]> {
  // Its answer to a wrong key is 401.
  const sample = { token_ids: [1], sampling_params: { max_tokens: 1, top_k: 1 } };
  const scalesOut = await unlessStatus([403, 404], client.text('/inference/v1/generate', sample));
  const config = info?.vllm_config;
  const model = config?.model_config;
  const requirements: Requirement[] = [
    { setting: 'VLLM_SERVER_DEV_MODE=1', met: Boolean(info) },
    { setting: '--enable-scale-out', met: scalesOut !== undefined },
    streamsEachToken(config?.scheduler_config?.stream_interval),
    { setting: '--logprobs-mode processed_logprobs', met: model && model.logprobs_mode === 'processed_logprobs' },
    {
      setting: `--max-logprobs ${USUAL_ALTERNATIVES + 1}`,
      onlyFor: `top_logprobs up to ${USUAL_ALTERNATIVES}`,
      met: model && (model.max_logprobs < 0 || model.max_logprobs > USUAL_ALTERNATIVES),
    },
  ];
  if (onCpu(config)) {
    requirements.push({
      setting: '--no-enable-chunked-prefill',
      met: !config?.scheduler_config?.enable_chunked_prefill,
    });
  } else {
    requirements.push(
      { setting: '--enable-sleep-mode', onlyFor: 'sleep on GPUs', met: model?.enable_sleep_mode },
      {
        setting: '--enable-trace-replay',
        onlyFor: 'quick tempered logprobs under filters',
        met: model?.enable_trace_replay,
      },
      {
        setting: `--weight-transfer-config '{"backend":"nccl"}'`,
        onlyFor: 'NCCL',
        met: config && Boolean(config.weight_transfer_config),
      },
    );
  }
  if (adapterLimits) {
    const { rank } = adapterLimits;
    requirements.push(
      {
        setting: 'VLLM_ALLOW_RUNTIME_LORA_UPDATING=1',
        met: info && Boolean(info.vllm_env.VLLM_ALLOW_RUNTIME_LORA_UPDATING),
      },
      { setting: '--enable-lora', met: config && Boolean(config.lora_config) },
      {
        setting: `--max-lora-rank ${vllmRank(rank)}`,
        onlyFor: `adapters up to rank ${rank}`,
        met: config && (config.lora_config?.max_lora_rank ?? 0) >= rank,
      },
    );
  }
  return requirements;
}

function sglang(info: SglangInfo, { adapterLimits }: Wanted): Requirement[] {
  const requirements: Requirement[] = [
    { setting: '--admin-api-key KEY, which the worker gets as --engine-admin-key', met: Boolean(info.admin_api_key) },
    streamsEachToken(info.stream_interval),
    // Each of these processes has a version label of its own.
    { setting: '--tokenizer-worker-num 1', met: (info.tokenizer_worker_num ?? 1) === 1 },
    {
      setting: '--incremental-streaming-output',
      onlyFor: 'long outputs, which it otherwise repeats whole with each token',
      met: Boolean(info.incremental_streaming_output),
    },
  ];
  if (info.device !== 'cpu') {
    requirements.push(
      { setting: '--enable-memory-saver', onlyFor: 'sleep', met: Boolean(info.enable_memory_saver) },
      { setting: '--enable-weights-cpu-backup', onlyFor: 'sleep', met: Boolean(info.enable_weights_cpu_backup) },
    );
  }
  if (adapterLimits) {
    const { rank } = adapterLimits;
    requirements.push(
      { setting: '--enable-lora --lora-target-modules all', met: Boolean(info.enable_lora) },
      {
        setting: `--max-lora-rank ${rank}`,
        onlyFor: `adapters up to rank ${rank}`,
        met: (info.max_lora_rank ?? 0) >= rank,
      },
    );
  }
  return requirements;
}

/** Throws if the worker cannot run on this engine, and warns if only some things will not work. */
export async function checkRequirements(
  client: EngineClient,
  { engine, info }: ServerInfo,
  wanted: Wanted,
  logger: Logger,
): Promise<void> {
  const requirements = engine === 'vllm' ? await vllm(client, info, wanted) : sglang(info, wanted);
  const missing = requirements.filter(({ met }) => !met);
  const lines = missing.map(({ setting, onlyFor, met }) =>
    [setting, onlyFor && `(for ${onlyFor})`, met === undefined && '(unless it has that already)']
      .filter(Boolean)
      .join(' '),
  );
  if (missing.some(({ onlyFor }) => !onlyFor)) throw new Error(['Start the engine again with:', ...lines].join('\n  '));
  if (missing.length > 0) logger.warn({ missing: lines }, 'the engine was started without these');
}
