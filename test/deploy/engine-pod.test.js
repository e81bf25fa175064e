import t from 'tap';
import { MOST_ALTERNATIVES } from '#proto/contract.js';
import { engineLaunch } from '#worker/backends/remote/engine-launch.js';
import { needs } from '../support/programs.js';
import { CHART, helm, render } from './chart.js';

const weights = { trainerClaim: 'trainer', checkpointClaim: 'checkpoints' };

function podOf(engine, values) {
  const objects = render({ weights, engine: { image: 'example/engine', ...engine }, ...values });
  const pod = objects['Deployment/pool-worker'].spec.template.spec;
  return { objects, pod, engine: pod.initContainers[0], worker: pod.containers[0] };
}

/** A command line with each flag joined to its value, in no order. */
const flagsOf = (words) =>
  words
    .join(' ')
    .split(' --')
    .map((flag) => flag.replace(' ', '='))
    .sort();
const variable = ({ env }, pattern) => env.find(({ name }) => pattern.test(name));

for (const name of ['vllm', 'sglang']) {
  t.test(`${name} is started as \`tokenwire serve\` starts it`, needs('helm'), async (t) => {
    for (const [gpus, rank, revision] of [[1], [0, 24, 'v2'], [1, 64]]) {
      const lora = rank && { enabled: true, maxLoras: 3, maxRank: rank };
      const { engine } = podOf({ name, gpus }, { model: 'a/b', revision, lora });
      const adapterLimits = rank && { count: 3, rank };
      const settings = { model: 'a/b', revision, port: 30000, onGpu: gpus > 0, maxLogprobs: MOST_ALTERNATIVES };
      const { command, args, env } = engineLaunch(name, { ...settings, adapterLimits, key: 'from the Secret' }, []);
      t.same(flagsOf([...engine.command, ...engine.args]), flagsOf([command, ...args]));
      const own = engine.env.filter((each) => each.name.startsWith(name.toUpperCase()));
      t.same(Object.fromEntries(own.map(({ name, value = 'from the Secret' }) => [name, value])), env);
    }
  });

  t.test(`the pod of ${name} and its worker`, needs('helm'), async (t) => {
    const mounts = {
      volumes: [{ name: 'extra', emptyDir: {} }],
      volumeMounts: [{ name: 'extra', mountPath: '/extra' }],
    };
    const { objects, pod, engine, worker } = podOf({ name, gpus: 4, args: ['--host=0.0.0.0'] }, { worker: mounts });

    t.same(engine.args.slice(-2), ['--host=127.0.0.1', '--port=30000'], 'the engine stays on loopback');
    t.notOk(engine.ports || pod.hostNetwork);
    t.ok(worker.args.includes('--engine-url=http://127.0.0.1:30000'));
    t.same(variable(engine, /API_KEY/).valueFrom, variable(worker, /ENGINE_\w+_KEY/).valueFrom);
    const { ingress } = objects['NetworkPolicy/pool-worker'].spec;
    t.same(
      ingress.map(({ ports }) => ports[0].port),
      ['grpc', 'metrics'],
    );

    for (const mount of worker.volumeMounts) {
      t.same(
        engine.volumeMounts.find(({ name }) => name === mount.name),
        mount,
        `both see ${mount.mountPath}`,
      );
    }
    t.ok(worker.args.includes('--checkpoint-dir=/checkpoints'));
    const shared = engine.volumeMounts.find(({ mountPath }) => mountPath === '/dev/shm');
    t.equal(pod.volumes.find(({ name }) => name === shared.name).emptyDir.medium, 'Memory');

    t.same(engine.resources.limits, { 'nvidia.com/gpu': 4 });
    t.ok(engine.args.includes('--tensor-parallel-size=4'));
    t.notOk(worker.resources.limits, 'the worker takes no GPU');
    t.match(worker.image, /^example\/gateway:/);

    t.equal(engine.restartPolicy, 'Always', 'as a sidecar, the engine outlives the drain');
    t.ok(worker.args.includes('--drain-timeout=60') && pod.terminationGracePeriodSeconds >= 90);
  });
}

t.test('an engine that cannot run is refused', needs('helm'), async (t) => {
  t.throws(() => render({ engine: { name: 'vllm' } }), { stderr: /needs engine.image/ });
  t.throws(() => render({ engine: { name: 'tgi', image: 'x' } }), { stderr: /engine.name/ });
  const engine = { name: 'vllm', image: 'x' };
  t.throws(() => helm(['template', CHART, '--kube-version', '1.28.0'], { engine }), { stderr: /1.29 or later/ });
});
