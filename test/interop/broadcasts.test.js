// Trainers' own clients broadcast through a gateway to mock engines, whose ranks join a real torch.distributed group.
import assert from 'node:assert/strict';
import t from 'tap';
import { checkpoint, engineFleet } from '../support/engine-fleet.js';
import { httpClient } from '../support/http-client.js';
import { readTensors } from '../support/mock-engine-weights.js';
import { freePort } from '../support/processes.js';
import { environmentFolder, pythonModule, TRL_FOLDER } from './python.js';

const python = pythonModule(t, 'broadcasts');
const ranks = (await python('start_ranks', { count: 3 })).map((url) => httpClient(url));
/** Engines of two sizes, so that a wrong offset leaves a rank unfilled. */
const ENGINES = [ranks.slice(0, 2), ranks.slice(2)];
const steps = [checkpoint(), checkpoint()];

/** `received` gains the tensors that all of the engine's ranks agree on. */
function glooWire(own, received) {
  const call = (path, bodyOf) => Promise.all(own.map(async (rank, local) => rank.ok(path, bodyOf(local))));
  return {
    join: ({ master_port, rank_offset, world_size }) =>
      call('/join', (local) => ({ port: Number(master_port), rank: rank_offset + local, size: world_size })),
    async receive(body) {
      const [first, ...others] = await call('/receive', () => body);
      for (const other of others) assert.deepEqual(other, first);
      received.push(...Object.entries(first));
      return new Map(Object.entries(first));
    },
  };
}

const TRAINERS = [
  ["TRL's GRPOTrainer", 'vllm', 'trl_sync', { package: TRL_FOLDER }],
  ["TRL's AsyncGRPOTrainer", 'vllm', 'trl_async', { package: TRL_FOLDER }],
  ['SkyRL', 'vllm', 'skyrl'],
  ['AReaL on vLLM', 'vllm', 'areal', { engine: 'vllm', ranks: 3 }],
  ['AReaL on SGLang', 'incremental sglang', 'areal', { engine: 'sglang', ranks: 3 }],
  ['Miles', 'incremental sglang', 'miles', { ranks: 3 }],
  ["slime's calls", 'incremental sglang', 'slime_calls'],
];

for (const [name, format, trainer, settings] of TRAINERS) {
  t.test(name, async (t) => {
    const fleet = await engineFleet(t, [format], { mock: { ranks: 2 } });
    await fleet.join(format, undefined, { ranks: 1 });
    await fleet.allServing();
    const received = ENGINES.map(() => []);
    for (const [index, engine] of fleet.engines.entries()) engine.wire = glooWire(ENGINES[index], received[index]);
    Object.assign(fleet.folders, { 1: steps[0], 2: steps[1] });
    const running = await fleet.begun();

    const where = { package: environmentFolder('broadcasters'), url: fleet.url, port: await freePort() };
    await python(trainer, { ...where, steps, ...settings });

    const sorted = (entries) => entries.map((entry) => JSON.stringify(entry)).sort();
    const sent = sorted(steps.flatMap((folder) => [...readTensors(folder)]));
    t.same(received.map(sorted), [sent, sent], 'every rank has every byte');
    for (const engine of fleet.engines) engine.holdAt = Infinity;
    const rollouts = await Promise.all([running.done, fleet.rollout().done, fleet.rollout({ prompt: [20] }).done]);
    const aborts = ['areal', 'slime_calls'].includes(trainer);
    t.equal(rollouts[0].finish, aborts ? 'abort' : 'length');
    t.match(`${rollouts[0].versions}`, aborts ? /^default,default$/ : /^default,default(,1)*(,2)+$/);
    t.same(rollouts[1].versions, Array(6).fill('2'));
    for (const rollout of rollouts) t.same(rollout.logprobs, fleet.rescored(rollout));
    for (const engine of fleet.engines) t.same([engine.label, engine.abuses], ['2', []]);
  });
}
