import { once } from 'node:events';
import { copyFileSync, readFileSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { credentials, status } from '@grpc/grpc-js';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { readServerCredentials } from '#worker/service/worker-server.js';
import { selfSignedCertificate } from '../../support/certificate.js';
import { until } from '../../support/processes.js';
import { workerClient } from '../../support/worker-client.js';
import { scriptedBackend, serveBackend } from '../../support/worker-server.js';

const unavailable = { code: v1.ErrorCode.ERROR_CODE_UNAVAILABLE };

t.test('heartbeats go on through a long step, and stop when it passes the timeout', async (t) => {
  let age = 900;
  const { client, server } = await serveBackend(t, scriptedBackend({ stepAge: () => age }), {
    heartbeatMs: 5,
    stepTimeoutMs: 1000,
  });
  const stream = client.generate();
  await until(() => stream.messages.filter((message) => message.status).length > 10);
  t.same([await client.health(), await client.health('liveness')], ['SERVING', 'SERVING']);
  age = 1001;
  t.match(await server.failure, { message: '--step-timeout' });
  t.not((await stream.ended).code, status.OK);
});

t.test('a gateway of another contract, or one that names none, can make no call', async (t) => {
  const backend = scriptedBackend();
  const { server } = await serveBackend(t, backend);
  for (const [contract, named] of [
    [null, 1],
    [99, 99],
  ]) {
    const client = workerClient(t, server.port, undefined, { contract });
    const refusal = {
      code: status.FAILED_PRECONDITION,
      details: new RegExp(`gateway has version ${named} .* new pool`),
    };
    await t.rejects(client.describe(), refusal);
    await t.rejects(client.applyState({ state: { epoch: 1 } }), refusal);
    const stream = client.generate();
    t.match(await stream.ended, refusal);
    t.same([stream.messages, backend.calls], [[], []]);
    t.equal(await client.health(), 'SERVING');
  }
});

t.test('a client that pings is not sent away, and open streams hold up no call', async (t) => {
  const { server } = await serveBackend(t, scriptedBackend(), { heartbeatMs: 100 });
  const client = workerClient(t, server.port, undefined, { 'grpc.keepalive_time_ms': 10 });
  const streams = Array.from({ length: 150 }, () => client.generate());
  await until(() => streams.every(({ messages }) => messages.length > 3));
  t.equal((await client.abort({ all: true })).aborted, 0);
});

t.test('the sequences of a gateway that has vanished are cancelled', async (t) => {
  const backend = scriptedBackend();
  const { server } = await serveBackend(t, backend, { keepaliveMs: 200 });
  let vanish;
  const link = createServer((near) => {
    const far = connect(server.port, '127.0.0.1');
    for (const socket of [near, far]) t.teardown(() => socket.on('error', () => {}).destroy());
    near.pipe(far).pipe(near);
    vanish = () => near.unpipe(far);
  });
  await once(link.listen(0, '127.0.0.1').unref(), 'listening');
  workerClient(t, link.address().port).generate().submit();
  await until(() => backend.attempts.length === 1);
  vanish();
  t.same(await until(() => backend.calls.at(-1)), ['cancel', backend.attempts]);
});

async function startSequence(t) {
  const backend = scriptedBackend();
  const { client, server } = await serveBackend(t, backend);
  const stream = client.generate();
  stream.submit({ sequences: [{ attempt: 1, outputIds: [7] }] });
  const [attempt] = await until(() => backend.attempts.length === 1 && backend.attempts);
  return { backend, client, server, stream, attempt };
}

t.test('a drain takes nothing new, and lets a running sequence finish', async (t) => {
  const { backend, client, server, stream, attempt } = await startSequence(t);
  const closed = server.close(600_000);
  t.same([await client.health(), await client.health('liveness')], ['NOT_SERVING', 'SERVING']);
  t.match((await stream.run()).error, unavailable);
  t.ok(
    stream.messages.some((message) => message.status?.draining),
    'the status came before the refusal',
  );
  backend.report({ updates: [{ attempt, start: 1, tokenIds: [8], finishReason: 1 }] });
  await closed;
  t.equal((await stream.ended).code, status.OK);
  t.match(stream.attempt(1), { tokenIds: [8], finishReason: 1 });
});

t.test('at the drain deadline a sequence ends with an error, where the gateway last saw it', async (t) => {
  const { backend, server, stream, attempt } = await startSequence(t);
  backend.report({ updates: [{ attempt, start: 1, tokenIds: [8] }] });
  await server.close(0);
  t.match((await stream.finished(1)).updates[1], { start: 2, error: unavailable });
  t.same(backend.calls.at(-1), ['cancel', [attempt]]);
});

t.test('TLS, with and without client certificates', async (t) => {
  const [own, gateway, stranger] = ['worker', 'gateway', 'stranger'].map((name) =>
    selfSignedCertificate(`DNS:${name}`),
  );
  const serve = async (grpcClientCa) => {
    const files = { grpcCert: own.cert, grpcKey: own.key, grpcClientCa };
    return (await serveBackend(t, scriptedBackend(), { credentials: await readServerCredentials(files, 20) })).server
      .port;
  };
  const health = (port, identity) => {
    const pems = [own.cert, ...(identity ? [identity.key, identity.cert] : [])].map((file) => readFileSync(file));
    return workerClient(t, port, credentials.createSsl(...pems), {
      'grpc.ssl_target_name_override': 'worker',
    }).health();
  };
  const [open, guarded] = [await serve(), await serve(gateway.cert)];
  t.equal(await until(() => health(open)), 'SERVING');
  t.equal(await until(() => health(guarded, gateway)), 'SERVING');
  for (const attempt of [
    () => health(guarded),
    () => health(guarded, stranger),
    () => workerClient(t, open).health(),
  ]) {
    await t.rejects(attempt, { code: status.UNAVAILABLE });
  }
  await t.rejects(readServerCredentials({ grpcClientCa: gateway.cert }), /needs both/);
  await t.rejects(readServerCredentials({ grpcCert: own.cert, grpcKey: stranger.key }), /mismatch/);

  const renewed = selfSignedCertificate('DNS:worker');
  for (const file of ['cert', 'key']) copyFileSync(renewed[file], own[file]);
  copyFileSync(stranger.cert, gateway.cert);
  t.equal(await until(() => health(guarded, stranger)), 'SERVING', 'renewed files need no restart');
});
