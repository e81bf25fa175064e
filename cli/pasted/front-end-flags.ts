// What becomes of vLLM's and SGLang's flags that are Tokenwire's business whichever engine runs the model.
import {
  alwaysOn,
  anyValue,
  anyValues,
  builtIn,
  byName,
  byValue,
  EMPTY,
  idle,
  only,
  ours,
  type Rules,
  refused,
  renamed,
  toggle,
} from './rules.js';

const variable = (name: string, value: string) => ({ args: [], env: { [name]: value } });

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
  'disable-cuda-graph disable-decode-cuda-graph': toggle(ours('--enforce-eager=true')),
  'max-cpu-loras max-loaded-loras max-host-loras': renamed('max-loras'),
  'lora-paths': {
    takes: 'many',
    judge: ({ values }) => ours(...values.map((text) => `--lora-modules=${adapterModule(text)}`)),
  },
  'admin-api-key': renamed('admin-key'),
  'sampling-mask-max-tokens': renamed('max-sampling-mask'),
  'shutdown-timeout': renamed('drain-timeout'),
  'stream-output': toggle(ours('--incremental-streaming-output=true')),
  'sampling-defaults': byValue((source) =>
    ours(`--generation-config=${source.replace(/^model$/, 'auto').replace(/^openai$/, 'none')}`),
  ),
  'download-dir': byValue((folder) => variable('HF_HUB_CACHE', folder)),
  'hf-token': { takes: 'optional', judge: ({ values: [token] }) => (token ? variable('HF_TOKEN', token) : builtIn) },
};

const withoutEffect: Rules = {
  [`enable-auto-tool-choice enable-reasoning enable-scale-out enable-prompt-tokens-details enable-cache-report
    enable-request-id-headers enable-metrics enable-tokenizer-info-endpoint enable-server-load-tracking
    skip-tokenizer-init tokens-only`]: alwaysOn,
  'stream-interval': anyValue(idle('each token is streamed as it comes')),
};

const perRequest = (field: string) => `Send ${field} in each request.`;

const unavailable: Rules = {
  'task runner': only(['auto', 'generate'], 'Tokenwire only generates and scores text.'),
  'is-embedding': toggle(refused('Tokenwire only generates and scores text.')),
  'disaggregation-mode': only(['null'], 'Every worker both reads prompts and decodes. Drop the flag.'),
  'tokenizer tokenizer-path': byValue((name, { model }) =>
    name === model ? builtIn : refused("Copy that tokenizer's files into the model's folder."),
  ),
  'tokenizer-mode': only(['auto', 'hf'], "The model's tokenizer.json is always used."),
  'override-generation-config preferred-sampling-params': only(
    EMPTY,
    "Send the settings in each request, or edit generation_config.json in a copy of the model's folder.",
  ),
  'default-chat-template-kwargs': only(EMPTY, perRequest('chat_template_kwargs')),
  'chat-template-content-format': only(['auto', 'string'], 'The template always gets content as a string.'),
  'logprobs-mode': only(['processed_logprobs'], `Logprobs are processed. ${perRequest('"logprobs_mode": "raw"')}`),
  'return-tokens-as-token-ids': toggle(refused(perRequest('"return_tokens_as_token_ids": true'))),
  'enable-force-include-usage': toggle(refused(perRequest('stream_options.include_usage'))),
  'allow-auto-truncate': toggle(refused(perRequest('truncate_prompt_tokens'))),
  'enable-return-hidden-states': toggle(
    refused('Tokenwire does not return those. Turn off what asks for them in the trainer.'),
  ),
  'logits-processors': anyValues(refused('Load a JavaScript plug-in with --logits-processor (docs/sampling.md).')),
  'enable-custom-logit-processor': toggle(refused('Load a plug-in with --logits-processor (docs/sampling.md).')),
  'tool-parser-plugin reasoning-parser-plugin': anyValue(refused('Choose a built-in parser (docs/tools.md).')),
  'weight-version': only(['default'], 'Post the label to /update_weight_version.'),
  'ssl-keyfile ssl-certfile ssl-ca-certs root-path fastapi-root-path uds middleware allowed-origins': anyValue(
    refused('Put a proxy such as nginx in front of the gateway.'),
  ),
  config: anyValue(refused("Give the file's settings as flags, or as TOKENWIRE_ variables.")),
};

export const frontEndFlags = byName(translated, withoutEffect, unavailable);
