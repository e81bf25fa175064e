import { connect } from 'node:net';
import { text } from 'node:stream/consumers';
import Anthropic from '@anthropic-ai/sdk';
import fastify from 'fastify';
import OpenAI from 'openai';
import t from 'tap';
import { guardRoutes } from '#gateway/routes/http/access.js';
import { CHAT, httpClient, RESPONSES, user } from '../../../support/http-client.js';
import { byteIds, EOS, scriptedGateway } from '../../../support/scripted-gateway.js';

/** Returns a function that gives the statuses of an open, an API and a control route for some headers. */
function guarded(t, options) {
  const server = fastify();
  t.teardown(() => server.close());
  guardRoutes(server, { host: '127.0.0.1', ...options });
  server.post('/open', { config: { access: 'open' } }, async () => 'ok');
  server.post('/api', async () => 'ok');
  server.post('/admin', { config: { access: 'admin' } }, async () => 'ok');
  const statuses = async (headers) => {
    const replies = await Promise.all(
      ['/open', '/api', '/admin'].map((url) =>
        server
          .inject()
          .post(url)
          .headers(headers ?? {}),
      ),
    );
    return replies.map((reply) => reply.statusCode);
  };
  return Object.assign(statuses, { server });
}

const bearer = (key) => ({ authorization: `Bearer ${key}` });

t.test('without keys, control routes are served on loopback only, unless the operator opts out', async (t) => {
  for (const host of ['127.0.0.1', '127.8.0.1', '::1', '::ffff:127.0.0.1', 'localhost']) {
    t.same(await guarded(t, { host })(), [200, 200, 200], host);
  }
  for (const host of ['0.0.0.0', '::', '', '192.0.2.1', '127.0.0.1.example']) {
    t.same(await guarded(t, { host })(), [200, 200, 403], host);
  }
  t.same(await guarded(t, { host: '0.0.0.0', openControlRoutes: true })(), [200, 200, 200]);
  t.same(await guarded(t, { host: '0.0.0.0', adminKey: ' ', apiKey: [''] })(bearer('')), [200, 200, 403], 'blank keys');
});

t.test('with both kinds of key', async (t) => {
  const statuses = guarded(t, { host: '0.0.0.0', apiKey: ['one', 'two'], adminKey: 'root\n' });
  t.same(await statuses(bearer('one')), [200, 200, 403]);
  t.same(await statuses({ authorization: 'bearer  two' }), [200, 200, 403]);
  t.same(await statuses(bearer('root')), [200, 200, 200]);
  for (const headers of [{}, bearer(''), bearer('on'), bearer('one,two'), bearer('ROOT'), { authorization: 'root' }]) {
    t.same(await statuses(headers), [200, 401, 401], JSON.stringify(headers));
  }
  const reply = await statuses.server.inject({
    method: 'POST',
    url: '/%61dmin?x',
    payload: '{',
    headers: { 'content-type': 'application/json' },
  });
  t.match(reply, { statusCode: 401, headers: { 'www-authenticate': 'Bearer' } }, 'by route, and before the body');
  t.equal((await statuses.server.inject('/unknown')).statusCode, 401);
});

t.test('with one kind of key', async (t) => {
  const adminOnly = guarded(t, { adminKey: 'root', openControlRoutes: true });
  t.same(await adminOnly(bearer('EMPTY')), [200, 200, 401]);
  t.same(await adminOnly(bearer('root')), [200, 200, 200]);
  const apiOnly = guarded(t, { apiKey: ['one'] });
  t.same(await apiOnly(), [200, 401, 403]);
  t.same(await apiOnly(bearer('one')), [200, 200, 403], "an agent's key is not the trainer's");
  const opened = guarded(t, { apiKey: ['one'], openControlRoutes: true });
  t.same(await opened(), [200, 401, 401]);
  t.same(await opened(bearer('one')), [200, 200, 200]);
  t.same(await guarded(t, { apiKey: ['one'], host: '0.0.0.0' })(bearer('one')), [200, 200, 403]);
});

t.test('a web page cannot call a control route that has no key', async (t) => {
  const statuses = guarded(t, {});
  for (const headers of [
    { origin: 'https://site.example' },
    { origin: 'null' },
    { origin: 'http://site.example:8000', host: 'site.example:8000' },
    { 'sec-fetch-site': 'cross-site' },
    { 'sec-fetch-site': 'same-site' },
  ]) {
    t.same(await statuses(headers), [200, 200, 403], JSON.stringify(headers));
  }
  t.same(await statuses({ 'sec-fetch-site': 'same-origin' }), [200, 200, 200]);
  t.same(await statuses({ 'sec-fetch-mode': 'cors' }), [200, 200, 200], "Node's fetch is no web page");
  t.same(await guarded(t, { adminKey: 'root' })({ origin: 'null', ...bearer('root') }), [200, 200, 200]);
});

t.test('nor can a request that came through a proxy', async (t) => {
  const [statuses, opened, keyed] = [{}, { openControlRoutes: true }, { adminKey: 'root' }].map((o) => guarded(t, o));
  const added = `forwarded x-forwarded-for x-forwarded-proto x-forwarded x-original-forwarded-for x-real-ip via
    cf-connecting-ip true-client-ip x-envoy-external-address`.split(/\s+/);
  const hosts = ['site.example', 'localhost.example:80', '127.0.0.1.example', '192.0.2.1:8000', '[2001:db8::1]', 'a b'];
  for (const headers of [...added.map((name) => ({ [name]: '127.0.0.1' })), ...hosts.map((host) => ({ host }))]) {
    t.same(await statuses(headers), [200, 200, 403], JSON.stringify(headers));
    t.same([await opened(headers), await keyed({ ...headers, ...bearer('root') })].flat(), Array(6).fill(200));
  }
  for (const host of ['LOCALHOST:8000', '127.0.0.2', '[::1]:8000', '0.0.0.0:8000', '[::]:8000']) {
    t.same(await statuses({ host }), [200, 200, 200], host);
  }
});

t.test("a bare nginx's HTTP/1.0 is a sign of a proxy", async (t) => {
  const { url } = await scriptedGateway(t);
  const socket = connect(new URL(url).port, '127.0.0.1');
  socket.write('GET /sessions HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n');
  t.match(await text(socket), /^HTTP\/1.1 403.*--open-control-routes/s);
});

t.test("a session's key", async (t) => {
  const gateway = await scriptedGateway(t, { apiKey: ['shared'], adminKey: 'root' });
  gateway.say([...byteIds('a'), EOS]);
  const [trainer, shared] = ['root', 'shared'].map((key) => httpClient(gateway.url, key));
  const [own, sibling] = ['step 1/é', 'step 1/è'].map((id) => `/sessions/${encodeURIComponent(id)}`);
  const { key } = await trainer.ok(own, {}, { method: 'PATCH' });
  const agent = httpClient(gateway.url, key);
  const chat = { model: 'default', max_tokens: 4, messages: [user('Hi')] };

  await t.test('holds on any gateway, and shows one that lacks the session that it is lost', async (t) => {
    const { url } = await gateway.another();
    for (const _retry of [1, 2]) {
      t.match(await httpClient(url, key).call(own + CHAT, chat), { status: 409, text: /session_lost/ });
    }
    t.hasStrict(await httpClient(url, 'root').ok(own, { reward: 1 }, { method: 'PATCH' }), { lost: true, key });
    t.match(await httpClient(url, key).call(own + CHAT, chat), { status: 409 }, 'a reward does not bring its pin back');
    await httpClient(url, 'root').ok(own, undefined, { method: 'DELETE' });
    t.hasStrict(await httpClient(url, 'root').ok(own, {}, { method: 'PATCH' }), { lost: false });
  });

  await t.test('opens its generation routes, with either SDK', async (t) => {
    const { url } = gateway;
    const openai = new OpenAI({ baseURL: `${url}${own}/v1`, apiKey: key });
    const anthropic = new Anthropic({ baseURL: url + own, apiKey: key, authToken: null });
    t.equal((await openai.models.list()).data.length, 1);
    t.equal((await openai.chat.completions.create(chat)).choices[0].message.content, 'a');
    t.equal((await anthropic.messages.create(chat)).content[0].text, 'a');
    t.ok((await anthropic.messages.countTokens(chat)).input_tokens);
    const first = await openai.responses.create({ input: 'Hi' });
    const second = await openai.responses.create({ input: 'More', previous_response_id: first.id });
    t.equal((await openai.responses.retrieve(second.id)).output_text, 'a');
  });

  await t.test('opens nothing else, and nor does an API key open the record', async (t) => {
    const record = [own, sibling].flatMap((at) => [
      [at],
      [`${at}/trajectories`],
      [at, undefined, { method: 'DELETE' }],
      [at, { reward: 1 }, { method: 'PATCH' }],
    ]);
    for (const call of record) t.equal((await shared.call(...call)).status, 403, call[0]);
    for (const call of [...record, [sibling + CHAT, chat], [CHAT, chat], ['/workers'], ['/flush_cache', {}]]) {
      t.equal((await agent.call(...call)).status, 403, call[0]);
    }
    t.equal((await httpClient(gateway.url, `${key}x`).call(own + CHAT, chat)).status, 403);
    t.equal((await trainer.call(sibling)).status, 404, 'a refusal writes nothing');
  });

  await t.test("finds no sibling's response by its ID", async (t) => {
    const [theirs, plain] = await Promise.all([sibling, ''].map((at) => shared.ok(at + RESPONSES, { input: 'Hi' })));
    const tries = (base, { id, output }) => [
      [`${base}${RESPONSES}/${id}`],
      [`${base}${RESPONSES}/${id}`, undefined, { method: 'DELETE' }],
      [base + RESPONSES, { input: 'Hi', previous_response_id: id }],
      [base + RESPONSES, { input: [{ type: 'item_reference', id: output[0].id }] }],
    ];
    for (const call of [...tries(own, theirs), ...tries(own, plain)]) t.equal((await agent.call(...call)).status, 404);
    for (const call of [...tries(own, theirs), ...tries('', theirs)]) t.equal((await shared.call(...call)).status, 404);
    t.equal((await trainer.ok(`${RESPONSES}/${theirs.id}`)).id, theirs.id);
    t.match(await trainer.call(...tries('', theirs)[2]), { status: 400, text: /session's base URL/ });
  });
});
