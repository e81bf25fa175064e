/** A real gateway and real workers in this process, over mock engines. */
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { pino } from 'pino';
import { startGateway } from '#gateway/gateway.js';
import { TEXT_FILES } from '#tokenizer/model-files.js';
import { startRemoteBackend } from '#worker/backends/remote/start-remote-backend.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { describeModel } from '#worker/service/describe-model.js';
import { COMPLETIONS, foldChunks, httpClient } from './http-client.js';
import { mockEngine } from './mock-engine.js';
import { logprobUnder, weightsOf } from './mock-engine-weights.js';
import { until } from './processes.js';
import { temporaryFolder, tinyCheckpoint } from './tiny-checkpoint.js';
import { serveBackend } from './worker-server.js';

export const base = tinyCheckpoint();
export const root = temporaryFolder();
const logger = pino({ level: process.env.LOG_LEVEL ?? 'silent' });
let saved = 0;

/** A checkpoint under the gateway's --weights-root. It has no tokenizer, which the gateway would take time to compare. */
export function checkpoint(options) {
  const folder = tinyCheckpoint({ seed: 100 + ++saved, folder: join(root, `step-${saved}`), ...options });
  for (const name of TEXT_FILES) rmSync(join(folder, name), { force: true });
  return folder;
}

/**
 * One engine and worker for each of `formats`. The result is an httpClient, with `engines` and `workers`. `watchMs` is
 * how often a worker checks its engine, and `mock` has the engines' options. `model` is the folder that they serve, and
 * `flags` are the gateway's.
 */
export async function engineFleet(t, formats, { mock, watchMs = 60_000, model = base, flags } = {}) {
  const facts = await readModelFacts(model);
  const checkpointDir = temporaryFolder();
  const workers = [];
  const folders = { default: model };

  async function startWorker(format, engine) {
    const backend = await startRemoteBackend({
      engine: format.split(' ').at(-1),
      engineUrl: engine.url,
      engineApiKey: mock?.apiKey,
      engineAdminKey: mock?.adminKey,
      folder: model,
      eosTokenIds: facts.eosTokenIds,
      adapterLimits: { count: 2, rank: 8 },
      healthTimeoutMs: 60_000,
      watchMs,
      logger,
    });
    const description = describeModel('tiny', facts, backend, [], { hasCheckpointDir: true });
    const served = await serveBackend(t, backend, { description, checkpointDir, folder: model });
    const stop = () => served.server.close(0).then(() => backend.close());
    return { ...served, address: `127.0.0.1:${served.server.port}`, engine, backend, stop };
  }

  const engines = await Promise.all(formats.map((format) => mockEngine(t, format, model, mock)));
  workers.push(...(await Promise.all(formats.map((format, index) => startWorker(format, engines[index])))));
  const addresses = () => workers.map(({ address }) => address);
  const gateway = await startGateway(
    { port: 0, worker: addresses(), weightsRoot: [root], checkpointDir, ...flags },
    logger,
  );
  t.teardown(() => gateway.close());
  await gateway.modelLoaded;
  const client = httpClient(`http://127.0.0.1:${gateway.port}`);
  const member = ({ address }) => gateway.pool.roster.members.get(address);
  const conditionOf = (worker) => gateway.pool.roster.conditionOf(member(worker));
  const allServing = () => until(() => workers.every((worker) => conditionOf(worker) === 'serving'), { interval: 2 });
  await allServing();

  /** Starts a streamed completion. `tokens()` counts what has come, and `done` has the whole of it. */
  function rollout(fields) {
    const chunks = [];
    const body = { prompt: [10, 11, 12], max_tokens: 6, logprobs: 0, return_token_ids: true, stream: true, ...fields };
    const read = async () => {
      const response = await client.send(COMPLETIONS, body);
      if (!response.ok) return { error: (await response.json()).error };
      let rest = '';
      for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
        const lines = (rest + text).split('\n');
        rest = lines.pop();
        chunks.push(...lines.filter((line) => line.startsWith('data: {')).map((line) => JSON.parse(line.slice(6))));
      }
      if (chunks.at(-1).error) return chunks.at(-1);
      const [{ token_ids: ids, logprobs, finish_reason: finish }] = foldChunks(chunks);
      const [spans] = chunks.findLast(({ sglext }) => sglext?.weight_versions).sglext.weight_versions;
      const versions = spans.flatMap(({ version, start, end }) => Array(end - start).fill(version));
      return { ids, logprobs: logprobs.token_logprobs, versions, finish };
    };
    return { done: read(), tokens: () => chunks.flatMap(({ choices }) => choices?.[0]?.token_ids ?? []).length };
  }

  const weights = new Map();
  return {
    ...client,
    engines,
    workers,
    gateway,
    checkpointDir,
    allServing,
    conditionOf,
    /** The folder of each label, for `rescored`. */
    folders,
    problemOf: (worker) => member(worker).problem,
    rollout,

    /** A rollout whose engine has stopped after two tokens, until its `holdAt` is raised. */
    async begun(fields) {
      for (const engine of engines) engine.holdAt = 2;
      const begun = rollout(fields);
      await until(() => begun.tokens() === 2, { interval: 2 });
      return begun;
    },

    /** Resolves to the reply, whatever its status. */
    update(weight_version, model_path = checkpoint()) {
      folders[weight_version] = model_path;
      return client.call('/update_weights_from_disk', { model_path, weight_version });
    },

    /** The logprobs that a finished rollout's tokens have under the weights that their labels name. */
    rescored: ({ ids, versions }) =>
      ids.map((id, position) => {
        const folder = folders[versions[position]];
        if (!weights.has(folder)) weights.set(folder, weightsOf(folder, model));
        return logprobUnder(weights.get(folder), id);
      }),

    /** Another gateway on the same workers, as an httpClient with its `pool`. It has a store of its own. */
    async addGateway(options) {
      const another = await startGateway({ port: 0, worker: addresses(), ...options }, logger);
      t.teardown(() => another.close());
      await another.modelLoaded;
      await until(() => another.pool.roster.workers().length === workers.length, { interval: 2 });
      return { ...httpClient(`http://127.0.0.1:${another.port}`), pool: another.pool };
    },

    /** Adds a worker, on a new engine unless it is given one. */
    async join(format, engine, options) {
      const worker = await startWorker(format, engine ?? (await mockEngine(t, format, model, { ...mock, ...options })));
      workers.push(worker);
      if (!engines.includes(worker.engine)) engines.push(worker.engine);
      gateway.pool.setWorkers(addresses());
      return worker;
    },
  };
}
