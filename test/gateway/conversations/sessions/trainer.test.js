// The trainer's side of sessions, through two gateways on one Redis and a real worker.
import t from 'tap';
import { largestGap } from '../../../support/engine-client.js';
import { CHAT, COMPLETIONS, httpClient, RESPONSES, user } from '../../../support/http-client.js';
import { startGateway, startProcess, startWorker, until } from '../../../support/processes.js';
import { needsRedis, startRedis } from '../../../support/redis.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const worker = await startWorker([
  '--model',
  tinyCheckpoint({ config: { max_position_embeddings: 20_000 } }),
  '--threads',
  1,
]);
t.teardown(() => worker.stop());

async function gatewayWith(t, ...flags) {
  const { url, stop } = await startGateway([
    '--worker',
    worker.address,
    '--api-key',
    'agent',
    '--admin-key',
    'trainer',
    ...flags,
  ]);
  t.teardown(() => stop());
  return { agent: httpClient(url, 'agent'), trainer: httpClient(url, 'trainer') };
}

const at = (id) => `/sessions/${encodeURIComponent(id)}`;
const PATCH = { method: 'PATCH' };
const DELETE = { method: 'DELETE' };
const brief = { messages: [user('Hi')], max_tokens: 5, ignore_eos: true };

t.test('on Redis', needsRedis, async (t) => {
  const redis = await startRedis();
  t.teardown(() => redis.stop());
  const [{ agent }, { trainer }] = await Promise.all([0, 1].map(() => gatewayWith(t, '--redis', redis.url)));
  const exported = (id) => trainer.ok(`${at(id)}/trajectories`);

  await t.test('pins override the agent on every dialect, and only the trainer sees the reward', async (t) => {
    const sampling = '{"temperature": 0.8, "max_tokens": 3, "seed": 9007199254740993, "top_k": null}';
    const body = `{"group": "g", "metadata": {"id": 9007199254740993}, "model": "default", "sampling": ${sampling}}`;
    await trainer.ok(at('pin'), body, PATCH);
    t.match(await trainer.ok(at('pin'), { reward: 0.5 }, PATCH), { reward: 0.5, group: 'g', turns: 0, closed: false });
    const own = { model: 'gpt-5', temperature: 0, ignore_eos: true, top_p: 0.9 };
    await agent.ok(at('pin') + CHAT, { ...own, messages: [user('a')], max_completion_tokens: 9 });
    await agent.ok(at('pin') + RESPONSES, { ...own, input: 'b', max_output_tokens: 9 });
    await agent.ok(`${at('pin')}/v1/messages`, { ...own, messages: [user('c')], max_tokens: 9 });
    const { text, body: session } = await trainer.call(`${at('pin')}/trajectories`);
    t.match(
      session.trajectories.map(({ turns }) => turns[0].sampling),
      Array(3).fill({ temperature: 0.8, max_tokens: 3, top_p: 1 }),
    );
    t.equal(text.match(/9007199254740993/g).length, 3);
    t.equal(session.reward, 0.5);
    for (const path of [at('pin'), `${at('pin')}/trajectories`]) t.equal((await agent.call(path)).status, 403);

    for (const call of [
      [at('pin'), { reward: 9 }, PATCH],
      ['/sessions'],
      ['/trajectories'],
      ['/sessions?prefix=p', undefined, DELETE],
    ]) {
      t.equal((await agent.call(...call)).status, 403);
    }
    const wrong = [
      { sampling: { temprature: 1 } },
      { sampling: { top_p: 2 } },
      { sampling: { stop_token_ids: [1e6] } },
      { reward: 'high' },
    ];
    for (const each of wrong) t.equal((await trainer.call(at('pin'), each, PATCH)).status, 400, JSON.stringify(each));
    t.equal((await trainer.call(at('pin'), { model: 'absent' }, PATCH)).status, 404);
  });

  await t.test("raw logprobs are the model's own, whatever shaped the draw", async (t) => {
    const shapes = [
      {},
      { temperature: 0 },
      { temperature: 0.5, top_k: 3 },
      { guided_regex: '[a-c]{9}' },
      { presence_penalty: 2, min_tokens: 5 },
    ];
    for (const [index, fields] of shapes.entries()) {
      await agent.ok(at(`raw${index}`) + CHAT, { ...brief, seed: 1, ...fields, stream: index % 2 === 1 });
      const [{ token_ids, raw_logprobs, logprobs }] = (await exported(`raw${index}`)).trajectories;
      const { choices } = await trainer.ok(COMPLETIONS, { prompt: token_ids, echo: true, logprobs: 0, max_tokens: 0 });
      t.ok(largestGap(raw_logprobs.slice(-5), choices[0].logprobs.token_logprobs.slice(-5)) < 1e-5);
      if (index === 2 || index === 3) t.ok(largestGap(raw_logprobs, logprobs) > 0.1);
    }
  });

  await t.test('closing stops and stores a straggler on another gateway, and no other request', async (t) => {
    const endless = (id) =>
      agent.ok(at(id) + CHAT, { ...brief, max_tokens: 19_000, rid: 'shared', return_token_ids: true });
    const [straggler, neighbour] = [endless('slow'), endless('other')];
    await until(async () => (await trainer.ok('/v1/loads')).loads[0].num_running_reqs === 2);
    t.match(await exported('slow'), { running: 1, trajectories: [] });
    t.match(await trainer.ok(at('slow'), { closed: true }, PATCH), { closed: true, running: 0, turns: 1 });
    const { trajectories } = await exported('slow');
    const { choices, prompt_token_ids } = await straggler;
    t.same(
      [trajectories[0].token_ids, trajectories[0].turns[0].finish_reason],
      [[...prompt_token_ids, ...choices[0].token_ids], 'abort'],
    );
    t.match(await agent.call(at('slow') + CHAT, brief), { status: 409, body: { error: { code: 'session_closed' } } });
    t.hasStrict(await exported('slow'), { running: 0, closed: true });
    t.same((await exported('slow')).errors, []);
    t.equal((await exported('other')).running, 1);
    await trainer.ok(at('other'), { closed: true }, PATCH);
    await neighbour;
    await trainer.ok(at('slow'), { closed: false }, PATCH);
    await agent.ok(at('slow') + CHAT, brief);
  });

  await t.test("an episode's errors are exported, each once", async (t) => {
    const first = await agent.ok(at('bad') + CHAT, brief);
    const messages = [...brief.messages, first.choices[0].message, user('More')];
    await agent.call(at('bad') + CHAT, { messages, max_tokens: 30_000 });
    await agent.call(at('bad') + CHAT, { messages, top_p: 7 });
    await agent.call(at('bad') + CHAT, { messages, guided_regex: '(' });
    await httpClient(agent.url).call(at('bad') + CHAT, { messages });
    const hangUp = new AbortController();
    await agent.send(
      at('bad') + CHAT,
      { ...brief, messages, max_tokens: 19_000, stream: true },
      { signal: hangUp.signal },
    );
    hangUp.abort();
    await until(async () => (await exported('bad')).running === 0);
    const [parent] = first.session.turns;
    t.same(
      (await exported('bad')).errors.map(({ code, parent }) => [code, parent]),
      [
        ['context_length_exceeded', parent],
        ['invalid', null],
        ['invalid', parent],
        ['cancelled', parent],
      ],
    );
  });

  await t.test('a prefix is plain text, in lists, exports and deletion', async (t) => {
    const ids = ['7/*/0', '7/*/1', '7/*/"é', '7/a/0', '70'];
    for (const id of ids) await agent.ok(at(id) + CHAT, { ...brief, n: 2 });
    const query = `prefix=${encodeURIComponent('7/*/')}`;
    const first = await trainer.ok(`/sessions?${query}&limit=2`);
    const second = await trainer.ok(`/sessions?${query}&limit=2&after=${encodeURIComponent(first.next)}`);
    t.equal(second.next, null);
    const listed = [...first.sessions, ...second.sessions];
    t.same(
      listed.map(({ id, turns }) => [id, turns]).sort(),
      ids
        .slice(0, 3)
        .map((id) => [id, 2])
        .sort(),
    );
    const lines = (await (await trainer.send(`/trajectories?${query}`)).text()).split('\n');
    t.same(
      lines.slice(0, -1).map((line) => JSON.parse(line)),
      await Promise.all(listed.map(({ id }) => exported(id))),
    );
    t.equal((await trainer.call('/sessions?prefix=', undefined, DELETE)).status, 400);
    t.same(await trainer.ok(`/sessions?${query}`, undefined, DELETE), { deleted: 3 });
    t.equal((await trainer.ok('/sessions?prefix=7')).sessions.length, 2);
    await redis.stop();
    t.equal((await trainer.call('/trajectories')).status, 503);
  });
});

t.test('a lost session fails the audit', async (t) => {
  const { agent, trainer } = await gatewayWith(t, '--store-total-mib', 1);
  await agent.ok(at('open') + CHAT, brief);
  await trainer.ok(`${at('open')}/trajectories`);
  const metadata = { text: 'x'.repeat(60_000) };
  for (let filler = 0; filler < 16; filler++) await trainer.call(at(`z${filler}`), { metadata }, PATCH);
  t.match(await trainer.ok(`${at('open')}/trajectories`), { lost: true, trajectories: [] });
  const audit = startProcess(process.execPath, [
    'dist/cli/main.js',
    'audit',
    'open',
    '--url',
    agent.url,
    '--api-key',
    'trainer',
  ]);
  t.equal(await audit.exited, 1);
  t.match(audit.output(), /evicted|lost|missing/);
  await trainer.ok(at('open'), undefined, DELETE);
  t.equal((await trainer.call(at('open'))).status, 404);
});
