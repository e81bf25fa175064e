// A program that was written against the release keeps working.
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import t from 'tap';
import { largestGap } from '../support/engine-client.js';
import { COMPLETIONS, httpClient } from '../support/http-client.js';
import { startGateway, startWorker, until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { buildRelease, needsRelease, ROOT } from './release.js';

const run = async (command, ...args) => (await promisify(execFile)(command, args, { cwd: ROOT })).stdout;
const missing = (old, current) => old.filter((item) => !current.includes(item));

/** Every route, and under it the path of every field and choice of value that its requests and replies have. */
function surfaceOf(node, path = []) {
  if (typeof node !== 'object' || node === null) return [];
  const values = (node.enum ?? []).map((value) => [...path, `=${value}`].join(' '));
  return Object.entries(node).flatMap(([key, child]) => {
    const named =
      path.length < 2 || path.at(-1) === 'properties' || ['properties', 'requestBody', 'responses'].includes(key);
    const own = named ? [...path, key] : key === 'name' ? [...path, child] : path;
    return [...values.splice(0), own.join(' '), ...surfaceOf(child, own)];
  });
}

t.test('beside the release', needsRelease, async (t) => {
  const builds = { old: buildRelease(), current: { folder: ROOT, main: join(ROOT, 'dist/cli/main.js') } };
  const both = (read) => Promise.all(Object.values(builds).map(read));
  const [model, next, checkpoints] = [tinyCheckpoint(), tinyCheckpoint({ seed: 2 }), temporaryFolder()];
  const started = async (starting) => {
    const server = await starting;
    t.teardown(() => server.stop());
    return server;
  };
  const workers = await both(({ main }) =>
    started(startWorker(['--model', model, '--checkpoint-dir', checkpoints], { main })),
  );
  const flags = [
    '--weights-root',
    next,
    '--checkpoint-dir',
    checkpoints,
    ...workers.flatMap(({ address }) => ['--worker', address]),
  ];
  const gateways = await both(async ({ main }) => httpClient((await started(startGateway(flags, { main }))).url));
  for (const gateway of gateways) {
    await until(async () => (await gateway.ok('/workers')).workers.filter(({ is_healthy }) => is_healthy).length === 2);
  }

  await t.test('its routes and fields are all there', async (t) => {
    const [old, current] = await Promise.all(
      gateways.map(async ({ ok }) => surfaceOf((await ok('/openapi.json')).paths)),
    );
    t.ok(old.includes('/v1/chat/completions post requestBody properties return_token_ids'));
    t.same(missing(old, current), []);
    t.equal((await gateways[1].send('/ui')).status, 200);
  });

  await t.test('so are its metrics', async (t) => {
    const names = async ({ send }) => (await (await send('/metrics')).text()).match(/^# TYPE tokenwire.*/gm);
    t.same(missing(...(await Promise.all(gateways.map(names)))), []);
  });

  await t.test('so are its commands, flags and variables', async (t) => {
    for (const command of ['serve', 'worker', 'gateway', 'doctor', 'audit']) {
      const words = async ({ main }) =>
        (await run(process.execPath, main, command, '--help')).match(/(?<=^ +)--[\w-]+|TOKENWIRE_\w+/gm);
      t.same(missing(...(await both(words))), [], command);
    }
  });

  await t.test('so are its exports', async (t) => {
    const [old, current] = await both(({ folder }) => {
      const { exports, bin } = JSON.parse(readFileSync(join(folder, 'package.json')));
      const declared = ({ types }) => readFileSync(join(folder, types), 'utf8').match(/^export \w+ \w+|^ +\w+\??:/gm);
      return [...Object.keys(bin), ...Object.entries(exports).flatMap(([name, files]) => [name, ...declared(files)])];
    });
    t.same(missing(old, current), []);
  });

  await t.test('the gRPC contract has only grown', async (t) => {
    await t.resolves(run('node_modules/.bin/buf', 'breaking', '--against', builds.old.folder));
  });

  await t.test('each gateway serves through each worker, and updates both', async (t) => {
    const request = { prompt: 'Good morning', max_tokens: 12, temperature: 0, logprobs: 0, return_token_ids: true };
    /** Routing keys spread one request over both workers. */
    const sampleEverywhere = async (version) => {
      const ended = () => workers.map(({ logs }) => logs.filter(({ msg }) => msg === 'request ended').length);
      const replies = [];
      for (const [at, gateway] of gateways.entries()) {
        const before = ended();
        for (let key = 0; ended().some((count, worker) => count === before[worker]); key++) {
          // A prompt that was just sent goes to the same worker again, so another comes with each key.
          const { choices, metadata } = await gateway.ok(COMPLETIONS, { ...request, prompt: `${at}${version}${key}` });
          t.equal(metadata.weight_version, version);
          replies.push(choices[0]);
        }
      }
      for (const { prompt_token_ids, token_ids, logprobs } of replies) {
        const scoring = { prompt: [...prompt_token_ids, ...token_ids], max_tokens: 0, echo: true, logprobs: 0 };
        const scores = (await gateways[1].ok(COMPLETIONS, scoring)).choices[0].logprobs.token_logprobs;
        t.ok(largestGap(scores.slice(-token_ids.length), logprobs.token_logprobs) < 1e-4);
      }
    };
    await sampleEverywhere('default');
    for (const [at, gateway] of gateways.entries()) {
      await gateway.ok('/update_weights', { weight_dir: next, weight_version: `v${at}` });
      await sampleEverywhere(`v${at}`);
    }
  });
});
