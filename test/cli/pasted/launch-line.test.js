// Launch lines as other projects' manuals give them. Those that name a host are only read, never started.

import { Command } from 'commander';
import t from 'tap';
import { flag } from '#cli/flags.js';
import { gatewayFlags } from '#cli/gateway.js';
import { logLevelFlag } from '#cli/logging.js';
import { readLaunchLine } from '#cli/pasted/launch-line.js';
import { serveFlags } from '#cli/serve.js';
import { workerFlags } from '#cli/worker-flags.js';
import { httpClient, user } from '../../support/http-client.js';
import { startServe } from '../../support/processes.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const options = [flag('--host <a>', ''), flag('--port <p>', ''), logLevelFlag, ...serveFlags, ...workerFlags];
options.push(...gatewayFlags.filter((option) => !options.includes(option)));

const wordsOf = (line) => line.match(/'[^']*'|\S+/g).map((word) => word.replace(/^'|'$/g, ''));
function parse(args) {
  const command = new Command().exitOverride().configureOutput({ writeErr() {} });
  for (const option of options) command.addOption(option);
  return command.parse(args, { from: 'user' }).opts();
}
function read(line) {
  const { args, env, idle, differs } = readLaunchLine(wordsOf(line), options);
  return { settings: parse(args), env, idle: Object.keys(idle), differs: Object.keys(differs) };
}

/** Whose manual, the line after its program's name, the same in our flags, and the flags that are only reported. */
const starting = [
  [
    'Miles and slime',
    '--model-path /root/Qwen3-32B --host 0.0.0.0 --port 13141 --tp 1 --chunked-prefill-size 4096 --mem-fraction-static 0.6',
    '--model /root/Qwen3-32B --host 0.0.0.0 --port 13141 --gpu-memory-utilization 0.6',
    ['--tp', '--chunked-prefill-size'],
  ],
  [
    'AReaL',
    '--model-path qwen/qwen2.5-0.5b-instruct --host 0.0.0.0 --port 8080 --log-level warning',
    '--model qwen/qwen2.5-0.5b-instruct --host 0.0.0.0 --port 8080 --log-level warn',
    [],
  ],
  [
    'NeMo Gym',
    `Qwen/Qwen3-VL-8B-Thinking --dtype auto --tensor-parallel-size 1 --gpu-memory-utilization 0.9
     --enable-auto-tool-choice --tool-call-parser hermes --host 0.0.0.0 --port 10240`,
    '--model Qwen/Qwen3-VL-8B-Thinking --gpu-memory-utilization 0.9 --tool-call-parser hermes --host 0.0.0.0 --port 10240',
    ['--dtype', '--tensor-parallel-size', '--enable-auto-tool-choice'],
  ],
  [
    'rLLM',
    'a/b --served-model-name refiner --port 8001 --host 0.0.0.0 --tensor-parallel-size 1 --gpu-memory-utilization 0.8',
    '--model a/b --served-model-name refiner --port 8001 --host 0.0.0.0 --gpu-memory-utilization 0.8',
    ['--tensor-parallel-size'],
  ],
  [
    'Qwen, for vLLM',
    'Qwen/Qwen3-8B --port 8000 --max-model-len 131072 --enable-reasoning --reasoning-parser qwen3',
    '--model Qwen/Qwen3-8B --port 8000 --max-model-len 131072 --reasoning-parser qwen3',
    ['--enable-reasoning'],
  ],
  [
    'Qwen, for SGLang',
    '--model-path Qwen/Qwen3-8B --port 30000 --context-length 131072 --reasoning-parser qwen3',
    '--model Qwen/Qwen3-8B --port 30000 --max-model-len 131072 --reasoning-parser qwen3',
    [],
  ],
  [
    'Qwen, with tools',
    '--model-path Qwen/Qwen3-8B --tool-call-parser qwen25',
    '--model Qwen/Qwen3-8B --tool-call-parser qwen25',
    [],
  ],
];

/** Whose manual, the line, and what the refusal says. */
const failing = [
  [
    'TRL',
    `Qwen/Qwen3-4B --max-model-len 4096 --logprobs-mode processed_logprobs --weight-transfer-config '{"backend":"nccl"}'`,
    /honoured.\n {2}--weight-transfer-config: .*--weights-root[^\n]*$/,
  ],
  [
    'TRL, for OpenEnv',
    `a/b --enable-auto-tool-choice --tool-call-parser hermes --logprobs-mode processed_logprobs
     --return-tokens-as-token-ids --weight-transfer-config '{"backend":"nccl"}'`,
    /--return-tokens-as-token-ids: .*each request.*\n {2}--weight-transfer-config/,
  ],
  ['SkyRL, with LoRA', 'Qwen/Qwen3-4B --tensor-parallel-size 4 --port 7999 --enable-lora', /--tensor-parallel-size: /],
  [
    'NeMo Gym',
    'Qwen/Qwen3-VL-8B-Instruct -tp 8 --enable-auto-tool-choice --tool-call-parser hermes',
    /-tp: .*--workers.*--engine/,
  ],
  [
    'SkyRL',
    'Qwen/Qwen3-Embedding-8B --port 8000 --task embed --max-model-len 8192 --tensor-parallel-size 1 --dtype float16',
    /--task: .*only generates/,
  ],
  [
    'Qwen',
    `--model-path Qwen/Qwen3-8B --json-model-override-args
     '{"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}' --context-length 131072`,
    /--json-model-override-args: .*config.json/,
  ],
];

t.test('published lines', async (t) => {
  for (const [source, line, ours, idle] of starting) {
    t.strictSame(read(line), { settings: parse(wordsOf(ours)), env: {}, idle, differs: [] }, source);
  }
  for (const [source, line, message] of failing) t.throws(() => read(line), message, source);
});

t.test('spellings', async (t) => {
  const same = {
    '--port 1 m --max_model_len=4096': '--model m --port 1 --max-model-len 4096',
    '--max-model-len 32k': '--max-model-len 32000',
    '--max-model-len 32K': '--max-model-len 32768',
    '--max-model-len 25.6k': '--max-model-len 25600',
    '--context-length 8Ki': '--max-model-len 8192',
    'm --max-model-len -1': '--model m',
    'm --max-model-len auto': '--model m',
    '--kv-cache-memory-bytes 2G': '--kv-memory 2147483648',
    '--kv-cache-memory-bytes 2g': '--kv-memory 2000000000',
    '-dp 2 --max-running-requests 7': '--workers 2 --max-num-seqs 7',
    '--enforce-eager --no-enforce-eager': '--enforce-eager false',
    '--max-cpu-loras 16 --enable-lora --max-loras 2 --max-logprobs -1':
      '--enable-lora --max-loras 16 --max-logprobs=-1',
    '--enable-lora --no-enable-lora': '--enable-lora false',
    '--max-loras-per-batch 1 --lora-paths a=/x /y {"lora_name":"c","lora_path":"/z"}': '--lora-modules a=/x /y=/y c=/z',
    '--disable-cuda-graph': '--enforce-eager',
    '--generation-config vllm': '--generation-config none',
    '--sampling-defaults openai': '--generation-config none',
    '--admin-api-key a=b --log-level DEBUG': '--admin-key a=b --log-level debug',
    'm -O3 -cc.mode=3 --compilation-config.mode 3 --cuda-graph-bs 1 2 4 --chunked-prefill-size -1': '--model m',
  };
  for (const [line, ours] of Object.entries(same)) t.strictSame(read(line).settings, parse(wordsOf(ours)), line);
  t.strictSame(read('--download-dir /d --hf-token secret').env, { HF_HUB_CACHE: '/d', HF_TOKEN: 'secret' });
});

t.test('our own lines mean what commander alone makes of them', async (t) => {
  for (const line of [
    '--served-model-name a b,c --api-key -dashed --model first --model second',
    '--enforce-eager false --open-control-routes --kv-memory 2G --log-level silent',
    '--redis-prefix --tp --admin-key=--dp --reasoning-parser none --revision=',
  ]) {
    t.strictSame(read(line), { settings: parse(wordsOf(line)), env: {}, idle: [], differs: [] }, line);
  }
});

t.test('nothing that could change a result is dropped in silence', async (t) => {
  for (const line of ['--dtype float16', '--seed 0', '--no-enable-prefix-caching', '--disable-prefix-caching']) {
    t.strictSame(read(line).differs, [wordsOf(line)[0]]);
  }
  for (const line of [
    '--logprobs-mode raw_logprobs',
    '--quantization fp8',
    '--kv-cache-dtype fp8',
    '--load-format dummy',
    '--override-generation-config.temperature 0.5',
    'a/b --tokenizer c/d',
    '--tensor_parallel_size=2',
  ]) {
    t.throws(() => read(line), /cannot be honoured/, line);
  }
  t.strictSame(read('--tokenizer a/b --model a/b').idle, ['--tokenizer']);
});

t.test('an engine that the line starts gets the flags about running the model', async (t) => {
  const passed = (line) => read(line).settings.engineArg;
  for (const words of [
    '--tensor-parallel-size 8 -dp 2 --dtype bfloat16 --seed -1',
    '--a-newer-flag one two --another=3 -O3 -cc.mode=3 --no-enable-prefix-caching',
    `--weight-transfer-config '{"backend": "nccl"}' --quantization fp8`,
  ]) {
    t.strictSame(passed(`m ${words} --engine vllm`), wordsOf(words), words);
  }
  t.match(read('--engine=sglang --trust-remote-code m --context-length 8k --port 9 --admin-api-key k').settings, {
    model: 'm',
    maxModelLen: 8000,
    port: '9',
    adminKey: 'k',
    engineArg: ['--trust-remote-code'],
  });
  // The engine would take these, and no request would ever meet them.
  for (const words of ['--default-chat-template-kwargs {"a":1}', '--config c.yaml', '--ssl-keyfile k']) {
    t.throws(() => read(`m --engine vllm ${words}`), /cannot be honoured/, words);
  }
  t.throws(() => read('m --engine vllm --engine-url http://127.0.0.1:1 -tp 8'), /cannot be honoured/);
});

t.test('mistakes fail', async (t) => {
  const mistakes = {
    'm --max-modle-len 5': /unknown option '--max-modle-len'/,
    '--tensor-paralel-size 1 m': /unknown option/,
    '--no-port': /unknown option/,
    '--no-tp': /unknown option/,
    'm --port': /argument missing/,
    '--tp --port 1': /--tp needs a value/,
    '--trust-remote-code=false': /takes no value/,
    'm --trust-remote-code false': /neither the model/,
    '--dtype bf16': /Expected auto, bfloat16/,
    '--context-length many': /Expected an integer/,
    '--tool-call-parser xlam': /Allowed choices/,
  };
  for (const [line, message] of Object.entries(mistakes)) t.throws(() => read(line), message, line);
});

t.test('a pasted line serves, and logs what it leaves aside', async (t) => {
  const line = `--served_model_name=policy --max-model-len 0.2k --max-running-requests 3 -tp 1 --trust-remote-code
    --mem-fraction-static 0.8 --dtype bfloat16 --enable-sleep-mode --hf-token hf_secret`;
  const server = await startServe([tinyCheckpoint(), ...wordsOf(line)]);
  t.teardown(() => server.stop());
  const { ok } = httpClient(server.url);
  t.match(await ok('/server_info'), { context_length: 200, max_running_requests: 3 });
  const reply = await ok('/v1/chat/completions', {
    model: 'policy',
    messages: [user('Hi')],
    max_tokens: 2,
    min_tokens: 2,
  });
  t.equal(reply.usage.completion_tokens, 2);
  t.strictSame(
    server.logs.flatMap(({ level, flags }) => (flags ? [[level, ...Object.keys(flags)]] : [])),
    [
      ['info', '-tp', '--trust-remote-code', '--enable-sleep-mode'],
      ['warn', '--dtype'],
    ],
  );
  t.notMatch(server.output(), /hf_secret/);
  await t.rejects(startServe(['a/b', '--tp-size', 2]), /exited with 1.*--tp-size: A model runs on one device/s);
});
