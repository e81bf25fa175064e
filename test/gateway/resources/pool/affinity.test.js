import { pino } from 'pino';
import t from 'tap';
import { startGateway } from '#gateway/gateway.js';
import { COMPLETIONS, httpClient, ROUTES } from '../../../support/http-client.js';
import { mockWorker } from '../../../support/pool.js';
import { until } from '../../../support/processes.js';
import { byteIds, saying } from '../../../support/scripted-gateway.js';

const workers = await Promise.all([1, 2, 3].map(() => mockWorker(t, { script: saying(byteIds('ok')) })));
const gateway = await startGateway(
  { port: 0, worker: workers.map(({ address }) => address) },
  pino({ level: 'error' }),
);
t.teardown(() => gateway.close());
await until(() => gateway.pool.roster.workers().length === workers.length);
const client = httpClient(`http://127.0.0.1:${gateway.port}`);

let prompts = 0;

/** Sends a prompt that no worker has seen, and returns the index of the one that got it. */
async function placed({ path, input }, { headers, ...fields }) {
  const body = JSON.parse(JSON.stringify(input).replace('Hi', `Prompt ${++prompts}`));
  for (const { submissions } of workers) submissions.length = 0;
  await client.ok(path, { ...body, ...fields }, { headers });
  return workers.findIndex(({ submissions }) => submissions.length > 0);
}

/** From the strongest hint to the weakest. */
const hints = {
  'X-Session-ID': (key) => ({ headers: { 'X-Session-ID': key } }),
  'X-SMG-Routing-Key': (key) => ({ headers: { 'X-SMG-Routing-Key': key } }),
  prompt_cache_key: (key) => ({ prompt_cache_key: key }),
};
const completions = ROUTES.find(({ path }) => path === COMPLETIONS);
const keys = Array.from({ length: 24 }, (_, index) => `key-${index}`);
const homes = [];
for (const key of keys) homes.push(await placed(completions, hints.prompt_cache_key(key)));

t.test('every hint gives a key the same worker on every route, whatever the prompt', async (t) => {
  t.ok(new Set(homes).size > 1, 'keys spread out');
  for (const [name, hint] of Object.entries(hints)) {
    for (const route of ROUTES) {
      const found = [];
      for (const key of keys) found.push(await placed(route, hint(key)));
      t.same(found, homes, `${name} on ${route.path}`);
    }
  }
});

t.test('the first of several hints counts', async (t) => {
  const [strong, weak] = [keys[0], keys[homes.findIndex((home) => home !== homes[0])]];
  for (const headers of [{ 'X-Session-ID': strong, 'X-SMG-Routing-Key': weak }, { 'X-SMG-Routing-Key': strong }]) {
    t.equal(await placed(completions, { headers, prompt_cache_key: weak }), homes[0]);
  }
});
