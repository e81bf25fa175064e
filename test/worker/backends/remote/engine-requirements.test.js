import t from 'tap';
import { EngineClient } from '#worker/backends/remote/engine-client.js';
import { checkRequirements } from '#worker/backends/remote/engine-requirements.js';
import { readServerInfo } from '#worker/backends/remote/server-info.js';
import { loopbackServer } from '../../../support/loopback-server.js';

/** Gives the settings that the check names, for an engine with these answers: a status, or a body. */
async function check(t, wanted, answers) {
  const { url } = await loopbackServer(t, ({ url }, response) => {
    const answer = answers[url.split('?')[0]] ?? 404;
    response.writeHead(Number.isInteger(answer) ? answer : 200).end(JSON.stringify(answer));
  });
  const client = new EngineClient(url);
  t.teardown(() => client.close());
  const names = (lines) => lines.map((line) => line.trim().split(/[ =]/)[0]);
  let outcome = {};
  const warn = ({ missing }) => {
    outcome = { warned: names(missing) };
  };
  return checkRequirements(client, await readServerInfo(client, wanted.engine), wanted, { warn }).then(
    () => outcome,
    ({ message }) => ({ refused: names(message.split('\n').slice(1)) }),
  );
}

const vllmInfo = (model_config, device) => ({
  vllm_config: {
    model_config: { logprobs_mode: 'raw_logprobs', max_logprobs: 20, enable_sleep_mode: false, ...model_config },
    device_config: { device },
    lora_config: null,
    weight_transfer_config: null,
  },
  vllm_env: {},
});
const GENERATE = '/inference/v1/generate';
const onGpus = ['--enable-sleep-mode', '--enable-trace-replay', '--weight-transfer-config'];

t.test('a vLLM that was started with no flag', async (t) => {
  const sampling = ['--enable-scale-out', '--logprobs-mode', '--max-logprobs'];
  t.same(await check(t, { engine: 'vllm' }, { [GENERATE]: 403 }), {
    refused: ['VLLM_SERVER_DEV_MODE', ...sampling, ...onGpus],
  });
  const answers = { [GENERATE]: 403, '/server_info': vllmInfo({}, 'cpu') };
  t.same(await check(t, { engine: 'vllm', adapterLimits: { rank: 8 } }, answers), {
    refused: [...sampling, 'VLLM_ALLOW_RUNTIME_LORA_UPDATING', '--enable-lora', '--max-lora-rank'],
  });
});

t.test('what only some trainers need is a warning', async (t) => {
  const model = { logprobs_mode: 'processed_logprobs', max_logprobs: -1 };
  const on = (device) => check(t, { engine: 'vllm' }, { [GENERATE]: {}, '/server_info': vllmInfo(model, device) });
  t.same(await on('cuda'), { warned: onGpus });
  t.same(await on('cpu'), {});
});

t.test('a vLLM on a CPU must not cut prompts, since it dies of a cut one that has a seed', async (t) => {
  const info = vllmInfo({ logprobs_mode: 'processed_logprobs', max_logprobs: -1 }, 'cpu');
  info.vllm_config.scheduler_config = { stream_interval: 1, enable_chunked_prefill: true };
  t.same(await check(t, { engine: 'vllm' }, { [GENERATE]: {}, '/server_info': info }), {
    refused: ['--no-enable-chunked-prefill'],
  });
});

t.test('an SGLang that was started with no flag', async (t) => {
  t.same(await check(t, { engine: 'sglang' }, { '/server_info': { device: 'cuda', admin_api_key: null } }), {
    refused: [
      '--admin-api-key',
      '--incremental-streaming-output',
      '--enable-memory-saver',
      '--enable-weights-cpu-backup',
    ],
  });
});
