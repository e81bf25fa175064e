import { setTimeout as sleep } from 'node:timers/promises';
import OpenAI from 'openai';
import { ResponsesWS } from 'openai/resources/responses/ws';
import t from 'tap';
import { until } from '../support/processes.js';
import { scenario, size, startCluster } from './cluster.js';
import { eventsOf, get, loadOf, post, promptIds, send } from './traffic.js';

t.test('transport', scenario, async (t) => {
  const checkpoint = { config: { max_position_embeddings: 8192 } };
  const cluster = await startCluster(t, {
    checkpoint,
    gatewayArgs: ['--keep-alive-timeout', 1],
    proxyIdleTimeout: '300ms',
  });
  const { url, gateways, metric } = cluster;
  const [near, far] = gateways;
  const long = { prompt: [5, 6, 7], max_tokens: 500, ignore_eos: true, seed: 1, stream: true, return_token_ids: true };

  /** Starts a stream that a pause holds up, and returns a function that resumes and counts its tokens. */
  async function heldStream() {
    await post(far.url, '/pause?mode=keep');
    const events = send(near.url, '/v1/completions', long).then(eventsOf);
    await until(async () => (await loadOf(far.url)) === 1);
    return async () => {
      await post(far.url, '/resume');
      return (await events).flatMap(({ choices }) => choices[0]?.token_ids ?? []).length;
    };
  }

  await t.test('the scores of 8,000 prompt tokens arrive whole', { timeout: 0 }, async (t) => {
    const body = { prompt: promptIds(1, 8000), echo: true, logprobs: 20, max_tokens: 0 };
    const [{ logprobs }] = (await post(url, '/v1/completions', body)).choices;
    t.same([logprobs.token_logprobs.length, logprobs.top_logprobs.length], [8000, 8000]);
  });

  await t.test('a WebSocket passes the proxy, and outlasts the idle timeouts of HTTP', async (t) => {
    const socket = new ResponsesWS(new OpenAI({ baseURL: `${url}/sessions/socket/v1`, apiKey: 'none' }));
    t.teardown(() => socket.close());
    const turn = async (fields) => {
      socket.send({
        type: 'response.create',
        input: 'Hi',
        max_output_tokens: 4,
        ignore_eos: true,
        store: false,
        ...fields,
      });
      return (await socket.emitted('response.incomplete')).response;
    };
    const first = await turn();
    await sleep(2500);
    t.hasStrict((await turn({ previous_response_id: first.id })).session, { parent: first.session.turns[0] });
  });

  await t.test('a sequence that is silent for longer than the heartbeat timeout is not moved', async (t) => {
    const hangs = () => metric('tokenwire_gateway_failovers_total{reason="hang"}');
    const before = await hangs();
    const finish = await heldStream();
    await sleep(size(10_000, 3000));
    t.same([await finish(), await hangs()], [500, before]);
  });

  await t.test("no connection is reset around the proxy's and the gateway's idle timeouts", async (t) => {
    for (const idleMs of size([280, 300, 320, 980, 1000, 1020, 1980, 2000, 2020], [300, 1000])) {
      await Promise.all([1, 2, 3, 4].map(() => post(url, '/v1/completions', { prompt: [5], max_tokens: 1 })));
      await sleep(idleMs);
      await t.resolves(post(url, '/v1/completions', { prompt: [5], max_tokens: 1 }), `after ${idleMs} ms`);
    }
  });

  await t.test('on SIGTERM a gateway stops being ready and finishes its stream', { timeout: 0 }, async (t) => {
    const finish = await heldStream();
    const restarted = near.restart('SIGTERM');
    await until(() => fetch(`${near.url}/health`).then(({ ok }) => !ok, Boolean));
    t.same([await finish(), await restarted], [500, 0]);
  });

  await t.test("on SIGTERM a worker's stream finishes on another", { timeout: 0 }, async (t) => {
    await cluster.whole();
    const finish = await heldStream();
    const { address } = (await get(far.url, '/workers')).workers.find(({ load }) => load > 0);
    t.equal(await cluster.workers.find((worker) => worker.address === address).restart('SIGTERM'), 0);
    t.equal(await finish(), 500);
  });
});
