import { InvalidArgumentError, type Option } from 'commander';
import type { ReplayOptions } from '../gateway/generation/model.js';
import { checkPoolName } from '../gateway/resources/pool/pool-names.js';
import type { TlsFiles } from '../worker/service/worker-server.js';
import { flag, integer, listFlag, positiveSeconds, seconds, switchFlag } from './flags.js';
import { checkpointDirFlag } from './fleet-flags.js';
import type { LogOptions } from './logging.js';
import { workerKeyFlag } from './pool-flags.js';
import { replayFlags } from './replay-flags.js';
import { pemFile } from './text-file.js';

/** The parsed flags. Durations are in seconds and sizes in bytes. */
export interface WorkerOptions extends LogOptions, TlsFiles, Partial<ReplayOptions> {
  host: string;
  port: number;
  model: string;
  /** The name that gateways serve its model under, unless that is their first. */
  pool?: string;
  revision?: string;
  device: string;
  threads?: number;
  maxModelLen?: number;
  maxNumSeqs?: number;
  kvMemory?: number;
  gpuMemoryUtilization?: number;
  enforceEager?: boolean;
  disableDrafts?: boolean;
  ortLibrary?: string;
  quantize?: 'int8';
  operators: string;
  operatorCache?: string;
  logitsProcessor: string[];
  enableLora?: boolean;
  maxLoras: number;
  maxLoraRank: number;
  checkpointDir?: string;
  maxQueuedRequests: number;
  maxQueuedTokens: number;
  drainTimeout: number;
  heartbeatInterval: number;
  stepTimeout: number;
  metricsPort?: number;
  workerKey?: string;
  engine?: 'sglang' | 'vllm';
  engineUrl?: string;
  engineApiKey?: string;
  engineAdminKey?: string;
  skipDrawnSeeds?: boolean;
  engineArg: string[];
  /** Set by `tokenwire serve`: the GPUs of the engine that this worker starts, if it starts several. */
  engineGpus?: string;
  /** Set by `tokenwire serve`: the model's folder, which it has resolved. */
  folder?: string;
  /** Set by `tokenwire serve`: how many workers share the device, be it one GPU or this host's cores and memory. */
  workersOnHost?: number;
}

export const adapterLimitsOf = (options: WorkerOptions) =>
  options.enableLora ? { count: options.maxLoras, rank: options.maxLoraRank } : undefined;

function bytes(text: string): number {
  const [, amount, prefix = '', binary] = /^\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?\s*$/i.exec(text) ?? [];
  const power = prefix ? 'kmgt'.indexOf(prefix.toLowerCase()) + 1 : 0;
  const value = Math.floor(Number(amount) * (binary ? 1024 : 1000) ** power);
  if (value > 0) return value;
  throw new InvalidArgumentError('Expected a size such as 4GiB or 500MB.');
}

function share(text: string): number {
  const value = Number(text);
  if (value > 0 && value <= 1) return value;
  throw new InvalidArgumentError('Expected a number above 0 and up to 1, such as 0.9.');
}

function device(text: string): string {
  if (/^(auto|cpu|webgpu|cuda(:\d+)?)$/i.test(text)) return text.toLowerCase();
  throw new InvalidArgumentError('Expected auto, cpu, webgpu, cuda or cuda:N.');
}

function httpUrl(text: string): string {
  if (/^https?:\/\//.test(text) && URL.canParse(text)) return text;
  throw new InvalidArgumentError('Expected a URL such as http://127.0.0.1:30000.');
}

/** Only for `tokenwire worker`. */
export const poolNameFlag = flag(
  '--pool <name>',
  "the model's name in the gateways' --worker NAME=ADDRESS; leave it out for their first model",
).argParser((name) => name && checkPoolName(name));

export const workerFlags: Option[] = [
  flag('--model <id|folder>', 'a Hugging Face model ID or a folder').default('HuggingFaceTB/SmolLM2-135M-Instruct'),
  flag('--revision <name>', "the model's branch, tag or commit (default: main)"),
  flag('--device <device>', 'auto, cpu, webgpu, cuda or cuda:N').argParser(device).default('auto'),
  flag('--threads <count>', 'CPU threads for the model').argParser(integer(1, 1024)),
  flag('--max-model-len <tokens>', "the context length (default: the model's, or what the KV cache fits)").argParser(
    integer(2),
  ),
  flag('--max-num-seqs <count>', 'the most sequences that run at once').argParser(integer(1, 65_536)),
  flag('--kv-memory <size>', 'memory for the KV cache, such as 4GiB (default: from what is free)').argParser(bytes),
  flag(
    '--gpu-memory-utilization <share>',
    "how much of a CUDA device's memory to take in all (default: 0.9)",
  ).argParser(share),
  switchFlag('--enforce-eager', 'do not replay decode steps as CUDA graphs'),
  switchFlag('--disable-drafts', 'do not draft tokens ahead in small batches'),
  flag('--ort-library <file>', 'another build of the onnxruntime library'),
  flag('--quantize <type>', 'quantize the weights as they load').choices(['int8']),
  flag('--operators <build>', "the CPU's operators: a build of the C ones, or the slow ones in TypeScript")
    .choices(['auto', 'amx', 'avx512-vnni', 'avx512', 'avx2', 'neon', 'portable', 'typescript'])
    .default('auto'),
  flag('--operator-cache <folder>', 'where the compiled operators are kept (default: ~/.cache/tokenwire)'),
  listFlag('--logits-processor', 'module', 'a plug-in that requests may name: a file, or thinking-budget'),
  switchFlag('--enable-lora', 'take LoRA adapters'),
  flag('--max-loras <count>', 'the most adapters on the device; others come back on use')
    .argParser(integer(1, 1024))
    .default(8),
  flag('--max-lora-rank <rank>', 'the highest rank of an adapter').argParser(integer(1, 1024)).default(64),
  checkpointDirFlag,
  flag('--max-queued-requests <count>', 'the most choices that may wait in the queue')
    .argParser(integer(0))
    .default(1_000_000),
  flag('--max-queued-tokens <count>', 'the most prompt tokens that may wait in the queue')
    .argParser(integer(1))
    .default(150_000_000),
  flag('--drain-timeout <seconds>', 'how long running requests may go on after SIGTERM').argParser(seconds).default(60),
  flag('--heartbeat-interval <seconds>', 'how often a worker reports its status').argParser(positiveSeconds).default(1),
  flag('--step-timeout <seconds>', 'a worker exits if one model step takes longer')
    .argParser(positiveSeconds)
    .default(120),
  flag('--metrics-port <port>', "serve the worker's Prometheus metrics on this port").argParser(integer(0, 65_535)),
  workerKeyFlag,
  flag('--grpc-cert <file>', "the worker's TLS certificate chain").argParser(pemFile),
  flag('--grpc-key <file>', "the worker's TLS private key").argParser(pemFile),
  flag('--grpc-client-ca <file>', 'accept only gateways with a certificate from this authority').argParser(pemFile),
  flag('--engine <name>', 'run the model on this engine, which is started unless it has a URL').choices([
    'sglang',
    'vllm',
  ]),
  flag('--engine-url <url>', 'the HTTP address of an engine that runs already').argParser(httpUrl),
  flag('--engine-api-key <key>', 'the key that the engine was given as --api-key'),
  flag('--engine-admin-key <key>', 'the key that SGLang was given as --admin-api-key'),
  switchFlag('--skip-drawn-seeds', 'send the engine only the seeds that clients gave; each engine then needs its own'),
  ...replayFlags,
  flag('--engine-arg <word>', "one word of the engine's own command line; may be repeated")
    .argParser((word, previous: string[]) => [...previous, word])
    .default([], 'none'),
];
