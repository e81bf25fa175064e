// The control and information routes as trainers call them, on `tokenwire serve` with two real workers.
import { copyFileSync, existsSync, readdirSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { freePort, startGateway, startServe, until } from '../../../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

t.setTimeout(170_000);
const [root, scratch] = [temporaryFolder(), temporaryFolder()];
const model = tinyCheckpoint({ folder: join(root, 'model') });
const flags = ['--model', model, '--served-model-name', 'tiny', '--workers', 2, '--max-num-seqs', 4];
const serve = await startServe([...flags, '--weights-root', root], { env: { TMPDIR: scratch } });
t.teardown(() => serve.stop());

async function call(method, path, body, url = serve.url) {
  const response = await fetch(url + path, { method, body: body && JSON.stringify(body) });
  const text = await response.text();
  return { status: response.status, body: text.startsWith('{') ? JSON.parse(text) : text };
}
const post = (...args) => call('POST', ...args);
const get = async (path) => (await call('GET', path)).body;
const complete = async (fields) => {
  const body = { prompt: [5, 6, 7, 8], max_tokens: 16, temperature: 0, ignore_eos: true, return_token_ids: true };
  return (await post('/v1/completions', { ...body, ...fields })).body;
};
const waiting = (count) => until(async () => (await get('/v1/loads?include=core')).loads[0].num_waiting_reqs === count);
const save = (name, options) => tinyCheckpoint({ seed: 2, folder: join(root, name), ...options });

await until(async () => (await get('/get_world_size')).world_size === 2);
const original = (await complete()).choices[0].token_ids;

t.test('what trainers ask at start-up', async (t) => {
  for (const path of ['/model_info', '/get_model_info']) {
    t.match(await get(path), {
      model_path: model,
      served_model_name: 'tiny',
      weight_version: 'default',
      model_type: 'llama',
    });
  }
  t.match(await get('/server_info'), { tp_size: 1, pp_size: 1, enable_memory_saver: false, context_length: 512 });
  const worker = { url: serve.url, model_id: 'tiny', is_healthy: true, device: 'cpu', slots: 4, load: 0 };
  t.match(await get('/workers'), { total: 2, workers: [worker, worker], pause: null });
  for (const url of [serve.url, `http://localhost:${serve.port}/`, serve.address]) {
    t.match(await post('/workers', { url, worker_type: 'regular' }), { status: 202, body: { status: 'accepted' } });
  }
  t.match(await post('/workers', { url: 'http://127.0.0.1:1' }), { status: 400, body: { error: { param: 'url' } } });
});

t.test('a probe is checked before anything changes', async (t) => {
  const token_ids = [5, 6, 7, 8];
  const probe = { token_ids, logprobs: [-99, -99, -99] };
  for (const [dtype, tolerance] of Object.entries({ F32: 0.001, F16: 0.03, BF16: 0.15 })) {
    const { status, body } = await post('/update_weights', { weight_dir: save(`probed-${dtype}`, { dtype }), probe });
    t.equal(status, 422);
    t.match(
      body.message,
      new RegExp(`a mean of \\d\\d\\.\\d, and the tolerance is ${tolerance}\\.`),
      'by the stored type',
    );
  }
  for (const [fields, param] of [
    [{ logprobs: [0, -1, -1, -1] }, 'probe.logprobs'],
    [{ token_ids: [5], logprobs: [] }, 'probe.token_ids'],
    [{ token_ids: [5, 6, 7, 1e6] }, 'probe.token_ids'],
    [{ token_ids: Array(512).fill(5), logprobs: Array(511).fill(-1) }, 'probe.token_ids'],
    [{ tolerance: -1 }, 'probe.tolerance'],
    [{ tolerence: 1 }, 'probe'],
  ]) {
    const reply = await post('/update_weights', { weight_dir: model, probe: { ...probe, ...fields } });
    t.has(reply, { status: 400, body: { error: { param } } }, param);
  }
  t.same((await complete()).choices[0].token_ids, original);
});

t.test('a bad checkpoint leaves the old weights serving', async (t) => {
  const [truncated, partial] = [save('truncated'), save('partial', { shards: 2 })];
  truncateSync(join(truncated, 'model.safetensors'), 20_000);
  rmSync(join(partial, 'model-00002-of-00002.safetensors'));
  const stale = save('stale', { shards: 2 });
  copyFileSync(join(model, 'model.safetensors'), join(stale, 'model.safetensors'));
  const pickled = save('pickled');
  writeFileSync(join(pickled, 'pytorch_model.bin'), 'a later step');
  const cases = [
    [truncated, 400, /truncated/],
    [partial, 400, /model-00002-of-00002/],
    [save('wider', { config: { intermediate_size: 256 } }), 400, /intermediateSize/],
    [save('stretched', { config: { rope_theta: 1e6 } }), 400, /ropeTheta/],
    [save('deeper', { config: { num_hidden_layers: 3 } }), 400, /layers/],
    [save('retemplated', { chatTemplate: 'other' }), 400, /chat_template.jinja/],
    [stale, 400, /two checkpoints/],
    [pickled, 400, /two checkpoints: model.safetensors and pytorch_model.bin/],
    [tinyCheckpoint(), 403, /--weights-root/],
  ];
  for (const [model_path, status, message] of cases) {
    const body = { success: false, message, error: { message } };
    t.match(await post('/update_weights_from_disk', { model_path }), { status, body });
  }
  t.match(await complete(), { choices: [{ token_ids: original }], metadata: { weight_version: 'default' } });
});

t.test("prime-rl's update, from bare shards", async (t) => {
  const weight_dir = save('bare', { shards: 2 });
  for (const name of readdirSync(weight_dir)) if (!name.endsWith('.safetensors')) rmSync(join(weight_dir, name));
  t.match(await post('/pause?mode=keep&clear_cache=false'), { body: { status: 'paused' } });
  const held = complete();
  await waiting(1);
  t.same([await get('/is_paused'), (await get('/workers')).pause], [{ is_paused: true }, 'keep']);
  t.match(await post('/update_weights', { weight_dir }), { status: 200, body: { weight_version: '1' } });
  t.match(await post('/resume'), { body: { status: 'resumed' } });
  const { choices, metadata, usage } = await held;
  t.notSame(choices[0].token_ids, original);
  t.same([metadata.weight_version, usage.prompt_tokens_details.cached_tokens], ['1', 0]);
});

t.test("slime's update, with every call made twice", async (t) => {
  const calls = [
    ['POST', '/pause_generation', {}],
    ['GET', '/flush_cache'],
    ['POST', '/update_weights_from_disk', { model_path: model, weight_version: 7 }],
    ['POST', '/continue_generation', {}],
  ];
  for (const each of calls.flatMap((each) => [each, each])) t.equal((await call(...each)).status, 200, each[1]);
  t.same(
    [await get('/get_weight_version'), (await complete()).choices[0].token_ids],
    [{ weight_version: '7' }, original],
  );
  t.match(await post('/update_weight_version', { new_version: 'été/8' }), { body: { new_version: 'été/8' } });
  t.equal((await complete()).metadata.weight_version, 'été/8');
});

t.test("AReaL's update", async (t) => {
  t.match(await post('/areal_pause_generation'), { status: 200, body: { status: 'ok' } });
  const held = complete();
  await waiting(1);
  const update = await post('/areal_update_weights', { model_path: save('areal') });
  t.match(update, { status: 200, body: { success: true, weight_version: '8' } });
  t.equal((await get('/workers')).pause, 'abort');
  t.match(await post('/areal_continue_generation'), { status: 200, body: { status: 'ok' } });
  const { choices, metadata } = await held;
  t.same([choices[0].finish_reason, metadata.weight_version], ['length', '8']);
  t.notSame(choices[0].token_ids, original);
});

t.test('a flush forgets prefixes', async (t) => {
  const cached = async () =>
    (await complete({ prompt: new Array(64).fill(9) })).usage.prompt_tokens_details.cached_tokens;
  await cached();
  for (const path of ['/flush_cache', '/reset_prefix_cache']) {
    t.ok((await cached()) > 0);
    await post(path);
    t.equal(await cached(), 0);
  }
});

t.test('abort by ID, by the ID in the reply, of all, and by a pause', async (t) => {
  await post('/pause_generation', { mode: 'retract' });
  const requests = ['a1', 'a10', 'b', 'c'].map((rid) => complete({ rid }));
  await waiting(4);
  t.same(await post('/abort_request', { rid: 'a1' }), { status: 200, body: '' });
  await post('/abort_request', { rid: '' });
  t.same((await post('/abort_requests', { request_ids: ['cmpl-b', 'a1'] })).body, { status: 'aborted', aborted: 1 });
  t.equal((await post('/abort_requests')).body.aborted, 2);
  for (const [path, body] of [['/abort_request', { abort_all: true }], ['/pause']]) {
    requests.push(complete());
    await waiting(1);
    await post(path, body);
  }
  for (const request of requests) t.match((await request).choices, [{ finish_reason: 'abort' }]);
  await post('/resume');
});

t.test('what is not supported says so', async (t) => {
  const cases = [
    ['/update_weights', { update_info: { names: [] } }, 501, /NCCL/],
    ['/init_weights_update_group', { world_size: 2 }, 501, /update_weights_from_disk/],
    ['/update_weights', {}, 400, /weight_dir/],
    ['/pause?mode=nap', {}, 400, /mode/],
  ];
  for (const [path, body, status, message] of cases)
    t.match(await post(path, body), { status, body: { error: { message } } });
  t.ok((await get('/openapi.json')).paths['/update_weights_from_disk']);
});

t.test("a mistyped field is refused, and the engines' own fields are not", async (t) => {
  for (const [path, body, name] of [
    ['/update_weights', { weight_dir: model, weight_verison: 9 }, 'weight_verison'],
    ['/update_weights_from_disk?weight_version=9', { model_path: model }, 'weight_version'],
    ['/v1/load_lora_adapter', { lora_name: 'a', lora_path: model, version: 9 }, 'version'],
    ['/pause?mod=keep', undefined, 'mod'],
    ['/pause_generation', { mdoe: 'retract' }, 'mdoe'],
    ['/abort_requests', { request_id: 'a' }, 'request_id'],
    ['/reset_prefix_cache?reset_running=true', undefined, 'reset_running'],
    ['/sleep', { tag: 'weights' }, 'tag'],
  ]) {
    t.match(await post(path, body), { status: 400, body: { error: { message: `Unknown field "${name}"` } } }, path);
  }
  for (const [path, body] of [
    ['/update_weights_from_disk', { model_path: model, load_format: 'auto', flush_cache: true, token_step: 3 }],
    ['/pause_generation', { mode: 'retract', control_id: 'a' }],
    ['/flush_cache?timeout=5'],
    ['/reset_prefix_cache?reset_external=true'],
    ['/continue_generation', { torch_empty_cache: true }],
    ['/abort_request', { rid: 'a', abort_message: 'late' }],
    ['/sleep?level=1&tags=weights&reset_connector=true'],
    ['/wake_up'],
  ]) {
    t.equal((await post(path, body)).status, 200, path);
  }
});

t.test('updates need their flags', async (t) => {
  const worker = ['--worker', (await get('/workers')).workers[0].address];
  await t.rejects(
    startGateway([...worker, '--weights-root', root, '--redis', `redis://127.0.0.1:${await freePort()}`]),
    /needs --checkpoint-dir/,
  );
  const gateway = await startGateway(worker);
  t.teardown(() => gateway.stop());
  t.match(await post('/update_weights', { weight_dir: model }, gateway.url), { status: 403 });
});

t.test('the temporary checkpoint folder goes with the server', async (t) => {
  const folder = join(
    scratch,
    readdirSync(scratch).find((name) => name.includes('checkpoints')),
  );
  t.equal(readdirSync(folder).length, 2);
  await serve.stop('SIGTERM');
  t.notOk(existsSync(folder));
});
