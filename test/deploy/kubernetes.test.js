import { execFile, spawnSync } from 'node:child_process';
import { generateKeyPairSync, randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import t from 'tap';
import { freePort, startProcess, until } from '../support/processes.js';
import { needs } from '../support/programs.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { CHART, helm, render } from './chart.js';

const pod = {
  secret: 'keys',
  args: ['--log-level=debug'],
  env: [{ name: 'TZ', value: 'UTC' }],
  podAnnotations: { 'prometheus.io/scrape': 'false' },
  nodeSelector: { pool: 'rl' },
  volumes: [{ name: 'extra', configMap: { name: 'extra' } }],
  volumeMounts: [{ name: 'extra', mountPath: '/extra' }],
};
const trainers = [{ namespaceSelector: { matchLabels: { team: 'rl' } } }];

/** Between them, these take every branch of the templates. */
const VARIANTS = {
  defaults: {},
  everything: {
    model: '/models/a model: "v2" #1',
    imagePullSecrets: [{ name: 'registry' }],
    gateway: { ...pod, autoscaling: { enabled: false }, drainSeconds: 1_000_000, service: { type: 'NodePort' } },
    worker: { ...pod, modelClaim: 'models', runtimeClassName: 'nvidia', resources: { limits: { memory: '64Gi' } } },
    weights: { trainerClaim: 'trainer', trainerPath: '/mnt/run 1', checkpointClaim: 'checkpoints' },
    redis: { bundled: { storageClassName: 'fast' } },
    grpcTlsSecret: 'grpc',
    ipv6: true,
    podSecurityContext: { supplementalGroups: [2000] },
    lora: { enabled: true, modules: { sql: '/mnt/run 1/sql' } },
    networkPolicy: { clients: trainers, scrapers: trainers },
  },
  vllm: {
    engine: { name: 'vllm', image: 'example/vllm', gpus: 8, args: ['--max-model-len=16384'], env: pod.env },
    worker: pod,
    revision: 'v2',
    networkPolicy: { trainers },
  },
  [`teacher-${'x'.repeat(45)}`]: {
    revision: 'v2',
    extraModels: { 'a-teacher-with-long-name': { model: 'large', engine: { name: 'vllm', image: 'example/vllm' } } },
  },
  sglang: { engine: { name: 'sglang', image: 'example/sglang', gpus: 0 }, internalSecret: 'own' },
  'external-redis': { redis: { url: 'rediss://redis.example' }, worker: { device: 'cpu' } },
  [`bare-${'x'.repeat(48)}`]: { redis: { bundled: { storage: '' } }, networkPolicy: { enabled: false } },
};

/**
 * Starts etcd and a kube-apiserver on loopback. Once they are ready, returns `kubectl` and the environment that points
 * clients at them alone. If the test fails, it shows what they printed.
 */
async function startCluster(t) {
  const folder = temporaryFolder();
  const file = (name, text) => {
    writeFileSync(join(folder, name), text, { mode: 0o600 });
    return join(folder, name);
  };
  const [etcdUrl, peerUrl] = [`http://127.0.0.1:${await freePort()}`, `http://127.0.0.1:${await freePort()}`];
  const etcd = startProcess('etcd', [
    ...[`--data-dir=${folder}/etcd`, `--listen-client-urls=${etcdUrl}`, `--advertise-client-urls=${etcdUrl}`],
    ...[`--listen-peer-urls=${peerUrl}`, `--initial-advertise-peer-urls=${peerUrl}`],
    ...[`--initial-cluster=default=${peerUrl}`, '--unsafe-no-fsync'],
  ]);
  const programs = { etcd };
  t.teardown(async () => {
    for (const [name, { stop, output }] of Object.entries(programs)) {
      await stop();
      if (!t.passing()) console.error(`${name} printed:\n${output()}`);
    }
  });
  /** Gives up at once if a program has ended. */
  const waitFor = async (condition) => {
    const ended = () => Object.keys(programs).find((name) => programs[name].child.exitCode !== null);
    await until(() => ended() ?? condition(), { interval: 500, timeout: 120_000 });
    if (ended()) throw new Error(`${ended()} has exited.`);
  };
  // The API server gives etcd only so long, and then exits.
  await waitFor(async () => (await fetch(`${etcdUrl}/health`)).ok);

  const [port, token] = [await freePort(), randomUUID()];
  const { privateKey } = generateKeyPairSync('rsa', { modulusLength: 2048 });
  const key = file('key.pem', privateKey.export({ type: 'pkcs1', format: 'pem' }));
  programs['kube-apiserver'] = startProcess('kube-apiserver', [
    ...[`--etcd-servers=${etcdUrl}`, `--cert-dir=${folder}`, '--service-cluster-ip-range=10.0.0.0/24'],
    ...['--bind-address=127.0.0.1', '--advertise-address=127.0.0.1', `--secure-port=${port}`],
    ...['--endpoint-reconciler-type=none', `--token-auth-file=${file('tokens', `${token},admin,1,system:masters`)}`],
    ...['--service-account-issuer=test', `--service-account-key-file=${key}`],
    `--service-account-signing-key-file=${key}`,
  ]);

  const cluster = { server: `https://127.0.0.1:${port}`, 'certificate-authority': `${folder}/apiserver.crt` };
  const config = {
    clusters: [{ name: 'test', cluster }],
    users: [{ name: 'test', user: { token } }],
    contexts: [{ name: 'test', context: { cluster: 'test', user: 'test' } }],
    'current-context': 'test',
  };
  const env = { KUBECONFIG: file('kubeconfig', JSON.stringify(config)), KUBECACHEDIR: `${folder}/cache` };
  // A synchronous call would leave the server's output unread, and a server that cannot write its log stops answering.
  const kubectl = async (args, input) => {
    const running = promisify(execFile)('kubectl', args.split(' '), { env: { ...process.env, ...env } });
    running.child.stdin.end(input);
    return (await running).stdout;
  };
  await waitFor(() => kubectl('get --raw /readyz --request-timeout=10s'));
  return { env, kubectl };
}

t.test('the chart passes helm lint, and its schema refuses mistakes', needs('helm'), async (t) => {
  for (const values of Object.values(VARIANTS))
    t.match(helm(['lint', '--strict', CHART], values), /0 chart\(s\) failed/);
  t.match(spawnSync('helm', ['template', CHART], { encoding: 'utf8' }), { status: 1, stderr: /image.repository/ });
  t.throws(() => render({ worker: { replica: 3 } }), { stderr: /replica/ });
  t.throws(() => render({ worker: { device: 'gpu' } }), { stderr: /device/ });
  t.throws(() => render({ lora: { enabled: true, modules: { a: '/weights/a' } } }), { stderr: /trainerClaim/ });
});

t.test('what the API server does not check', needs('helm'), async (t) => {
  const objects = render(VARIANTS.everything);
  const workloads = Object.values(objects).filter(({ spec }) => spec?.template);
  for (const [name, { kind, metadata, spec }] of Object.entries(objects)) {
    if (kind === 'HorizontalPodAutoscaler' || kind === 'Secret') continue;
    const selector = Object.entries(spec.podSelector?.matchLabels ?? spec.selector.matchLabels ?? spec.selector);
    const selected = workloads.filter((it) =>
      selector.every(([key, value]) => it.spec.template.metadata.labels[key] === value),
    );
    t.same(
      selected.map((it) => it.metadata.name),
      [metadata.name],
      `${name} selects its own pods`,
    );
  }
  const limits = (objects) => objects['Deployment/pool-worker'].spec.template.spec.containers[0].resources.limits;
  t.same(limits(objects), { memory: '64Gi', 'nvidia.com/gpu': 1 });
  const slow = render({ worker: { minReadySeconds: 1_000_000 } })['Deployment/pool-worker'].spec;
  t.ok(slow.minReadySeconds === 1_000_000 && slow.progressDeadlineSeconds > slow.minReadySeconds);
  const { minReadySeconds, template } = objects['Deployment/pool-worker'].spec;
  const { periodSeconds, failureThreshold } = template.spec.containers[0].readinessProbe;
  t.ok(minReadySeconds > 30 + periodSeconds * failureThreshold, "it outlasts CoreDNS's cache and a failing probe");
  const external = render(VARIANTS['external-redis']);
  t.same(limits(external), { cpu: '2', memory: '18Gi' }, 'a worker on the CPU is held to its requests');
  for (const name of ['gateway', 'worker']) {
    t.same(objects[`Deployment/pool-${name}`].spec.template.spec.securityContext.supplementalGroups, [2000]);
  }
  t.notMatch(JSON.stringify(external['Deployment/pool-gateway']), /REDIS_PASSWORD/, "an external Redis has the user's");
  t.notMatch(Object.keys(external).join(), /redis/);
  const { requests, limits: most } = external['Deployment/pool-gateway'].spec.template.spec.containers[0].resources;
  t.equal(requests.memory, most.memory, 'a gateway may use what it sizes itself for');
});

t.test('each extra model has workers that only its own Service selects', needs('helm'), async (t) => {
  const objects = render({ revision: 'v2', extraModels: { teacher: { model: 'large', worker: { replicas: 5 } } } });
  const argsOf = (name, pattern) =>
    objects[`Deployment/pool-${name}`].spec.template.spec.containers[0].args.filter((arg) => pattern.test(arg));
  t.same(argsOf('gateway', /^--worker=/), [
    '--worker=dns:pool-worker.rl.svc:50051',
    '--worker=teacher=dns:pool-worker-teacher.rl.svc:50051',
  ]);
  t.same(argsOf('worker-teacher', /^--(model|pool|revision)=/), ['--model=large', '--pool=teacher']);
  t.same(argsOf('worker', /^--(pool|revision)=/), ['--revision=v2']);
  for (const [name, replicas] of Object.entries({ worker: 2, 'worker-teacher': 5 })) {
    const { spec } = objects[`Deployment/pool-${name}`];
    const { labels } = spec.template.metadata;
    t.same([spec.replicas, labels['app.kubernetes.io/component']], [replicas, name]);
    t.same(objects[`Service/pool-${name}`].spec.selector, labels);
    t.same(objects[`NetworkPolicy/pool-${name}`].spec.podSelector.matchLabels, labels);
    t.same(objects[`PodDisruptionBudget/pool-${name}`].spec.selector.matchLabels, labels);
  }
  t.throws(() => render({ extraModels: { default: { model: 'large' } } }));
});

t.test('a real API server takes every variant', needs('helm', 'etcd', 'kube-apiserver', 'kubectl'), async (t) => {
  const { env, kubectl } = await startCluster(t);
  await kubectl('create namespace rl');
  await kubectl('label namespace rl pod-security.kubernetes.io/warn=restricted');

  for (const [name, values] of Object.entries(VARIANTS)) {
    const manifest = helm(['template', name, CHART, '--namespace', 'rl'], values);
    const created = await kubectl('create --dry-run=server --validate=strict --warnings-as-errors -f -', manifest);
    t.match(
      created,
      /deployment.apps\/.*-worker created/,
      `${name} is valid under the restricted Pod Security Standard`,
    );
  }
  const upgrade = ['upgrade', '--install', 'pool', CHART, '--namespace', 'rl'];
  t.match(helm(upgrade, {}, env), 'http://pool-gateway.rl.svc:8000/v1');
  const keys = () => kubectl('get secret pool-internal --namespace rl --output jsonpath={.data}');
  const drawn = await keys();
  t.match(helm(upgrade, { ...VARIANTS.everything, redis: {} }, env), 'REVISION: 2');
  t.equal(await keys(), drawn, 'an upgrade keeps the keys that the chart drew');
});
