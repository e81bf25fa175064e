import { readdirSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { COMPLETIONS, foldChunks, httpClient } from '../support/http-client.js';
import { startGateway, startServe, until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const folder = tinyCheckpoint();
const request = { prompt: 'Good day', seed: 1, max_tokens: 400, ignore_eos: true, return_token_ids: true };
const workerPids = ({ logs }) => logs.flatMap(({ msg, pid }) => (msg === 'worker ready' ? pid : []));

function isAlive(pid) {
  try {
    return process.kill(pid, 0);
  } catch {
    return false;
  }
}

t.test('serve restarts a worker that dies, drains on SIGTERM, and leaves no process', async (t) => {
  const env = { TOKENWIRE_MODEL: folder, TOKENWIRE_WORKERS: '2', TOKENWIRE_SERVED_MODEL_NAME: 'policy' };
  const server = await startServe(['--threads', 1], { env });
  const client = httpClient(server.url);
  t.equal((await client.call('/health')).status, 200);
  const expected = (await client.ok(COMPLETIONS, { ...request, model: 'policy' })).choices[0].token_ids;
  if (process.platform === 'linux') {
    t.notMatch(
      readFileSync(`/proc/${server.child.pid}/maps`, 'utf8'),
      'onnxruntime',
      'the gateway does not load onnxruntime',
    );
  }

  for (const pid of workerPids(server)) process.kill(pid, 'SIGKILL');
  t.strictSame(
    (await client.ok(COMPLETIONS, request)).choices[0].token_ids,
    expected,
    'a request waits for the restart',
  );
  await until(() => workerPids(server).length === 4);

  const response = await client.send(COMPLETIONS, { ...request, n: 16, stream: true });
  const exit = server.stop('SIGTERM');
  const chunks = (await response.text()).match(/^data: \{.*/gm).map((line) => JSON.parse(line.slice(6)));
  t.strictSame(foldChunks(chunks)[0].token_ids, expected);
  t.equal(await exit, 0);
  t.strictSame(workerPids(server).filter(isAlive), []);
});

t.test('serve warns of a missing --weights-root, and leaves no checkpoints after SIGKILL', async (t) => {
  const TMPDIR = temporaryFolder();
  const kept = () => readdirSync(TMPDIR).filter((name) => name.startsWith('tokenwire-checkpoints-'));
  const root = join(TMPDIR, 'absent');
  const server = await startServe(['--model', folder, '--threads', 1, '--weights-root', root], { env: { TMPDIR } });
  t.match(
    server.logs.find(({ folder }) => folder === root),
    { msg: '--weights-root does not exist' },
  );
  t.equal(kept().length, 1);
  await server.stop('SIGKILL');
  await until(() => kept().length === 0);
});

t.test('serve starts a student and its teacher, and each worker comes back as its own model', async (t) => {
  const teacher = tinyCheckpoint({ architecture: 'qwen3', seed: 2 });
  const server = await startServe([folder, '--extra-model', `teacher=${teacher}`, '--threads', 1]);
  t.teardown(() => server.stop());
  const { ok } = httpClient(server.url);
  const sample = async (model) => (await ok(COMPLETIONS, { ...request, max_tokens: 8, model })).choices[0].token_ids;
  const expected = [await sample('default'), await sample('teacher')];
  t.notSame(...expected);
  t.equal((await ok('/model_info?model=teacher')).model_type, 'qwen3');
  process.kill(server.logs.find(({ msg, model }) => msg === 'worker ready' && model === teacher).pid, 'SIGKILL');
  t.same([await sample('default'), await sample('teacher')], expected);
});

t.test('a start-up problem is one message and a failing exit', async (t) => {
  const broken = tinyCheckpoint();
  rmSync(join(broken, 'model.safetensors'));
  await t.rejects(startServe(['--model', broken]), /exited with 1.*tokenwire: .*safetensors/s);
  await t.rejects(
    startServe(['--model', tinyCheckpoint({ generationConfig: { top_p: 7 } })]),
    /exited with 1.*generation_config.json: top_p/s,
  );
  await t.rejects(startServe(['--chat-template', 'missing.jinja']), /exited with 1.*missing.jinja/s);
  await t.rejects(startGateway([]), /exited with 1.*--worker/s);
});
