// Runs the containers of the chart and of the Compose file as local processes, with their own arguments and variables.
import { copyFileSync, readFileSync } from 'node:fs';
import { connect } from 'node:net';
import { networkInterfaces } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import t from 'tap';
import { selfSignedCertificate } from '../support/certificate.js';
import { httpClient } from '../support/http-client.js';
import { mockEngine } from '../support/mock-engine.js';
import { freePort, startGateway, startProcess, startWorker, until } from '../support/processes.js';
import { needs } from '../support/programs.js';
import { startRedis } from '../support/redis.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { uploadFolder } from '../support/uploads.js';
import { workerClient } from '../support/worker-client.js';
import { DEPLOY, render } from './chart.js';
import { composeServices } from './compose.js';

const SECRET = { TOKENWIRE_API_KEY: 'client', TOKENWIRE_ADMIN_KEY: 'admin' };

/** Stands in for the network and the volumes: each name leads to loopback, each port and mount to a local one. */
async function localHost(folders, ipv6 = false) {
  const ports = {};
  for (const port of [8000, 50051, 9090, 6379, 30000]) ports[port] = await freePort();
  const localize = (arg, { hosts, mounts, ownMounts = [] }) =>
    arg
      .replace('0.0.0.0', '127.0.0.1')
      .replace(/([\w.-]+)(?=:\d+$)/, (host) => {
        if (host === '127.0.0.1') return host;
        if (!hosts.includes(host)) throw new Error(`${arg} names no service`);
        return 'localhost';
      })
      .replace(/\d+$/, (port) => ports[port] ?? port)
      .replace(/(?<=^|=)\/[\w-]+/, (path) => {
        if (!mounts.includes(path)) throw new Error(`${arg} lies on no volume`);
        if (ownMounts.includes(path)) return temporaryFolder();
        folders[path] ??= temporaryFolder();
        return folders[path];
      })
      .replace(/=::$/, '=::1')
      .replace(/dns:localhost/, ipv6 ? '[::1]' : '$&');
  return { ports, localize };
}

async function run(t, [command, ...args], env) {
  const started = await { gateway: startGateway, worker: startWorker }[command](args, { env });
  t.teardown(() => started.stop());
  return started;
}

/** Starts the chart's three containers, and a mock in the place of an engine's. */
async function runChart(t, values, folders) {
  const weights = { trainerClaim: 'trainer', checkpointClaim: 'checkpoints' };
  const objects = render({
    model: '/models',
    gateway: { secret: 'keys', args: ['--drain-delay=0'] },
    worker: { device: 'cpu' },
    weights,
    ...values,
  });
  const { ports, localize } = await localHost(folders, values.ipv6);
  const hosts = Object.keys(objects).flatMap((key) => (key.startsWith('Service/') ? `${key.slice(8)}.rl.svc` : []));

  const [redis, worker, gateway] = ['StatefulSet/pool-redis', 'Deployment/pool-worker', 'Deployment/pool-gateway'].map(
    (key) => {
      const {
        containers: [container],
        volumes = [],
      } = objects[key].spec.template.spec;
      const apart = volumes.some(({ name, emptyDir }) => name === 'checkpoints' && emptyDir);
      const mounts = container.volumeMounts.map((mount) => mount.mountPath);
      const variables = container.env.map(({ name, value, valueFrom }) => [
        name,
        value ?? atob(objects[`Secret/${valueFrom.secretKeyRef.name}`].data[valueFrom.secretKeyRef.key]),
      ]);
      return {
        ...container,
        args: container.args.map((arg) => localize(arg, { hosts, mounts, ownMounts: apart ? ['/checkpoints'] : [] })),
        env: { ...(container.envFrom && SECRET), ...Object.fromEntries(variables) },
      };
    },
  );
  const [shell, ...script] = redis.command;
  const store = startProcess(shell, [...script, ...redis.args, '--bind', '127.0.0.1'], { env: redis.env });
  t.teardown(() => store.stop());
  await until(() => store.output().includes('Ready to accept connections'));
  const [sidecar] = objects['Deployment/pool-worker'].spec.template.spec.initContainers ?? [];
  const apiKey = worker.env.TOKENWIRE_ENGINE_API_KEY;
  if (sidecar) await mockEngine(t, sidecar.command[0], folders['/models'], { port: ports[30000], apiKey });
  const processes = await Promise.all([worker, gateway].map(({ args, env }) => run(t, args, env)));
  return { ports, worker, gateway, sidecar, processes };
}

/** A session's turn needs Redis and a worker. The update is uploaded, unless the gateway sees a `weightsFolder`. */
async function rollsOutAndUpdates(t, url, weightsFolder) {
  const post = (path, key, body) => httpClient(url, key).call(path, body);
  const turn = (key) =>
    post('/sessions/s/v1/chat/completions', key, {
      messages: [{ role: 'user', content: 'Hi' }],
      max_tokens: 4,
      ignore_eos: true,
    });
  await until(async () => (await fetch(`${url}/health`)).ok);
  t.match(await turn('wrong'), { status: 401 });
  t.match(await turn('client'), { body: { usage: { completion_tokens: 4 } } });
  const model_path = tinyCheckpoint({ seed: 2, folder: join(weightsFolder ?? temporaryFolder(), 'step') });
  const update = weightsFolder
    ? post('/update_weights_from_disk', 'admin', { model_path, weight_version: 'new' })
    : uploadFolder(httpClient(url, 'admin'), model_path, { weight_version: 'new' });
  t.match(await update, { body: { success: true } });
  t.match(await turn('client'), { body: { metadata: { weight_version: 'new' } } });
}

t.test("the chart's containers, without any claim", needs('helm', 'redis-server'), async (t) => {
  const folders = { '/models': tinyCheckpoint() };
  const { ports, worker, gateway, processes } = await runChart(t, { weights: {} }, folders);
  const url = `http://127.0.0.1:${ports[8000]}`;
  await rollsOutAndUpdates(t, url);

  await t.test('pass their probes', async (t) => {
    for (const { grpc } of [worker.startupProbe, worker.readinessProbe, worker.livenessProbe]) {
      t.equal(await workerClient(t, ports[grpc.port]).health(grpc.service), 'SERVING');
    }
    for (const { httpGet } of [gateway.startupProbe, gateway.readinessProbe]) {
      t.equal((await fetch(url + httpGet.path)).status, 200);
    }
  });

  await t.test('keep the worker and Redis from others in the cluster', async (t) => {
    await t.rejects(workerClient(t, ports[50051]).getStatus(), /--worker-key/);
    const redis = connect(ports[6379], '127.0.0.1').end('KEYS *\r\n');
    t.match(await text(redis), /NOAUTH/);
  });

  await t.test('export, with no key, every metric and label that the dashboard and the manual name', async (t) => {
    const scrape = async (port) => (await fetch(`http://127.0.0.1:${ports[port]}/metrics`)).text();
    const exported = (await scrape(8000)) + (await scrape(9090));
    const { panels } = JSON.parse(readFileSync(`${DEPLOY}grafana-dashboard.json`));
    for (const { expr } of panels.flatMap((panel) => panel.targets)) {
      const label = /by \((\w+)\)/.exec(expr)?.[1];
      for (const name of expr.match(/\w+(?=\{)/g)) {
        t.match(exported, new RegExp(`^${name}${label ? `\\{.*\\b${label}=` : '[{ ]'}`, 'm'), name);
      }
    }
    const names = (text, pattern) => [...new Set(text.match(pattern))].sort();
    const manual = readFileSync(`${DEPLOY}../docs/monitoring.md`, 'utf8');
    t.same(names(manual, /(?<=^\| `)tokenwire_\w+/gm), names(exported, /(?<=# TYPE )tokenwire_\w+/g));
  });

  for (const started of processes.reverse()) t.equal(await started.stop('SIGTERM'), 0, 'a drain ends cleanly');
});

t.test("the chart's containers under mutual TLS", needs('helm', 'redis-server', 'openssl'), async (t) => {
  const { folder, cert } = selfSignedCertificate('DNS:localhost');
  copyFileSync(cert, join(folder, 'ca.crt'));
  const folders = { '/models': tinyCheckpoint(), '/grpc-tls': folder };
  const { ports } = await runChart(t, { grpcTlsSecret: 'grpc' }, folders);
  await rollsOutAndUpdates(t, `http://127.0.0.1:${ports[8000]}`, folders['/weights']);
  await t.rejects(workerClient(t, ports[50051]).health(), 'a client without TLS is refused');
});

for (const name of ['vllm', 'sglang']) {
  t.test(`the chart's containers in front of ${name}`, needs('helm', 'redis-server', 'python3'), async (t) => {
    const engine = { name, image: 'example/engine' };
    const { ports, sidecar } = await runChart(t, { engine }, { '/models': tinyCheckpoint() });
    const url = `http://127.0.0.1:${ports[8000]}`;
    await until(async () => (await fetch(`${url}/health`)).ok);
    const request = { prompt: [10, 11], max_tokens: 2, return_token_ids: true };
    t.match(await httpClient(url, 'client').ok('/v1/completions', request), { choices: [{ token_ids: [12, 13] }] });

    const probe = ({ exec }, port) =>
      startProcess(
        exec.command[0],
        exec.command.slice(1).map((word) => word.replace('30000', port)),
      ).exited;
    for (const each of [sidecar.startupProbe, sidecar.livenessProbe]) t.equal(await probe(each, ports[30000]), 0);
    t.equal(await probe(sidecar.livenessProbe, await freePort()), 1, 'the probe fails without an engine');
  });
}

const hasIpv6 = Object.values(networkInterfaces()).some((all) => all.some(({ address }) => address === '::1'));

t.test("the chart's containers with an adapter, on IPv6 if there is any", needs('helm', 'redis-server'), async (t) => {
  const folders = { '/models': tinyCheckpoint(), '/weights': temporaryFolder() };
  tinyAdapter(folders['/models'], { folder: join(folders['/weights'], 'sql') });
  const lora = { enabled: true, modules: { sql: '/weights/sql' } };
  const { ports } = await runChart(t, { ipv6: hasIpv6, lora }, folders);
  const url = `http://${hasIpv6 ? '[::1]' : '127.0.0.1'}:${ports[8000]}`;
  await until(async () => (await fetch(`${url}/health`)).ok);
  const request = { model: 'sql', prompt: [5], max_tokens: 4, ignore_eos: true };
  t.match(await httpClient(url, 'client').ok('/v1/completions', request), {
    model: 'sql',
    usage: { completion_tokens: 4 },
  });
});

t.test("the Compose file's containers", needs('docker-compose', 'redis-server'), async (t) => {
  const services = composeServices(['compose.yaml'], { ...SECRET, TOKENWIRE_MODEL: tinyCheckpoint() });
  const folders = {};
  const { ports, localize } = await localHost(folders);
  const redis = await startRedis({ config: [`requirepass ${services.redis.command.at(-1)}`] });
  t.teardown(redis.stop);
  ports[6379] = redis.port;
  await Promise.all(
    [services.worker, services.gateway].map(({ command, environment, volumes }) => {
      const place = { hosts: Object.keys(services), mounts: volumes.map((volume) => volume.target) };
      const env = Object.fromEntries(Object.entries(environment).filter(([, value]) => value !== null));
      return run(
        t,
        command.map((arg) => localize(arg, place)),
        env,
      );
    }),
  );
  await rollsOutAndUpdates(t, `http://127.0.0.1:${ports[8000]}`, folders['/weights']);

  const [, , ...check] = services.gateway.healthcheck.test;
  t.equal(
    await startProcess(
      process.execPath,
      check.map((arg) => arg.replace('8000', ports[8000])),
    ).exited,
    0,
  );
});
