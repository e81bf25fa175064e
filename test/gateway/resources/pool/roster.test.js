import { readFileSync } from 'node:fs';
import { ServerCredentials } from '@grpc/grpc-js';
import t from 'tap';
import { selfSignedCertificate } from '../../../support/certificate.js';
import { counted, mockWorker, runJob, startPool } from '../../../support/pool.js';
import { startGateway, startWorker, until } from '../../../support/processes.js';
import { needs } from '../../../support/programs.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const loopback = { address: '127.0.0.1', family: 4 };
const problemOf = (pool, { address }) => pool.roster.members.get(address).problem;

t.test('a worker with another fingerprint is refused, each time that it connects', async (t) => {
  const [first, second] = [await mockWorker(t), await mockWorker(t)];
  const { pool } = await startPool(t, [first, second]);
  second.close();
  const impostor = await mockWorker(t, { port: second.port, describe: { fingerprint: 'other', model: 'gpt2' } });
  impostor.report({ state: { epoch: 9 } });
  await until(() => /fingerprint \(gpt2\)/.test(problemOf(pool, impostor)));
  for (let id = 0; id < 10; id++) await runJob(pool, { promptIds: [id], maxTokens: 1 }).done;
  t.same([impostor.submissions.length, first.submissions.length, pool.roster.state.epoch], [0, 10, 0]);

  impostor.close();
  await mockWorker(t, { port: second.port });
  await until(() => pool.roster.workers().length === 2);
});

t.test('a worker of another contract is refused, and neither its model nor its state is taken', async (t) => {
  for (const [contractVersion, named] of [
    [0, 1],
    [99, 99],
  ]) {
    const other = await mockWorker(t, { describe: { contractVersion } });
    other.report({ state: { epoch: 9 } });
    const { pool } = await startPool(t, [], { worker: [other.address] });
    await until(() => problemOf(pool, other) !== 'connecting');
    t.match(problemOf(pool, other), new RegExp(`worker has version ${named}\\..* start a new pool beside the old`));
    t.same([pool.ready, pool.roster.described, pool.roster.state.epoch], [false, undefined, 0]);
  }
});

t.test('workers with other starting weights, another precision or another model stay out', async (t) => {
  const start = async ([checkpoint, ...flags]) => {
    const worker = await startWorker([
      '--model',
      tinyCheckpoint(checkpoint),
      '--threads',
      1,
      '--max-num-seqs',
      1,
      ...flags,
    ]);
    t.teardown(() => worker.stop());
    return worker;
  };
  const kinds = [[{}], [{ shards: 2 }], [{ seed: 2 }], [{}, '--quantize', 'int8'], [{ config: { rope_theta: 100 } }]];
  const [first, twin, ...others] = await Promise.all(kinds.map(start));
  const { pool } = await startPool(t, [first, twin]);
  pool.setWorkers([first, twin, ...others].map(({ address }) => address));
  const problems = () => others.map((other) => problemOf(pool, other));
  await until(() => !problems().includes('connecting'));
  t.match(problems(), [/other weights/, /computes in int8, and the pool in float32/, /another model/]);
  t.same(
    pool.roster.workers().map(({ address }) => address),
    [first.address, twin.address],
  );
});

t.test('after an update, a worker that cannot have its weights is refused, and its state is not taken', async (t) => {
  const first = await mockWorker(t, { describe: { startingWeights: 'a' } });
  first.report({ state: { epoch: 1, checkpointDigest: 'cc', weightVersion: '1' } });
  const kinds = [{ arithmetic: 'other' }, { startingWeights: 'b', hasCheckpointDir: false }];
  const others = await Promise.all(kinds.map((describe) => mockWorker(t, { describe })));
  others[0].report({ state: { epoch: 9, checkpointDigest: 'dd', weightVersion: '9' } });
  const { pool } = await startPool(t, [first]);
  pool.setWorkers([first, ...others].map(({ address }) => address));
  const problems = () => others.map((other) => problemOf(pool, other));
  await until(() => !problems().includes('connecting'));
  t.match(problems(), [/another model/, /no --checkpoint-dir/]);
  t.equal(pool.roster.state.weightVersion, '1');
});

t.test('starting weights do not matter after an update, even one that only the newcomer knows of', async (t) => {
  const [first, second] = await Promise.all(
    ['a', 'b'].map((startingWeights) => mockWorker(t, { describe: { startingWeights } })),
  );
  second.report({ state: { epoch: 1, checkpointDigest: 'cc', weightVersion: '1' } });
  const { pool } = await startPool(t, [first]);
  pool.setWorkers([first.address, second.address]);
  await until(() => pool.roster.workers().length === 2);
  t.match(pool.roster.workers(), [{ condition: 'behind' }, { condition: 'serving' }]);
});

t.test('a gateway whose workers have all changed their model exits, to be started again', async (t) => {
  const old = await mockWorker(t);
  const gateway = await startGateway(['--worker', old.address, '--worker-wait', 0.1]);
  t.teardown(() => gateway.stop());
  await until(async () => (await fetch(`${gateway.url}/health`)).ok);
  old.close();
  await mockWorker(t, { port: old.port, describe: { fingerprint: 'other' } });
  t.equal(await gateway.exited, 1);
  t.match(gateway.output(), /now serve another model/);
});

t.test('workers come and go with a DNS name, but not with a DNS outage', async (t) => {
  const worker = await mockWorker(t);
  const asked = [];
  let answer = 'ENOTFOUND';
  const resolver = async (name) => {
    asked.push(name);
    if (typeof answer === 'string') throw Object.assign(new Error(answer), { code: answer });
    return answer;
  };
  const answerWith = (next) => {
    answer = next;
    asked.length = 0;
    return until(() => asked.length > 1);
  };
  const { pool } = await startPool(t, [], { worker: [`dns:workers:${worker.port}`], dnsInterval: 0.01, resolver });
  const early = runJob(pool);
  await answerWith([loopback, { address: '::1', family: 6 }]);
  t.same((await early.done).outputs, [counted(4)]);
  t.same([asked[0], [...pool.roster.members.keys()]], ['workers', [worker.address]]);

  for (const failure of ['EAI_AGAIN', 'ENOTFOUND']) {
    await answerWith(failure);
    t.ok(pool.ready, failure);
  }

  const late = runJob(pool, { maxTokens: 200 });
  await until(() => late.acceptances);
  await answerWith([]);
  t.notOk(pool.ready);
  t.same((await late.done).outputs, [counted(200)], 'what runs on a removed worker may finish');
  await until(() => pool.roster.members.size === 0);

  await answerWith([loopback]);
  await until(() => pool.ready);
  await answerWith('ENOTFOUND');
  worker.close();
  await until(() => pool.roster.members.size === 0);
});

t.test("the system's resolver is the default", async (t) => {
  const worker = await mockWorker(t);
  const { pool } = await startPool(t, [worker], { worker: [`dns:localhost:${worker.port}`] });
  t.same([...pool.roster.members.keys()], [worker.address]);
});

t.test('bad options stop start-up', async (t) => {
  for (const worker of ['host', 'http://host:1', 'host:0', 'host:70000', 'dns:host']) {
    await t.rejects(startPool(t, [], { worker: [worker] }), /expected HOST:PORT or dns:NAME:PORT/);
  }
  await t.rejects(startPool(t, [], { workerTlsCert: 'cert.pem' }), /go together/);
  await t.rejects(startPool(t, [], { workerTlsCa: 'missing.pem' }), /missing.pem/);
});

t.test('TLS checks both ends', needs('openssl'), async (t) => {
  const [server, client] = ['DNS:workers', 'DNS:gateway'].map(selfSignedCertificate);
  const pair = { cert_chain: readFileSync(server.cert), private_key: readFileSync(server.key) };
  const worker = await mockWorker(t, {
    credentials: ServerCredentials.createSsl(readFileSync(client.cert), [pair], true),
  });
  const tls = { workerTlsCa: server.cert, workerTlsCert: client.cert, workerTlsKey: client.key };
  const named = { ...tls, workerTlsName: 'workers' };

  for (const options of [named, { ...tls, worker: [`dns:workers:${worker.port}`], resolver: async () => [loopback] }]) {
    const { pool } = await startPool(t, [worker], options);
    t.same((await runJob(pool).done).outputs, [counted(4)]);
  }
  const wrong = [{ workerTlsName: 'other' }, { workerTlsCa: client.cert }, { workerTlsCert: '', workerTlsKey: '' }];
  for (const options of wrong) {
    const { pool } = await startPool(t, [], { ...named, ...options, worker: [worker.address] });
    await until(() => problemOf(pool, worker) !== 'connecting');
    t.notOk(pool.ready, problemOf(pool, worker));
  }
});
