import { execFileSync, spawnSync } from 'node:child_process';
import { generateKeyPairSync, randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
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
  'external-redis': { redis: { url: 'rediss://redis.example' }, worker: { device: 'cpu' } },
  [`bare-${'x'.repeat(48)}`]: { redis: { bundled: { storage: '' } }, networkPolicy: { enabled: false } },
};

/** Starts etcd and a kube-apiserver on loopback, and returns the environment that points clients at them alone. */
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
    `--initial-cluster=default=${peerUrl}`,
  ]);
  const [port, token] = [await freePort(), randomUUID()];
  const { privateKey } = generateKeyPairSync('rsa', { modulusLength: 2048 });
  const key = file('key.pem', privateKey.export({ type: 'pkcs1', format: 'pem' }));
  const server = startProcess('kube-apiserver', [
    ...[`--etcd-servers=${etcdUrl}`, `--cert-dir=${folder}`, '--service-cluster-ip-range=10.0.0.0/24'],
    ...['--bind-address=127.0.0.1', '--advertise-address=127.0.0.1', `--secure-port=${port}`],
    ...['--endpoint-reconciler-type=none', `--token-auth-file=${file('tokens', `${token},admin,1,system:masters`)}`],
    ...['--service-account-issuer=test', `--service-account-key-file=${key}`],
    `--service-account-signing-key-file=${key}`,
  ]);
  t.teardown(() => Promise.all([server.stop(), etcd.stop()]));

  const cluster = { server: `https://127.0.0.1:${port}`, 'certificate-authority': `${folder}/apiserver.crt` };
  const config = {
    clusters: [{ name: 'test', cluster }],
    users: [{ name: 'test', user: { token } }],
    contexts: [{ name: 'test', context: { cluster: 'test', user: 'test' } }],
    'current-context': 'test',
  };
  return { KUBECONFIG: file('kubeconfig', JSON.stringify(config)), KUBECACHEDIR: `${folder}/cache` };
}

t.test('the chart passes helm lint, and its schema refuses mistakes', needs('helm'), async (t) => {
  for (const values of Object.values(VARIANTS))
    t.match(helm(['lint', '--strict', CHART], values), /0 chart\(s\) failed/);
  t.match(spawnSync('helm', ['template', CHART], { encoding: 'utf8' }), { status: 1, stderr: /image.repository/ });
  t.throws(() => render({ worker: { replica: 3 } }), { stderr: /replica/ });
  t.throws(() => render({ worker: { device: 'gpu' } }), { stderr: /device/ });
  t.throws(() => render({ weights: { trainerClaim: 'trainer' } }), { stderr: /need both/ });
  t.throws(() => render({ lora: { enabled: true } }), { stderr: /lora.enabled needs/ });
});

t.test('what the API server does not check', needs('helm'), async (t) => {
  const objects = render(VARIANTS.everything);
  const workloads = Object.values(objects).filter(({ spec }) => spec.template);
  for (const [name, { kind, metadata, spec }] of Object.entries(objects)) {
    if (kind === 'HorizontalPodAutoscaler') continue;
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
  t.notMatch(Object.keys(external).join(), /redis/);
});

t.test('a real API server takes every variant', needs('helm', 'etcd', 'kube-apiserver', 'kubectl'), async (t) => {
  const env = await startCluster(t);
  const kubectl = (args, input) =>
    execFileSync('kubectl', args.split(' '), {
      input,
      encoding: 'utf8',
      stdio: 'pipe',
      env: { ...process.env, ...env },
    });
  await until(() => kubectl('get --raw /readyz'), { interval: 500, timeout: 120_000 });
  kubectl('create namespace rl');
  kubectl('label namespace rl pod-security.kubernetes.io/warn=restricted');

  for (const [name, values] of Object.entries(VARIANTS)) {
    const manifest = helm(['template', name, CHART, '--namespace', 'rl'], values);
    const created = kubectl('create --dry-run=server --validate=strict --warnings-as-errors -f -', manifest);
    t.match(
      created,
      /deployment.apps\/.*-worker created/,
      `${name} is valid under the restricted Pod Security Standard`,
    );
  }
  const upgrade = ['upgrade', '--install', 'pool', CHART, '--namespace', 'rl'];
  t.match(helm(upgrade, {}, env), 'http://pool-gateway.rl.svc:8000/v1');
  t.match(helm(upgrade, { ...VARIANTS.everything, redis: {} }, env), 'REVISION: 2');
});
