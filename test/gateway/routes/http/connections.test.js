import { once } from 'node:events';
import { connect } from 'node:net';
import t from 'tap';
import { COMPLETIONS, ROUTES } from '../../../support/http-client.js';
import { until } from '../../../support/processes.js';
import { byteIds, EOS, saying, scriptedGateway } from '../../../support/scripted-gateway.js';

/** Makes the worker hold each sequence, and returns the list that they arrive in. */
function hold(gateway) {
  const calls = [];
  gateway.play((call) => calls.push(call));
  return calls;
}

t.test('a hang-up cancels that request alone', async (t) => {
  const gateway = await scriptedGateway(t);
  for (const { path, input, text } of ROUTES) {
    for (const stream of [false, true]) {
      const calls = hold(gateway);
      const patient = gateway.ok(path, input);
      await until(() => calls.length === 1);
      const client = new AbortController();
      const impatient = gateway.call(path, { ...input, stream }, { signal: client.signal });
      await until(() => calls.length === 2);
      client.abort();
      await t.rejects(impatient);
      await until(() => calls[1].signal.aborted);
      await saying([...byteIds('ok'), EOS])(calls[0]);
      t.equal(text(await patient), 'ok');
    }
  }
  t.match(await (await gateway.send('/metrics')).text(), /^tokenwire_gateway_active_requests 0$/m);
});

t.test('a stream that is never read is closed, and its sequence cancelled', async (t) => {
  const gateway = await scriptedGateway(t, { readTimeout: 0.4, describe: { maxModelLen: 200_000 } });
  const calls = hold(gateway);
  const body = JSON.stringify({
    prompt: 'x',
    max_tokens: 150_000,
    logprobs: 0,
    return_token_ids: true,
    n: 4,
    stream: true,
  });
  const socket = connect(new URL(gateway.url).port, '127.0.0.1').pause();
  t.teardown(() => socket.destroy());
  socket.write(
    `POST ${COMPLETIONS} HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\ncontent-length: ${body.length}\r\n\r\n${body}`,
  );
  await until(() => calls.length === 4);
  for (const { send } of calls) send({ tokenIds: Array(100_000).fill(100), logprobs: Array(100_000).fill(-0.1) });
  await once(calls[0].signal, 'abort');
  t.ok(await until(() => calls.every((call) => call.signal.aborted)));
});

t.test('streams arrive whole over HTTP/1.0, and in order when they are pipelined', async (t) => {
  const gateway = await scriptedGateway(t);
  const ids = [...byteIds('é→ok'), EOS];
  gateway.say(ids);
  const request = (version, rid, headers = '') => {
    const body = JSON.stringify({ prompt: 'x', stream: true, return_token_ids: true, rid });
    const fixed = `host: test\r\ncontent-type: application/json\r\ncontent-length: ${body.length}`;
    return `POST ${COMPLETIONS} HTTP/${version}\r\n${headers}${fixed}\r\n\r\n${body}`;
  };
  const exchange = async (requests) => {
    const socket = connect(new URL(gateway.url).port, '127.0.0.1');
    socket.write(requests);
    return Buffer.concat(await socket.toArray()).toString();
  };
  const labelled = (text) =>
    [...text.matchAll(/^data: (\{.*)$/gm)]
      .map(([, json]) => JSON.parse(json))
      .flatMap(({ id, choices }) => (choices[0]?.token_ids ?? []).map((token) => `${id}${token}`));
  const expected = (...rids) => rids.flatMap((rid) => ids.map((token) => `${rid}${token}`));

  const old = await exchange(request('1.0', 'a'));
  t.strictSame(labelled(old), expected('a'));
  t.notMatch(old.slice(old.indexOf('data:')), '\r', 'without chunk framing');
  const pipelined = await exchange(request('1.1', 'a') + request('1.1', 'b', 'connection: close\r\n'));
  t.strictSame(labelled(pipelined), expected('a', 'b'));
});

t.test('a reader that fell behind gets the rest, and keeps its connection', async (t) => {
  const gateway = await scriptedGateway(t, { describe: { maxModelLen: 200_000 } });
  const ids = Array(150_000).fill(100);
  gateway.say(ids, { groups: [5000] });
  for (let request = 0; request < 2; request++) {
    const chunks = await gateway.stream(COMPLETIONS, {
      prompt: 'x',
      max_tokens: ids.length,
      logprobs: 0,
      return_token_ids: true,
    });
    t.equal(chunks.flatMap(({ choices }) => choices[0]?.token_ids ?? []).length, ids.length);
  }
});

t.test('a worker may gather tokens only if neither a stream nor a stop string waits for them', async (t) => {
  const gateway = await scriptedGateway(t);
  const gathered = async (sent) => (await sent) && gateway.lastSubmission().tokensPerUpdate;
  for (const { path, input } of ROUTES) {
    t.equal(await gathered(gateway.ok(path, input)), 32);
    t.equal(await gathered(gateway.ok(path, { ...input, stop: 'x' })), 1);
    t.equal(await gathered(gateway.stream(path, input)), 1);
  }
});

t.test('a silent stream gets comments, so that a proxy keeps it open', async (t) => {
  const gateway = await scriptedGateway(t, { readTimeout: 4 });
  hold(gateway);
  const reader = (await gateway.send(COMPLETIONS, { prompt: 'x', stream: true })).body.getReader();
  t.match(Buffer.from((await reader.read()).value).toString(), /^:\n\n/);
  await reader.cancel();
});

t.test('a drain drops readiness, lets work finish, and fails the rest aloud', async (t) => {
  const gateway = await scriptedGateway(t);
  const calls = hold(gateway);
  const finishing = gateway.stream(COMPLETIONS, { prompt: 'x' });
  await until(() => calls.length === 1);
  const endless = gateway.stream(COMPLETIONS, { prompt: 'x' });
  await until(() => calls.length === 2);
  const closed = gateway.close({ delay: 2, timeout: 1 });
  const [health] = await Promise.all([gateway.call('/ready'), saying([EOS])(calls[0])]);
  t.strictSame([health.status, health.headers.get('connection')], [503, 'close']);
  t.equal((await finishing).at(-1).choices[0].finish_reason, 'stop');
  t.match((await endless).at(-1).error.message, /shut down/);
  await closed;
});

t.test('the request ID and trace context reach the worker', async (t) => {
  const gateway = await scriptedGateway(t);
  const traceparent = '00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01';
  const headers = { 'x-request-id': 'job-1', traceparent, tracestate: 'a=b' };
  const reply = await gateway.call(COMPLETIONS, { prompt: 'x', priority: -3 }, { headers });
  t.strictSame([reply.body.id, reply.headers.get('x-request-id')], ['cmpl-job-1', 'job-1']);
  t.hasStrict(gateway.lastSubmission(), { requestId: 'job-1', traceparent, tracestate: 'a=b', priority: -3 });
  await gateway.ok(COMPLETIONS, { prompt: 'x' }, { headers: { traceparent: 'junk', tracestate: 'a=b' } });
  t.hasStrict(gateway.lastSubmission(), { traceparent: '', tracestate: '' });
});

t.test('/openapi.json describes the routes', async (t) => {
  const { paths } = await (await scriptedGateway(t)).ok('/openapi.json');
  for (const { path } of ROUTES) {
    const { requestBody, responses } = paths[path].post;
    t.hasStrict(requestBody.content['application/json'].schema.properties, {
      seed: { type: 'integer' },
      stop_token_ids: { type: 'array' },
    });
    t.ok(responses[200].content['application/json'].schema.properties.sglext);
  }
  t.equal(paths['/sessions/{session}/v1/responses'].post.parameters[0].name, 'session');
});
