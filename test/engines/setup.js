/** What the tests of this folder share: SmolLM2 on vLLM, started as a user would, and a trainer's process. */
import { delimiter, resolve } from 'node:path';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { pythonModule, TRL_FOLDER } from '../interop/python.js';
import { SMOLLM2 } from '../interop/server.js';
import { httpClient } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { untiedModel } from './untied-model.js';
import { vllmVariables } from './vllm.js';

/** Both end with the test `t`. `trainer` calls a function of trainer.py. */
export async function serveAndTrain(t, flags) {
  const model = untiedModel(await resolveModel(SMOLLM2));
  const root = temporaryFolder();
  const serving = startServe(
    [
      model,
      '--engine',
      'vllm',
      '--device',
      'cpu',
      '--enforce-eager',
      '--max-model-len',
      256,
      '--weights-root',
      root,
    ].concat(flags),
    { env: vllmVariables({ threads: 1 }) },
  );
  process.env.PYTHONPATH = [TRL_FOLDER, resolve('examples'), resolve('test/engines')].join(delimiter);
  const trainer = pythonModule(t, 'trainer');
  const server = await serving;
  t.teardown(async () => {
    await server.stop('SIGTERM');
    if (!t.passing()) console.error(server.output().slice(-20_000));
  });
  await trainer('connect', { url: server.url, weights_root: root, model });
  return { server, http: httpClient(server.url), trainer };
}

export const largestGap = (found, wanted) =>
  found.length === wanted.length
    ? Math.max(...found.map((value, index) => Math.abs(value - wanted[index])))
    : Number.NaN;
