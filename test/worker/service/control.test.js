// Pause, drain and abort over our own engine. test/worker/backends/remote has them over the others.
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { localEngine } from '../../support/engine-client.js';
import { until } from '../../support/processes.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';
import { serveBackend } from '../../support/worker-server.js';

const { PAUSE_MODE_ABORT, PAUSE_MODE_RECOMPUTE } = v1.PauseMode;
const { FINISH_REASON_ABORT, FINISH_REASON_LENGTH } = v1.FinishReason;
const unavailable = { code: v1.ErrorCode.ERROR_CODE_UNAVAILABLE };
const folder = tinyCheckpoint({ config: { max_position_embeddings: 100_000 } });

/** Attempt 1 runs, and is too long to end by itself. Attempt 2 is queued. */
async function busy(t) {
  const { server, client } = await serveBackend(t, (await localEngine(folder, { maxNumSeqs: 1 })).target);
  const stream = client.generate();
  stream.submit({ sequences: [{ attempt: 1 }, { attempt: 2 }], sampling: { maxTokens: 99_000 } });
  await until(() => stream.attempt(1).tokenIds.length > 0);
  return { server, stream, enter: (epoch, pause) => client.applyState({ state: { epoch, pause } }) };
}

t.test('entering a pause in mode abort ends what there is, but not what comes later', async (t) => {
  const { stream, enter } = await busy(t);
  await enter(1, PAUSE_MODE_ABORT);
  for (const attempt of [1, 2]) t.equal((await stream.finished(attempt)).finishReason, FINISH_REASON_ABORT);
  stream.submit({ sequences: [{ attempt: 3 }] });
  await until(() => stream.attempt(3).accepted);
  await enter(2, PAUSE_MODE_ABORT);
  t.notOk(stream.attempt(3).started);
  await enter(3);
  t.equal((await stream.finished(3)).finishReason, FINISH_REASON_LENGTH);
});

t.test('a drain hands back what is queued, and what a pause requeues later', async (t) => {
  const { server, stream, enter } = await busy(t);
  const closed = server.close(600_000);
  t.match(await stream.finished(2), { error: unavailable });
  const sampled = stream.attempt(1).tokenIds.length;
  await until(() => stream.attempt(1).tokenIds.length > sampled + 5);
  await enter(1, PAUSE_MODE_RECOMPUTE);
  t.match(await stream.finished(1), { error: unavailable });
  await closed;
});
