// The flags of `vllm serve` and `sglang.launch_server` that we do not have. One that is not listed fails as unknown, so
// no flag is dropped without having been judged.
import {
  anyValue,
  anyValues,
  byValue,
  differs,
  idle,
  only,
  ours,
  type Rule,
  type Rules,
  refused,
  renamed,
  toggle,
} from './rules.js';

const variable = (name: string, value: string) => ({ args: [], env: { [name]: value } });
const builtIn = idle('needs no flag');

/** SGLang names an adapter by its path if it has no other name, and has its own keys in the JSON form. */
function adapterModule(text: string): string {
  if (text.trim().startsWith('{')) return text.trim().replace(/"lora_(name|path)"(?=\s*:)/g, '"$1"');
  return text.includes('=') ? text : `${text}=${text}`;
}

const translated: Rules = {
  'model-path': renamed('model'),
  'context-length context-len': renamed('max-model-len'),
  'max-running-requests': renamed('max-num-seqs'),
  'max-num-queued-reqs': renamed('max-queued-requests'),
  'max-num-queued-tokens': renamed('max-queued-tokens'),
  'mem-fraction-static mem-fraction mem-frac device-memory-utilization': renamed('gpu-memory-utilization'),
  // vLLM's capitals are powers of 1024.
  'kv-cache-memory-bytes kv-cache-memory': byValue((size) => ours(`--kv-memory=${size.replace(/[KMGT]$/, '$&i')}`)),
  'data-parallel-size dp-size dp': renamed('workers'),
  'disable-cuda-graph disable-decode-cuda-graph': toggle(ours('--enforce-eager=true')),
  'max-cpu-loras max-loaded-loras max-host-loras': renamed('max-loras'),
  'lora-paths': {
    takes: 'many',
    judge: ({ values }) => ours(...values.map((text) => `--lora-modules=${adapterModule(text)}`)),
  },
  'admin-api-key': renamed('admin-key'),
  'shutdown-timeout': renamed('drain-timeout'),
  'watchdog-timeout': renamed('step-timeout'),
  'stream-output': toggle(ours('--incremental-streaming-output=true')),
  'sampling-defaults': byValue((source) =>
    ours(`--generation-config=${source.replace(/^model$/, 'auto').replace(/^openai$/, 'none')}`),
  ),
  'download-dir': byValue((folder) => variable('HF_HUB_CACHE', folder)),
  'hf-token': { takes: 'optional', judge: ({ values: [token] }) => (token ? variable('HF_TOKEN', token) : builtIn) },
};

const tuning = idle("tunes the other engine's speed");
const logging = idle("sets the other engine's logs or metrics");
const textOnly = idle('concerns images, and models here read only text');

const withoutEffect: Rules = {
  [`enable-sleep-mode enable-memory-saver enable-weights-cpu-backup enable-auto-tool-choice enable-reasoning
    enable-scale-out enable-prompt-tokens-details enable-cache-report enable-request-id-headers enable-metrics
    enable-tokenizer-info-endpoint enable-server-load-tracking skip-tokenizer-init tokens-only`]: toggle(
    builtIn,
    idle('cannot be turned off, and changes no token'),
  ),
  'max-loras-per-batch max-device-loras': anyValue(idle('all loaded adapters share a batch; --max-loras counts them')),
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
    schedule-conservativeness num-continuous-decode-steps num-scheduler-steps stream-interval prefix-caching-hash-algo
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

const onEngine = 'run vLLM or SGLang behind Tokenwire, with --engine and --engine-url (docs/engines.md).';
const oneDevice = `A model runs on one device here, and --workers N runs N copies. For a larger model: ${onEngine}`;
const perRequest = (field: string) => `Send ${field} in each request.`;
const empty = ['{}', ''];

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
  'task runner': only(['auto', 'generate'], 'Tokenwire only generates and scores text.'),
  'is-embedding': toggle(refused('Tokenwire only generates and scores text.')),
  'disaggregation-mode': only(['null'], 'Every worker both reads prompts and decodes. Drop the flag.'),
  'tokenizer tokenizer-path': byValue((name, { model }) =>
    name === model ? builtIn : refused("Copy that tokenizer's files into the model's folder."),
  ),
  'tokenizer-mode': only(['auto', 'hf'], "The model's tokenizer.json is always used."),
  'hf-overrides json-model-override-args rope-scaling': only(
    empty,
    "Edit config.json in a copy of the model's folder.",
  ),
  'override-generation-config preferred-sampling-params': only(
    empty,
    "Send the settings in each request, or edit generation_config.json in a copy of the model's folder.",
  ),
  'default-chat-template-kwargs': only(empty, perRequest('chat_template_kwargs')),
  'chat-template-content-format': only(['auto', 'string'], 'The template always gets content as a string.'),
  'logprobs-mode': only(['processed_logprobs'], `Logprobs are processed. ${perRequest('"logprobs_mode": "raw"')}`),
  'return-tokens-as-token-ids': toggle(refused(perRequest('"return_tokens_as_token_ids": true'))),
  'enable-force-include-usage': toggle(refused(perRequest('stream_options.include_usage'))),
  'allow-auto-truncate': toggle(refused(perRequest('truncate_prompt_tokens'))),
  'enable-return-routed-experts enable-return-hidden-states return-sampling-mask': toggle(
    refused('Tokenwire does not return those. Turn off what asks for them in the trainer.'),
  ),
  'logits-processors': anyValues(refused('Load a JavaScript plug-in with --logits-processor (docs/plugins.md).')),
  'enable-custom-logit-processor': toggle(refused('Load a plug-in with --logits-processor (docs/plugins.md).')),
  'tool-parser-plugin reasoning-parser-plugin': anyValue(refused('Choose a built-in parser (docs/tools.md).')),
  'weight-transfer-config worker-extension-cls': anyValue(
    refused('Weights come from a folder, never over NCCL. Give --weights-root instead, and see docs/trainers.md.'),
  ),
  'weight-version': only(['default'], 'Post the label to /update_weight_version.'),
  'ssl-keyfile ssl-certfile ssl-ca-certs root-path fastapi-root-path uds middleware allowed-origins': anyValue(
    refused('Put a proxy such as nginx in front of the gateway.'),
  ),
  config: anyValue(refused("Give the file's settings as flags, or as TOKENWIRE_ variables.")),
};

export const engineFlags = new Map<string, Rule>(
  Object.entries({ ...translated, ...withoutEffect, ...approximated, ...unavailable }).flatMap(([names, rule]) =>
    names.split(/\s+/).map((name) => [name, rule] as const),
  ),
);
