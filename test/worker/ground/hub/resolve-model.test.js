import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, readlinkSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import t from 'tap';
import { readHubSettings } from '#worker/ground/hub/hub-settings.js';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { loopbackServer } from '../../../support/loopback-server.js';
import { temporaryFolder } from '../../../support/tiny-checkpoint.js';

for (const name of Object.keys(process.env)) if (/_proxy$/i.test(name)) delete process.env[name];

const ID = 'owner/model';
const WEIGHTS = 'w'.repeat(2e6);
const BASE = { 'config.json': '{}', 'tokenizer.json': '{"model": {}}', 'generation_config.json': '{"top_k": 1}' };
const SINGLE = { ...BASE, 'model.safetensors': WEIGHTS, 'pytorch_model.bin': 'x', 'README.md': 'x' };
const hex = (algorithm, text) => createHash(algorithm).update(text).digest('hex');

/** A Hub with one model. It has no file list. As on the real one, weights lie on another origin. */
async function mockHub(t, files = SINGLE) {
  const hub = { files, commit: 'a'.repeat(40), downloads: [], busy: () => false, storageTokens: new Set() };
  const storage = await loopbackServer(t, (request, response) => {
    hub.storageTokens.add(request.headers.authorization);
    const content = hub.files[request.url.slice(1)];
    if (hub.tamper) return hub.tamper(content, request, response);
    response.end(content);
  });
  const { url, stop } = await loopbackServer(t, (request, response) => {
    const refuse = (status, code) => response.writeHead(status, { 'x-error-code': code }).end();
    const [, moved, revision, name] = new RegExp(`^(/moved)?/${ID}/resolve/([^/]+)/(.*)`).exec(request.url) ?? [];
    const { authorization } = request.headers;
    if (!name) return hub.mirror ? response.writeHead(404).end() : refuse(401, 'RepoNotFound');
    if (authorization === 'Bearer expired') return response.writeHead(401).end();
    const status = hub.busy(request.method);
    if (status) return response.writeHead(status, { 'retry-after': '0.001' }).end();
    if (hub.gate && authorization !== `Bearer ${hub.gate}`) return refuse(authorization ? 403 : 401, 'GatedRepo');
    if (!['main', 'refs%2Fpr%2F1', hub.commit].includes(revision)) return refuse(404, 'RevisionNotFound');
    const text = hub.files[name];
    if (text === undefined) return hub.mirror ? response.writeHead(404).end() : refuse(404, 'EntryNotFound');
    if (request.method === 'GET' && !moved) hub.downloads.push(name);
    if (!moved) response.setHeader('x-repo-commit', hub.commit);
    const send = (etag) => response.writeHead(200, { etag, 'content-length': text.length }).end(text);
    if (hub.mirror) return send(hub.mirror(text));
    if (moved) return send(`W/"${hex('sha1', `blob ${text.length}\0${text}`)}"`);
    if (!name.endsWith('.safetensors')) return response.writeHead(307, { location: `/moved${request.url}` }).end();
    const linked = { 'x-linked-etag': `"${hex('sha256', text)}"`, 'x-linked-size': text.length };
    response.writeHead(302, { location: `${storage.url}/${name}`, ...linked }).end();
  });
  const home = temporaryFolder();
  const progress = new PassThrough();
  const resolve = (env, options, id = ID) =>
    resolveModel(id, { env: { HF_ENDPOINT: `${url}/`, HF_HOME: home, ...env }, progress, ...options });
  return Object.assign(hub, { resolve, stop, home, progress, root: join(home, 'hub', 'models--owner--model') });
}

t.test("only the needed files are downloaded, into huggingface_hub's layout", async (t) => {
  const hub = await mockHub(t);
  const folder = await hub.resolve();
  t.equal(folder, join(hub.root, 'snapshots', hub.commit));
  t.same(readdirSync(folder).sort(), [...Object.keys(BASE), 'model.safetensors'].sort());
  t.equal(readFileSync(join(hub.root, 'refs', 'main'), 'utf8'), hub.commit);
  // What `git hash-object` gives for {}.
  t.equal(readlinkSync(join(folder, 'config.json')), '../../blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b');
  t.equal(readlinkSync(join(folder, 'model.safetensors')), `../../blobs/${hex('sha256', WEIGHTS)}`);
  t.match(String(hub.progress.read()), '100% 2/2 MB model.safetensors');
});

t.test('a cached model follows its branch, is repaired, and starts without the network', async (t) => {
  const hub = await mockHub(t);
  await t.rejects(hub.resolve({ HF_HUB_OFFLINE: '1' }), /HF_HUB_OFFLINE is set/);
  await hub.resolve();
  Object.assign(hub, { commit: 'b'.repeat(40), files: { ...SINGLE, 'config.json': '{"a": 1}' }, downloads: [] });
  t.match(await hub.resolve({ HF_HUB_OFFLINE: 'true' }), /a{40}$/);
  const folder = await hub.resolve();
  t.match(folder, /b{40}$/);
  truncateSync(join(folder, 'model.safetensors'), 5);
  await hub.resolve({}, { revision: 'refs/pr/1' });
  t.same(hub.downloads, ['config.json', 'model.safetensors']);

  hub.stop();
  for (const revision of [undefined, 'refs/pr/1', hub.commit]) t.equal(await hub.resolve({}, { revision }), folder);
  rmSync(join(folder, 'model.safetensors'));
  await t.rejects(hub.resolve(), /Cannot get owner\/model from http:.*ECONNREFUSED/);
  t.equal(await hub.resolve({}, { engine: 'vllm' }), folder, 'a remote engine needs no weights');
});

t.test('shards are those of the index, and several processes download each once', async (t) => {
  const index = JSON.stringify({ weight_map: { a: 'one.safetensors', b: 'two.safetensors', c: 'one.safetensors' } });
  const shards = { 'one.safetensors': WEIGHTS, 'two.safetensors': '2', 'consolidated.safetensors': 'x' };
  const hub = await mockHub(t, { ...BASE, ...shards, 'model.safetensors.index.json': index });
  const [folder] = await Promise.all([1, 2, 3, 4].map(() => hub.resolve()));
  t.same(
    readdirSync(folder)
      .filter((name) => name.endsWith('.safetensors'))
      .sort(),
    ['one.safetensors', 'two.safetensors'],
  );
  t.equal(readFileSync(join(folder, 'one.safetensors'), 'utf8') === WEIGHTS, true);
  t.equal(readdirSync(join(hub.root, 'blobs')).length, 6);
  t.equal(hub.downloads.length, 6);
});

t.test('a mirror needs only to serve files by name, whatever its ETags are', async (t) => {
  const index = JSON.stringify({ weight_map: { a: 'one.safetensors', b: 'two.safetensors' } });
  const files = { ...BASE, 'one.safetensors': '1', 'two.safetensors': '2', 'model.safetensors.index.json': index };
  for (const mirror of [(text) => `"${hex('sha1', text)}"`, (text) => `"5f3a-${text.length}"`]) {
    const hub = Object.assign(await mockHub(t, files), { mirror });
    const folder = await hub.resolve();
    t.same(
      Object.fromEntries(readdirSync(folder).map((name) => [name, readFileSync(join(folder, name), 'utf8')])),
      files,
    );
    await t.rejects(hub.resolve({}, {}, 'owner/typo'), /"owner\/typo" is neither a folder nor a model/);
  }
});

t.test('an expired token does not close a public model', async (t) => {
  const hub = await mockHub(t);
  t.equal(await hub.resolve({ HF_TOKEN: 'expired' }), join(hub.root, 'snapshots', hub.commit));
  hub.gate = 'valid';
  await t.rejects(hub.resolve({ HF_TOKEN: 'expired', HF_HOME: temporaryFolder() }), /is gated.*check that your token/);
});

t.test('a token opens a gated model, and goes to the Hub alone', async (t) => {
  const hub = Object.assign(await mockHub(t), { gate: 'saved' });
  await t.rejects(hub.resolve(), /is gated. Ask for access at http.*owner\/model, and set HF_TOKEN/);
  writeFileSync(join(hub.home, 'token'), 'saved\n');
  await t.rejects(hub.resolve({ HF_TOKEN: 'other' }), /is gated.*check that your token/);
  const anonymous = { HF_TOKEN: 'saved', HF_HUB_DISABLE_IMPLICIT_TOKEN: '1' };
  await t.rejects(hub.resolve(anonymous), /is gated.*unset HF_HUB_DISABLE_IMPLICIT_TOKEN/);
  await hub.resolve();
  t.same([...hub.storageTokens], [undefined]);
});

t.test('a download that is cut off goes on, and a wrong one is not kept', async (t) => {
  const hub = await mockHub(t);
  for (const [tamper, message] of [
    [(content, _, response) => response.end(content.slice(1)), /model.safetensors was truncated at 1999999 of 2000000/],
    [(content, _, response) => response.end(content.toUpperCase()), /model.safetensors does not match its checksum/],
  ]) {
    hub.tamper = tamper;
    await t.rejects(hub.resolve(), message);
    t.equal(readdirSync(join(hub.root, 'blobs')).length, 3);
  }
  let requests = 0;
  hub.tamper = (content, request, response) => {
    if (++requests % 3 === 0) return response.writeHead(503, { 'retry-after': '0.001' }).end('busy');
    const from = Number(/\d+/.exec(request.headers.range ?? '0'));
    const range = from > 0 && { 'content-range': `bytes ${from}-${content.length - 1}/${content.length}` };
    response.writeHead(range ? 206 : 200, { 'content-length': content.length - from, ...range });
    const until = from + 250_000;
    if (until >= content.length) response.end(content.slice(from));
    else response.write(content.slice(from, until), () => request.socket.end());
  };
  t.equal(readFileSync(join(await hub.resolve(), 'model.safetensors')).length, WEIGHTS.length);
});

t.test('a busy Hub is asked again, unless the cache can serve', async (t) => {
  const hub = await mockHub(t);
  let asked = 0;
  hub.busy = () => [false, 429, 503][++asked % 3];
  const folder = await hub.resolve();
  t.equal(readFileSync(join(folder, 'model.safetensors'), 'utf8') === WEIGHTS, true);

  asked = 0;
  hub.busy = () => ++asked && 429;
  t.same([await hub.resolve(), asked], [folder, 1]);
  await t.rejects(hub.resolve({ HF_HOME: temporaryFolder() }), /answered HTTP 429 for config.json/);
  hub.busy = (method) => method === 'GET' && 503;
  await t.rejects(hub.resolve({ HF_HOME: temporaryFolder() }), /answered HTTP 503 for generation_config.json/);
});

t.test('without safetensors, what torch.save wrote is downloaded', async (t) => {
  const index = JSON.stringify({ weight_map: { a: 'pytorch_model-1-of-1.bin' } });
  for (const files of [
    { 'pytorch_model.bin': 'x' },
    { 'pytorch_model.bin.index.json': index, 'pytorch_model-1-of-1.bin': 'x' },
  ]) {
    const hub = await mockHub(t, { ...BASE, ...files, 'training_args.bin': 'x' });
    const folder = await hub.resolve();
    t.same(
      readdirSync(folder)
        .filter((name) => name.includes('.bin'))
        .sort(),
      Object.keys(files).sort(),
    );
    t.equal(await hub.resolve({ HF_HUB_OFFLINE: '1' }), folder);
  }
});

t.test('what cannot be found is named', async (t) => {
  const hub = await mockHub(t, { ...BASE });
  await t.rejects(hub.resolve(), /owner\/model has no model.safetensors/);
  hub.files['model.safetensors.index.json'] = JSON.stringify({ weight_map: { a: '../a.safetensors' } });
  await t.rejects(hub.resolve(), /names ..\/a.safetensors, which lies outside the model/);
  await t.rejects(hub.resolve({}, { revision: 'v9' }), /has no revision "v9"/);
  await t.rejects(hub.resolve({}, {}, 'owner/typo'), /"owner\/typo" is neither a folder nor a model/);
  for (const path of ['./absent', '/absent/model', ''])
    await t.rejects(hub.resolve({}, {}, path), /neither a folder nor an ID/);
  await t.rejects(hub.resolve({}, {}, import.meta.filename), /is a file/);
  t.equal(await hub.resolve({}, {}, `${hub.home}/`), hub.home);
});

t.test('a proxy is used', async (t) => {
  const hub = await mockHub(t);
  const proxy = await loopbackServer(t);
  let tunnels = 0;
  proxy.server.on('connect', ({ url }, socket) => {
    tunnels++;
    const upstream = connect(url.split(':')[1], '127.0.0.1', () => socket.write('HTTP/1.1 200 OK\r\n\r\n'));
    for (const [from, to] of [
      [socket, upstream],
      [upstream, socket],
    ])
      from.on('error', () => to.destroy()).pipe(to);
  });
  process.env.HTTP_PROXY = proxy.url;
  await hub.resolve().finally(() => delete process.env.HTTP_PROXY);
  t.ok(tunnels >= 2);
});

t.test("the cache's place follows huggingface_hub's precedence", async (t) => {
  const cache = (env) => readHubSettings({ HF_TOKEN: 'unused', ...env }).cacheFolder;
  t.equal(cache({ XDG_CACHE_HOME: '/x', HF_HOME: '' }), '/x/huggingface/hub');
  t.equal(cache({ XDG_CACHE_HOME: '/x', HF_HOME: '/h' }), '/h/hub');
  t.equal(cache({ HF_HOME: '/h', HF_HUB_CACHE: '/c' }), '/c');
  t.match(cache({}), /^\/.*\.cache\/huggingface\/hub$/);
});
