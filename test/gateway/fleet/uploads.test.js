// Uploads, and workers that fetch. No gateway here shares its --checkpoint-dir with a worker or with another gateway.
import { once } from 'node:events';
import { mkdirSync, readdirSync, readFileSync, rmSync, utimesSync, writeFileSync } from 'node:fs';
import { request } from 'node:http';
import { connect } from 'node:http2';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { status as grpc } from '@grpc/grpc-js';
import t from 'tap';
import { Channel } from '#gateway/resources/pool/channel.js';
import { checkpoint, engineFleet } from '../../support/engine-fleet.js';
import { COMPLETIONS, httpClient } from '../../support/http-client.js';
import { localFleet } from '../../support/local-fleet.js';
import { until } from '../../support/processes.js';
import { needsRedis, startRedis } from '../../support/redis.js';
import { tinyAdapter } from '../../support/tiny-adapter.js';
import { temporaryFolder, tinyCheckpoint } from '../../support/tiny-checkpoint.js';
import { putFile, sendFolder, sha256, UPLOADS, uploadFolder } from '../../support/uploads.js';
import { scriptedBackend, serveBackend } from '../../support/worker-server.js';

const model = tinyCheckpoint();
const lora = { adapterLimits: { count: 2, rank: 8 } };
const fleet = await localFleet(t, model, [lora, lora]);
const [first, second] = fleet.workers.map(({ address }) => address);
const soon = (condition) => until(condition, { interval: 2 });
const filesIn = (folder) =>
  readdirSync(folder, { recursive: true, withFileTypes: true }).flatMap((each) => (each.isFile() ? each.name : []));

/** An httpClient with the gateway's own `folder`. */
async function gateway(t, flags) {
  const folder = flags?.checkpointDir ?? temporaryFolder();
  return { ...(await fleet.gateway({ worker: [first], checkpointDir: folder, ...flags }, t)), folder };
}

/** Sends the beginning of a file, and leaves the call open. */
function beginFile({ url }, id, name, bytes, length = bytes.length) {
  const path = `${url}${UPLOADS}/${id}/${name}?sha256=${sha256(bytes)}`;
  const call = request(path, { method: 'PUT', headers: { 'content-length': length } }).on('error', () => {});
  call.write(bytes.subarray(0, 10));
  const reply = new Promise((resolve) => call.on('response', resolve));
  return { call, reply: reply.then(async (answer) => ({ status: answer.statusCode, body: await json(answer) })) };
}

async function logprobs(client, name) {
  const body = { model: name, prompt: [10, 11, 12], max_tokens: 4, temperature: 0, logprobs: 0, ignore_eos: true };
  return (await client.ok(COMPLETIONS, body)).choices[0].logprobs.token_logprobs;
}

t.test('a file arrives whole or not at all', async (t) => {
  const client = await gateway(t, { maxUploadGib: 2 ** -20, uploadTimeout: 0.5 });
  const { id } = await client.ok(UPLOADS, {});
  const commit = () => client.call(`${UPLOADS}/${id}/commit`, {});
  const bytes = Buffer.alloc(400, 'w');
  const refused = (status, message) => ({ status, body: { error: { message } } });

  for (const name of ['..%2Fa', 'a%2Fb', 'a%5Cb', '.a', '-a', 'a%00', 'a%20b', 'tokenwire.json', 'a'.repeat(201)]) {
    t.match(await putFile(client, id, name, bytes), refused(400, /^file: /), name.slice(0, 20));
  }
  t.match(await client.call(`${UPLOADS}/${id}/a`, bytes, { method: 'PUT' }), refused(400, /^sha256: /));
  t.match(await putFile(client, id, 'a', bytes, sha256('other')), {
    status: 400,
    body: { error: { code: 'bad_checksum' } },
  });
  t.match(await beginFile(client, id, 'a', bytes, 1025).reply, refused(413, /--max-upload-gib/), 'before it has come');
  t.match(await beginFile(client, id, 'a', bytes).reply, refused(408, /stopped coming/));

  const { call } = beginFile(client, id, 'a', bytes);
  await soon(() => filesIn(client.folder).length === 1);
  t.match(await commit(), refused(409, /still coming/));
  call.destroy();
  await soon(async () => (await commit()).status === 400);
  t.match(await commit(), refused(400, /^a did not arrive whole/));
  t.same(filesIn(client.folder), []);

  const stored = { status: 200, body: { name: 'a', bytes: 400, sha256: sha256(bytes) } };
  t.match(await Promise.all([putFile(client, id, 'a', bytes), putFile(client, id, 'a', bytes)]), [stored, stored]);
  t.match(await putFile(client, id, 'a', bytes, sha256(bytes).toUpperCase()), stored);
  t.match(await putFile(client, id, 'a', Buffer.from('other')), refused(409, /names of their own/));
  const zipped = (name, plain) =>
    client.call(`${UPLOADS}/${id}/${name}?sha256=${sha256(plain)}`, gzipSync(plain), {
      method: 'PUT',
      headers: { 'content-encoding': 'gzip' },
    });
  t.match(await zipped('b', bytes), { body: { bytes: 400 } });
  t.match(await putFile(client, id, 'empty', Buffer.alloc(0)), { body: { bytes: 0 } });
  t.match(await commit(), refused(400, `upload-${id} has no`));
  t.match(await zipped('c', bytes), refused(413, /--max-upload-gib/), 'the limit is on all files, unpacked');
  t.same(
    (await client.ok(`${UPLOADS}/${id}`)).files.map(({ name }) => name),
    ['a', 'b', 'empty'],
  );

  await client.ok(`${UPLOADS}/${id}`, undefined, { method: 'DELETE' });
  t.same(readdirSync(client.folder), []);
  t.match(await commit(), { status: 404, body: { error: { code: 'upload_not_found' } } });
});

t.test("uploads that are given up, and a dead gateway's, are removed", async (t) => {
  const checkpointDir = temporaryFolder();
  for (const name of ['.upload-dead', '.upload-alive']) mkdirSync(join(checkpointDir, name));
  writeFileSync(join(checkpointDir, '.upload-dead', 'model.safetensors'), 'half');
  utimesSync(join(checkpointDir, '.upload-dead'), 1, 1);
  const client = await gateway(t, { checkpointDir, uploadExpiry: 0.2 });
  const { id } = await client.ok(UPLOADS, {});
  await soon(() => readdirSync(checkpointDir).length === 1);
  t.same(readdirSync(checkpointDir), ['.upload-alive']);
  t.match(await client.call(`${UPLOADS}/${id}`), { status: 404 });
});

t.test('uploads need the admin key, and have a limit', async (t) => {
  const { url } = await gateway(t, { adminKey: 'admin', apiKey: ['agent'] });
  const admin = httpClient(url, 'admin');
  const opened = await Promise.all(Array.from({ length: 65 }, () => admin.call(UPLOADS, {})));
  t.same(opened.map(({ status }) => status).sort(), [...Array(64).fill(200), 429]);
  const { id } = opened.find(({ status }) => status === 200).body;
  for (const [key, status] of [
    [undefined, 401],
    ['agent', 403],
  ]) {
    const client = httpClient(url, key);
    const replies = [
      client.call(UPLOADS, {}),
      putFile(client, id, 'a', Buffer.from('a')),
      client.call(`${UPLOADS}/${id}/commit`, {}),
      client.call(`${UPLOADS}/${id}`, undefined, { headers: { 'x-tokenwire-upload-pass': id } }),
      client.call(`${UPLOADS}/${id}`, undefined, { method: 'DELETE' }),
    ];
    t.match(await Promise.all(replies), Array(5).fill({ status }));
  }
});

t.test('bases and adapters reach workers that share no disk, through any gateway', needsRedis, async (t) => {
  const redis = await startRedis();
  t.teardown(redis.stop);
  const [a, b] = await Promise.all([0, 1].map(() => gateway(t, { redis: redis.url })));
  const [older, newer] = [checkpoint(), checkpoint({ seed: 7, shards: 3 })];
  const adapter = tinyAdapter(model).folder;
  t.match(await uploadFolder(a, older), { body: { weight_version: '1' } });

  const { id } = await a.ok(UPLOADS, {});
  const sent = readdirSync(newer).map((name, rank) =>
    putFile([a, b][rank % 2], id, name, readFileSync(join(newer, name))),
  );
  t.match(await Promise.all(sent), Array(sent.length).fill({ status: 200 }));
  t.match(await putFile(b, id, '.a', Buffer.from('a')), { status: 400 });
  const commit = (client, body) => client.call(`${UPLOADS}/${id}/commit`, body);
  t.match(await commit(b, { weight_version: 1 }), { status: 409, body: { error: { code: 'label_in_use' } } });
  const done = { status: 200, body: { weight_version: '2' } };
  t.match(await Promise.all([commit(b, {}), commit(a, {})]), [done, done]);
  t.match(await commit(b, {}), done, 'a repeated commit has the same answer');
  t.match(await uploadFolder(a, adapter, { lora_name: 'sql' }), { body: { weight_version: '1' } });
  t.same(filesIn(b.folder), []);

  const cut = checkpoint();
  writeFileSync(join(cut, 'model.safetensors'), readFileSync(join(cut, 'model.safetensors')).subarray(0, -4));
  t.match(await uploadFolder(b, cut), { status: 400, body: { message: /upload-\w{32}\/model.safetensors/ } });
  const retokenized = tinyCheckpoint({ generationConfig: { eos_token_id: [7] } });
  t.match(await uploadFolder(b, retokenized), { status: 400, body: { message: /^upload-\w{32} does not match/ } });

  const reference = await (await localFleet(t, tinyCheckpoint({ seed: 7 }), [lora])).gateway({
    weightsRoot: [adapter],
  });
  await reference.ok('/load_lora_adapter', { lora_name: 'sql', lora_path: adapter });
  const both = (client) => Promise.all([logprobs(client), logprobs(client, 'sql')]);
  const wanted = await both(reference);
  t.notSame(...wanted);
  t.same(await both(b), wanted);

  const blind = await gateway(t, { redis: redis.url, worker: [second] });
  await soon(async () => (await fetch(`${blind.url}/health`)).ok);
  t.match(
    await blind.ok('/workers'),
    { workers: [{ condition: 'behind' }] },
    'with no copy in reach, a trainer is awaited',
  );
  await gateway(t, { redis: redis.url, worker: [first, second] });
  await soon(async () => (await blind.ok('/workers')).workers[0].condition === 'serving');
  t.same(await both(blind), wanted, "a worker that joins gets another's copies");

  const orphan = await sendFolder(b, older);
  await b.close();
  t.match(await a.call(`${UPLOADS}/${orphan}/commit`, {}), { status: 404, body: { message: /no such upload/ } });
  t.same(
    filesIn(b.folder).filter((name) => name.endsWith('.safetensors')),
    [],
  );
});

t.test('a gateway that drains lets an open upload finish', async (t) => {
  const { gateway: running, ...client } = await engineFleet(t, ['vllm']);
  const id = await sendFolder(client, checkpoint());
  const closed = running.close({ delay: 0, timeout: 60 });
  await soon(async () => (await client.call('/ready')).status === 503);
  t.match(await client.call(`${UPLOADS}/${id}/commit`, {}), { status: 200 });
  await closed;
});

t.test('outside engines load what their workers fetch', async (t) => {
  const kept = temporaryFolder();
  const pool = await engineFleet(t, ['vllm', 'vllm'], { flags: { checkpointDir: kept } });
  const copies = (name) => filesIn(pool.checkpointDir).filter((each) => each === name).length;
  for (const weight_version of ['1', '2', '3']) {
    pool.folders[weight_version] = checkpoint();
    t.match(await uploadFolder(pool, pool.folders[weight_version], { weight_version }), { status: 200 });
  }
  const result = await pool.rollout().done;
  t.same([result.versions, result.logprobs], [Array(6).fill('3'), pool.rescored(result)]);
  for (const seed of [1, 2]) await uploadFolder(pool, tinyAdapter(model, { seed }).folder, { lora_name: 'sql' });
  t.match(await pool.rollout({ model: 'sql' }).done, { finish: 'length' });
  await soon(() => copies('model.safetensors') === 2 && copies('adapter_model.safetensors') === 2);
  t.pass('each worker keeps only what serves');

  const file = join(kept, pool.gateway.pool.roster.state.checkpointDigest, 'model.safetensors');
  writeFileSync(file, readFileSync(file).fill(0, 5000, 5004));
  const late = await pool.join('vllm');
  await soon(() => late.logs.some(({ reason }) => /do not have the digest/.test(reason)));
  t.same([pool.conditionOf(late), copies('model.safetensors')], ['behind', 2], 'a damaged copy is not taken');
  rmSync(join(file, '..'), { recursive: true });
  await pool.allServing();
  t.equal(copies('model.safetensors'), 3);
});

t.test('a transfer that fails half way says why, and leaves nothing', async (t) => {
  const checkpointDir = temporaryFolder();
  const { server } = await serveBackend(t, scriptedBackend(), { checkpointDir });
  const send = (rest, controlTimeout = 60) => {
    const channel = new Channel({ address: `127.0.0.1:${server.port}` }, { controlTimeout });
    channel.stream.on('error', () => {}).resume();
    async function* pieces() {
      yield { file: 'a', data: Buffer.alloc(1 << 20) };
      yield* rest();
    }
    return channel.transfers.send({ shelf: '', digest: 'aa' }, pieces()).finally(() => channel.close());
  };
  function* refused() {
    yield { file: '../b' };
    for (;;) yield { data: Buffer.alloc(1 << 20) };
  }
  await t.rejects(send(refused), { code: grpc.INTERNAL, details: /cannot name a file/ });
  await t.rejects(
    send(() => [Promise.reject(new Error('unreadable'))]),
    /unreadable/,
  );
  await t.rejects(
    send(() => [new Promise(() => {})], 0.2),
    { code: grpc.DEADLINE_EXCEEDED },
  );
  await soon(() => filesIn(checkpointDir).length === 0);
});

t.test('a worker lets megabytes be under way', async (t) => {
  const session = connect(`http://${first}`);
  t.teardown(() => session.destroy());
  await once(session, 'connect');
  await soon(
    () => session.remoteSettings.initialWindowSize === 16 << 20 && session.state.remoteWindowSize === 16 << 20,
  );
  t.pass('in a stream, and in all');
});
