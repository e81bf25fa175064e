/** The benchmarks that run a real model. */
import { fileURLToPath } from 'node:url';
import { readModelConfig } from '#worker/architectures/config.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { startProcess } from '../support/processes.js';
import { drive, play } from './client.js';
import { alternate, contestants } from './contestants.js';
import { largestGaps, sampleRollouts } from './logprob-gap.js';
import { jobOperations, peakOperations } from './peak.js';
import { cpuSeconds, lifetimePeakMegabytes, withPeakMemory } from './process-usage.js';
import { median } from './results.js';
import { completionBodies, WARM_UP, WORKLOADS } from './workloads.js';

const SPEED = 'Output tokens/s';
const SESSION = 'model session';

/** A peer is frozen between its turns, because an idle one may poll, and take the cores from the one under test. */
async function run(server, workload, settings) {
  server.signal?.('SIGCONT');
  const result = await (workload.episodes
    ? play(server, workload, settings)
    : drive(server, '/v1/completions', completionBodies(workload), settings));
  server.signal?.('SIGSTOP');
  return result;
}

async function startWarm(contestant) {
  const server = await contestant.start();
  await run(server, WARM_UP);
  return server;
}

async function startAll(options) {
  const servers = [];
  for (const contestant of contestants(options)) servers.push(await startWarm(contestant));
  return servers;
}

const tokenwireNames = (options) => contestants({ ...options, peer: [], vllm: [] }).map(({ name }) => name);

export async function throughput(options, results) {
  const { model, workloads, stream } = options;
  const config = readModelConfig(await resolveModel(model));
  const servers = await startAll(options);
  const peak = peakOperations();
  const turns = servers.map((server) => async () => {
    const only = options.only.find(({ name }) => name === server.name)?.value.split(',') ?? workloads;
    for (const name of workloads.filter((each) => only.includes(each))) {
      const { tokens, seconds, arrivals, missed } = await run(server, WORKLOADS[name], { stream });
      results.add(name, server.name, {
        [SPEED]: tokens / seconds,
        "Share of the cores' peak, %": (100 * jobOperations(config, WORKLOADS[name])) / seconds / peak,
        ...(stream && { 'Time to first token, ms': median(arrivals.map(([first]) => first)) }),
        ...(missed >= 0 && { 'Earlier tokens that were not cached': missed }),
      });
    }
  });
  results.remarks.push(`The cores' peak is ${(peak / 1e9).toFixed(0)} GFLOP/s in float32.`);
  if (options.session && options.tokenwire !== false) {
    const shared = workloads.filter((name) => !WORKLOADS[name].copies && !WORKLOADS[name].episodes);
    turns.push(async () => {
      const speeds = await sessionSpeeds(model, shared);
      for (const name of shared) results.add(name, SESSION, { [SPEED]: speeds[name] });
    });
  }
  for (const turn of alternate(turns, options.rounds)) await turn();

  if (options.gaps) await addGaps(servers, await resolveModel(model), results);

  const ours = tokenwireNames(options);
  results.compare(ours);
  const batch = results.median(SPEED, 'batch', ours[0]);
  const gain = batch / results.median(SPEED, 'single', ours[0]);
  const share = batch / results.median(SPEED, 'batch', SESSION);
  if (gain) results.remarks.push(`${ours[0]}: 32 requests give ${gain.toFixed(1)} times the throughput of one.`);
  if (share)
    results.remarks.push(`${ours[0]}: 32 requests reach ${(100 * share).toFixed(0)}% of the ${SESSION} alone.`);
}

/** The servers stop before transformers needs the memory. */
async function addGaps(servers, folder, results) {
  const rollouts = [];
  for (const server of servers) {
    server.signal?.('SIGCONT');
    rollouts.push(await sampleRollouts(server));
    await server.stop();
  }
  for (const [at, gap] of (await largestGaps(folder, rollouts)).entries()) {
    results.remarks.push(`${servers[at].name}: the largest logprob gap to transformers is ${gap.toPrecision(2)}.`);
  }
}

async function sessionSpeeds(model, workloads) {
  const script = fileURLToPath(new URL('session.js', import.meta.url));
  const { exited, output } = startProcess(process.execPath, [script, '--model', model, ...workloads]);
  if ((await exited) !== 0) throw new Error(output());
  return JSON.parse(output().trim().split('\n').at(-1));
}

export async function samplingCost(options, results) {
  const variants = Object.entries({ plain: {}, filtered: { top_p: 0.95, top_k: 50, logprobs: 5 } });
  const turns = (await startAll(options)).flatMap((server) => variants.map((variant) => [server, ...variant]));
  for (const [server, variant, fields] of alternate(turns, options.rounds)) {
    const { tokens, seconds } = await run(server, { ...WORKLOADS.batch, ...fields });
    results.add(`batch on ${server.name}`, variant, { [SPEED]: tokens / seconds });
  }
  results.compare(['filtered']);
}

/** Each case runs without and with its field. A mixture of experts has only the case of its routed experts. */
export async function replayCost(options, results) {
  const { routing } = await readModelFacts(await resolveModel(options.model));
  const cases = routing
    ? [['routed experts', 'return_routed_experts', {}]]
    : [
        ['masks with top_p 0.95 and top_k 50', 'return_sampling_mask', { top_p: 0.95, top_k: 50 }],
        ['masks with top_p 0.9', 'return_sampling_mask', { top_p: 0.9 }],
      ];
  for (const server of await startAll(options)) {
    const turns = cases.flatMap((each) => [false, true].map((asked) => [asked, ...each]));
    for (const [asked, name, field, fields] of alternate(turns, options.rounds)) {
      const before = cpuSeconds(server.pid);
      const { tokens, seconds } = await run(
        server,
        { ...WORKLOADS.rollout, ...fields, [field]: asked },
        { stream: false },
      );
      results.add(`${name} on ${server.name}`, asked ? 'with' : 'without', {
        [SPEED]: tokens / seconds,
        'CPU per output token, ms': (1000 * (cpuSeconds(server.pid) - before)) / tokens,
      });
    }
  }
  results.compare(['with']);
}

/** One contestant runs at a time, so that each has the machine's memory to itself. */
export async function footprint(options, results) {
  for (const contestant of alternate(contestants(options), options.rounds)) {
    const start = performance.now();
    const server = await contestant.start();
    if (!server.pid) throw new Error(`To be measured here, ${server.name} needs a command and not a URL.`);
    const startSeconds = (performance.now() - start) / 1000;
    const { peakMegabytes } = await withPeakMemory(server.pid, run(server, WORKLOADS.batch));
    results.add('batch', server.name, {
      'Peak memory under load, MB': peakMegabytes,
      'Peak memory since start, MB': lifetimePeakMegabytes(server.pid),
      'Start to ready, s': startSeconds,
    });
    await server.stop();
  }
  results.compare(tokenwireNames(options));
}

/** What to grow: the setting, its usual value, and the rest of the job. */
const DIMENSIONS = {
  'prompt length': ['promptTokens', 128, { prompts: 1 }],
  'output length': ['max_tokens', 128, { prompts: 1 }],
  n: ['n', 8, { prompts: 1, max_tokens: 32 }],
  concurrency: ['prompts', 32, { promptTokens: 32, max_tokens: 32 }],
};

/** Each dimension gets a new server, since memory that a job has touched stays resident. */
export async function growth(options, results) {
  const turns = contestants(options).flatMap((contestant) => Object.keys(DIMENSIONS).map((name) => [contestant, name]));
  for (const [contestant, dimension] of alternate(turns, options.rounds)) {
    const [setting, usual, rest] = DIMENSIONS[dimension];
    const server = await startWarm(contestant);
    for (const [size, value] of Object.entries({ usual, tenfold: 10 * usual })) {
      const { seconds, peakMegabytes } = await withPeakMemory(server.pid, run(server, { ...rest, [setting]: value }));
      results.add(`${dimension} ${usual} on ${server.name}`, size, {
        Seconds: seconds,
        'Peak memory, MB': peakMegabytes,
      });
    }
    await server.stop();
  }
  results.compare(['tenfold']);
}
