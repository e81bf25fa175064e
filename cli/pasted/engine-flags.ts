// What becomes of vLLM's and SGLang's flags about running the model, when our own engine runs it. One that is not listed
// fails as unknown, so no flag is dropped without having been judged.
import {
  alwaysOn,
  anyValue,
  anyValues,
  builtIn,
  byName,
  byValue,
  differs,
  EMPTY,
  idle,
  only,
  ours,
  type Rules,
  refused,
  renamed,
  toggle,
} from './rules.js';

const translated: Rules = {
  // vLLM's capitals are powers of 1024.
  'kv-cache-memory-bytes kv-cache-memory': byValue((size) => ours(`--kv-memory=${size.replace(/[KMGT]$/, '$&i')}`)),
  'data-parallel-size dp-size dp': renamed('workers'),
  'watchdog-timeout': renamed('step-timeout'),
};

const tuning = idle("tunes the other engine's speed");
const logging = idle("sets the other engine's logs or metrics");
const textOnly = idle('concerns images, which need --engine vllm or --engine sglang');

const withoutEffect: Rules = {
  'enable-sleep-mode enable-memory-saver enable-weights-cpu-backup': alwaysOn,
  'max-loras-per-batch max-device-loras': anyValue(
    idle('the adapters on the device share a batch; --max-loras counts them'),
  ),
  'fully-sharded-loras enable-lora-overlap-loading': toggle(tuning, tuning),
  'lora-backend max-lora-chunk-size': anyValue(tuning),
  'trust-remote-code': toggle(idle("a model's own code is never run")),
  [`enable-chunked-prefill async-scheduling disable-custom-all-reduce disable-cascade-attn enable-expert-parallel ep
    disable-frontend-multiprocessing enable-flashinfer-autotune disable-flashinfer-autotune enable-torch-compile
    disable-overlap-schedule enable-mixed-chunk enable-p2p-check enable-nccl-nvls disable-cuda-graph-padding
    disable-prefill-cuda-graph disable-piecewise-cuda-graph skip-server-warmup sleep-on-idle enable-dp-attention
    enable-dp-lm-head enable-hierarchical-cache enable-draft-weights-cpu-backup use-tqdm-on-load`]: toggle(
    tuning,
    tuning,
  ),
  [`max-num-batched-tokens chunked-prefill-size max-prefill-tokens long-prefill-token-threshold block-size page-size
    swap-space compilation-config cc optimization-level O performance-mode max-cudagraph-capture-size
    max-seq-len-to-capture cuda-graph-max-bs cuda-graph-max-bs-decode torch-compile-max-bs attention-backend
    sampling-backend grammar-backend guided-decoding-backend distributed-executor-backend data-parallel-backend dpb
    data-parallel-size-local dpl api-server-count asc tokenizer-worker-num load-balance-method schedule-policy
    schedule-conservativeness num-continuous-decode-steps num-scheduler-steps prefix-caching-hash-algo
    model-loader-extra-config safetensors-load-strategy nccl-port dist-init-addr dist-timeout speculative-config sc
    speculative-algorithm speculative-draft-model-path speculative-num-steps speculative-eagle-topk
    speculative-num-draft-tokens`]: anyValue(tuning),
  'cudagraph-capture-sizes cuda-graph-sizes cuda-graph-bs': anyValues(tuning),
  [`enable-log-requests enable-log-outputs disable-log-stats disable-uvicorn-access-log disable-fastapi-docs
    log-requests show-time-cost enable-request-time-stats-logging`]: toggle(logging, logging),
  'uvicorn-log-level log-level-http log-requests-level max-log-len decode-log-interval': anyValue(logging),
  'language-model-only disable-mm-preprocessor-cache': toggle(textOnly),
  'limit-mm-per-prompt mm-processor-cache-gb mm-processor-kwargs allowed-local-media-path': anyValue(textOnly),
};

const cacheStays = differs('the prefix cache stays on; a request with its own cache_salt shares nothing');
const precision = differs("the CPU computes in float32, and CUDA in bfloat16 or a checkpoint's float16");
const types = ['bfloat16', 'float16', 'half', 'float32', 'float'];

const approximated: Rules = {
  'dtype lora-dtype': byValue((type) => {
    if (type === 'auto') return builtIn;
    return types.includes(type) ? precision : refused(`Expected auto, ${types.join(', ')}.`);
  }),
  'enable-prefix-caching': toggle(builtIn, cacheStays),
  'disable-radix-cache': toggle(cacheStays, builtIn),
  'lora-target-modules': anyValues(differs('an adapter applies to every module that it has')),
  'seed random-seed': anyValue(differs('the server has no seed; give each request its own')),
  'enable-deterministic-inference': toggle(differs('only on the CPU does a logprob not depend on the batch')),
  'scheduling-policy': anyValue(differs("a request's priority always counts")),
  'enable-priority-scheduling': toggle(differs('a lower priority runs first, as in vLLM')),
};

const onEngine = 'add --engine vllm or --engine sglang (docs/engines.md).';
const oneDevice = `A model runs on one device here, and --workers N runs N copies. For a larger model: ${onEngine}`;

const unavailable: Rules = {
  [`tensor-parallel-size tp-size tp pipeline-parallel-size pp-size pp expert-parallel-size ep-size
    decode-context-parallel-size dcp prefill-context-parallel-size pcp`]: only(['1'], oneDevice),
  nnodes: only(['1'], 'Run `tokenwire worker` on each node, and name them to `tokenwire gateway` (docs/fleet.md).'),
  'node-rank': only(['0'], 'Run `tokenwire worker` on this node (docs/fleet.md).'),
  'base-gpu-id': only(['0'], 'Choose the GPUs with CUDA_VISIBLE_DEVICES.'),
  'gpu-id-step': only(['1'], 'Choose the GPUs with CUDA_VISIBLE_DEVICES.'),
  'cpu-offload-gb': only(['0'], `The weights have to fit the device. For a larger model: ${onEngine}`),
  'max-total-tokens num-gpu-blocks-override': anyValue(refused('Give the size of the KV cache with --kv-memory.')),
  'quantization q': only(['None', 'none'], `There is only --quantize int8. For this kind: ${onEngine}`),
  'kv-cache-dtype': only(['auto'], `The KV cache has the model's precision. For another: ${onEngine}`),
  'load-format': only(['auto', 'safetensors', 'hf', 'fastsafetensors'], 'Name a model with safetensors weights.'),
  'model-impl': only(['auto', 'vllm', 'sglang', 'transformers'], `For that implementation: ${onEngine}`),
  'hf-overrides json-model-override-args rope-scaling': only(
    EMPTY,
    "Edit config.json in a copy of the model's folder.",
  ),
  'weight-transfer-config worker-extension-cls': anyValue(
    refused('Our own engine takes weights from a folder. Give --weights-root instead, or add --engine vllm for NCCL.'),
  ),
};

export const engineFlags = byName(translated, withoutEffect, approximated, unavailable);
