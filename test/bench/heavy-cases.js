/** Requests at the stated limits, and past them, for a context of 131,072 tokens. Each is `[path, body, status]`. */
import { limits } from '#gateway/ground/limits.js';
import { CHAT, COMPLETIONS, user } from '../support/http-client.js';

const CONTEXT = 131_072;
const WORDS = 'the cat sat on a mat and said good morning to one more dog in that city'.split(' ');
const some = (length, make) => Array.from({ length }, (_, at) => make(at));
/** A word is one token, of four characters with its space. */
export const words = (count) => some(count, () => WORDS[Math.floor(Math.random() * WORDS.length)]).join(' ');
export const ids = (length) => some(length, (at) => 100 + (at % 900));
const turns = (count, length) => some(count, (at) => ({ role: at % 2 ? 'assistant' : 'user', content: words(length) }));
const parameters = {
  type: 'object',
  properties: Object.fromEntries(some(20, (at) => [`field${at}`, { type: 'string' }])),
};
const tools = some(limits.tools, (at) => ({ type: 'function', function: { name: `tool${at}`, parameters } }));
const brief = { max_tokens: 1, return_token_ids: true };
const cumulative = (max_new_tokens) => [
  '/generate',
  { input_ids: [5], stream: true, return_logprob: true, sampling_params: { max_new_tokens } },
];

export const ALLOWED = {
  'cumulative /generate, 10,000 tokens': () => cumulative(10_000),
  'cumulative /generate, 100,000 tokens': () => cumulative(100_000),
  'a 64 MiB batch of IDs': () => [COMPLETIONS, { prompt: Array(4096).fill(ids(4000)), ...brief }],
  'a 64-bit seed beside a million IDs': () => [
    COMPLETIONS,
    JSON.stringify({ prompt: Array(8).fill(ids(125_000)), ...brief }).replace(/}$/, ',"seed":9007199254740993}'),
  ],
  'a batch of 4,096 texts': () => [COMPLETIONS, { prompt: some(4096, () => words(1000)), ...brief }],
  'a batch of 4,096 on /generate': () => [
    '/generate',
    {
      input_ids: Array(4096).fill(ids(2000)),
      return_logprob: true,
      sampling_params: Array(4096).fill({ max_new_tokens: 16 }),
    },
  ],
  '16,384 choices, streamed': () => [
    COMPLETIONS,
    { prompt: Array(16).fill(ids(2048)), n: 1024, max_tokens: 64, stream: true, return_token_ids: true },
  ],
  'n of 1,024 × 256 tokens, top 20': () => [
    CHAT,
    { messages: [user('Hi')], n: 1024, max_tokens: 256, top_logprobs: 20 },
  ],
  'a whole context scored, top 128': () => [
    '/inference/v1/generate',
    { token_ids: ids(CONTEXT - 1), stream: true, sampling_params: { max_tokens: 1, prompt_logprobs: 128 } },
  ],
  'a whole context echoed': () => [COMPLETIONS, { prompt: words(CONTEXT - 9), echo: true, logprobs: 5, ...brief }],
  '128 stop strings, 100,000 tokens': () => [
    COMPLETIONS,
    { prompt: [5], max_tokens: 100_000, stop: some(128, () => words(200)) },
  ],
  '512 tools': () => [CHAT, { messages: [user('Hi')], tools, tool_choice: 'required', ...brief }],
  '15,001 messages in a session': () => [`/sessions/long${CHAT}`, { messages: turns(15_001, 1), ...brief }],
  '15,001 items of a response': () => ['/v1/responses', { input: turns(15_001, 1), ...brief }],
  "15,001 of Anthropic's messages": () => ['/v1/messages', { messages: turns(15_001, 1), ...brief }],
  'a session turn of 1,024 × 1,024 tokens': () => [
    `/sessions/wide${CHAT}`,
    { messages: [user('Hi')], n: 1024, max_tokens: 1024 },
  ],
  'the export of that session': () => ['/sessions/wide/trajectories'],
  '8 Mi characters, truncated': () => [
    COMPLETIONS,
    { prompt: words(1_950_000), truncate_prompt_tokens: 100, ...brief },
  ],
  '/tokenize of 8 Mi characters': () => ['/tokenize', { prompt: words(1_950_000), return_token_strs: true }],
  '/detokenize of 1 Mi tokens': () => ['/detokenize', { tokens: ids(limits.detokenized), return_token_strs: true }],
  'a bias on every token': () => [
    COMPLETIONS,
    { prompt: [5], ...brief, logit_bias: Object.fromEntries(some(49_152, (id) => [id, 1])) },
  ],
  '260,000 JSON values': () => [CHAT, { messages: turns(86_001, 1), truncate_prompt_tokens: 100, ...brief }],
};

export const REFUSED = {
  '8 Mi characters': () => [COMPLETIONS, { prompt: words(1_950_000) }, 400],
  'a message of 60 MiB': () => [CHAT, { messages: [user('word '.repeat(12 << 20))] }, 400],
  'one list of 30 million IDs': () => [COMPLETIONS, `{"prompt":[${'1,'.repeat(30e6)}1]}`, 400],
  '20 million JSON values': () => [COMPLETIONS, `{"x":[${'[],'.repeat(20e6)}1]}`, 400],
  'n of 1,024 × 8,191 tokens, top 20': () => [
    CHAT,
    { messages: [user('Hi')], n: 1024, max_tokens: 8191, top_logprobs: 20 },
    400,
  ],
};
