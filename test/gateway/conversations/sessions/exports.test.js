// Exports that are larger than the gateway's heap.
import t from 'tap';
import { COMPLETIONS, httpClient } from '../../../support/http-client.js';
import { startMockWorker } from '../../../support/mock-worker.js';
import { startGateway, until } from '../../../support/processes.js';
import { byteIds, saying } from '../../../support/scripted-gateway.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';
import { playDeep, playWide, scan } from '../../../support/wide-sessions.js';

let bystander;
const sampling = saying((choice) => byteIds(`${choice}`.padEnd(64, 'x')), { groups: [64] });
const worker = await startMockWorker({
  folder: tinyCheckpoint(),
  describe: { maxModelLen: 32_768 },
  script(call) {
    if (call.submission.requestId !== 'bystander') return sampling(call);
    bystander = call;
  },
});
const gateway = await startGateway(['--worker', worker.address], { env: { NODE_OPTIONS: '--max-old-space-size=128' } });
t.teardown(async () => {
  await gateway.stop();
  worker.close();
});
const client = httpClient(gateway.url);
await until(async () => (await client.send('/health')).ok);

const promptTokens = await playWide(client, 'wide', { promptTokens: 16_000, n: 1024 });
await playDeep(client, 'deep', { turns: 200, n: 8, promptTokens: 16, maxTokens: 16 });

t.test('every leaf is there, and the turn listing repeats the prompt for each', async (t) => {
  const all = await scan(await client.send('/trajectories'), '"loss_mask"');
  t.equal(all.count, 1024 + 199 * 7 + 8);
  t.ok(all.bytes > 1024 * promptTokens * 5 * '0,'.length);
  t.match(all.end, /\]}\]}\n$/);
  t.equal((await scan(await client.send('/sessions/wide'), '"prompt_token_ids"')).count, 1024);
});

t.test("a reader that stalls holds up nobody's stream", async (t) => {
  const stream = await client.send(COMPLETIONS, { prompt: 'Hi', rid: 'bystander', stream: true });
  const leave = new AbortController();
  await client.send('/sessions/wide/trajectories', undefined, { signal: leave.signal });
  await saying(byteIds('on'))(await until(() => bystander));
  t.match(await stream.text(), /\[DONE\]/);
  leave.abort();
});
