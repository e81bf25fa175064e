// Images, from every route through real workers to mock engines. The model has a token for each 28 × 28 pixels.
import { randomBytes } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import sharp from 'sharp';
import t from 'tap';
import { Tokenizer } from 'tokenizers';
import { audit } from '#cli/audit/audit.js';
import { GatewayClient } from '#cli/audit/gateway-client.js';
import { recordedSession } from '#cli/audit/trajectories.js';
import { routingKeys } from '#gateway/resources/pool/routing.js';
import { packSummary } from '#gateway/routes/dialects/responses/compaction.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { describeModel } from '#worker/service/describe-model.js';
import { checkpoint, engineFleet } from '../support/engine-fleet.js';
import { CHAT, COMPLETIONS, idsThrough, RESPONSES, user } from '../support/http-client.js';
import { loopbackServer } from '../support/loopback-server.js';
import { showImages } from '../support/mock-engine-images.js';
import { until } from '../support/processes.js';
import { scriptedGateway } from '../support/scripted-gateway.js';
import { imageOf, picture, VISION_CONFIG, visionModel } from '../support/vision-model.js';
import { scriptedBackend, serveBackend } from '../support/worker-server.js';

const { folder: model, ids: special } = visionModel();
const PAD = special['<|image_pad|>'];
const tokenizer = Tokenizer.fromFile(join(model, 'tokenizer.json'));
const encode = async (text) => (await tokenizer.encode(text, null, { addSpecialTokens: false })).getIds();
const shown = (pads) => `<|vision_start|>${'<|image_pad|>'.repeat(pads)}<|vision_end|>`;
const asked = (content) => `<|im_start|>user:${content}<|im_end|><|im_start|>assistant:`;
const text = (text) => ({ type: 'text', text });
const urlPart = (url) => ({ type: 'image_url', image_url: { url } });
const SHORT = { max_tokens: 3, return_token_ids: true };

const [red, blue, wide] = await Promise.all([picture(56, 56), picture(56, 56, 'blue'), picture(84, 56, 'green')]);

async function visionFleet(t, formats, flags) {
  const fleet = await engineFleet(t, formats, { model, flags });
  for (const engine of fleet.engines) showImages(engine, PAD);
  const chat = (messages, fields, session) =>
    fleet.ok(session ? `/sessions/${session}${CHAT}` : CHAT, { messages, ...SHORT, ...fields });
  return { ...fleet, chat, lastReading: () => fleet.engines[0].readings.at(-1) };
}

for (const format of ['vllm', 'incremental sglang']) {
  t.test(format, async (t) => {
    const { ok, call, chat, lastReading, engines, url, update } = await visionFleet(t, [format]);
    const [engine] = engines;

    await t.test('every route gives the same prompt, and the engine its images in order', async (t) => {
      const ids = await encode(asked(`${shown(4)}and${shown(6)}?`));
      const compactText = asked(`${shown(1)}and${shown(1)}?`);
      const compact = await encode(compactText);
      const messages = [user([red.part, text('and'), wide.part, text('?')])];
      const input = [red, 'and', wide, '?'].map((part) =>
        part.url ? { type: 'input_image', image_url: part.url, detail: 'auto' } : { type: 'input_text', text: part },
      );
      const blocks = [red, 'and', wide, '?'].map((part) =>
        part.url
          ? { type: 'image', source: { type: 'base64', media_type: 'image/jpeg', data: part.base64 } }
          : text(part),
      );
      const content_parts = [red, wide].map(({ url }) => ({ type: 'image_url', url }));
      const image_data = [red.base64, { url: wide.url }];
      const tokenLevel = { sampling_params: { max_tokens: 20 }, return_token_ids: true, return_prompt_token_ids: true };
      for (const [path, body] of [
        [CHAT, { messages, ...SHORT }],
        [CHAT, { messages, input_ids: ids, ...SHORT }],
        [RESPONSES, { input: [user(input)], ...SHORT }],
        ['/v1/messages', { messages: [user(blocks.slice(0, 2)), user(blocks.slice(2))], ...SHORT }],
        [COMPLETIONS, { prompt: compactText, image_data, ...SHORT }],
        ['/generate', { text: compactText, image_data, ...tokenLevel }],
        ['/generate', { input_ids: ids, image_data, ...tokenLevel }],
        ['/inference/v1/generate', { token_ids: compact, content_parts, ...tokenLevel }],
        ['/inference/v1/generate', { ...(await ok(`${CHAT}/render`, { messages })), ...tokenLevel }],
      ]) {
        engine.readings.length = 0;
        const reply = await ok(path, body);
        t.same(reply.sglext?.prompt_token_ids ?? reply.prompt_token_ids, ids, path);
        t.same(engine.readings[0], { ids, urls: [red.url, wide.url] });
      }
      t.same((await ok('/tokenize', { messages })).tokens, ids);
      t.same(await ok('/v1/messages/count_tokens', { messages: [user(blocks)] }), { input_tokens: ids.length });
      t.equal((await ok('/model_info')).has_image_understanding, true);

      engine.readings.length = 0;
      const batch = { text: [asked(shown(1)), asked('none'), compactText], image_data: [blue.url, null, image_data] };
      await ok('/generate', { ...batch, sampling_params: { max_tokens: 1 } });
      t.same(
        engine.readings.map(({ urls }) => urls).sort((a, b) => a.length - b.length),
        [[blue.url], [red.url, wide.url]],
      );
    });

    await t.test('/score reads the images', async (t) => {
      const sequence = await encode(`${asked(shown(4))}cat`);
      const body = { start: sequence.length - 1, image_data: red.url };
      t.has(await ok('/score', { ...body, sequences: [sequence] }), { scores: [{ logprobs: { shape: [1] } }] });
      t.same(lastReading(), { ids: sequence, urls: [red.url] });
      t.equal((await call('/score', { ...body, start: 1, sequences: [await encode(shown(1))] })).status, 400);
    });

    await t.test('a session is exact over turns with images, and exports each once', async (t) => {
      const messages = [user([red.part, text('Hi')])];
      // The text "the" has one token, so tokenizing the history again would show.
      const forced_token_ids = [...(await encode('t')), ...(await encode('h')), ...(await encode('e')), 2];
      const first = await chat(messages, { forced_token_ids, max_tokens: 4, logprobs_mode: 'raw' }, 'a');
      messages.push(first.choices[0].message, { role: 'tool', content: [wide.part, red.part] });
      const second = await chat(messages, { temperature: 0.5 }, 'a');
      const rest = await encode(`<|im_start|>tool:${shown(6)}${shown(4)}<|im_end|><|im_start|>assistant:`);
      t.same(second.sglext.prompt_token_ids, [...idsThrough(first), ...rest]);
      t.same(lastReading(), { ids: idsThrough(second), urls: [red.url, wide.url, red.url] }, 'its scoring pass too');

      const exported = await ok('/sessions/a/trajectories');
      const [{ token_ids, images }] = exported.trajectories;
      t.same(exported.images, [
        { id: red.id, width: 56, height: 56, url: red.url },
        { id: wide.id, width: 84, height: 56, url: wide.url },
      ]);
      const starts = token_ids.flatMap((id, at) => (id === special['<|vision_start|>'] ? at + 1 : []));
      t.same(
        images,
        [
          [red, 4],
          [wide, 6],
          [red, 4],
        ].map(([{ id }, pads], at) => ({ id, start: starts[at], end: starts[at] + pads })),
      );

      engine.readings.length = 0;
      const turns = recordedSession(exported).turns.slice(0, 1);
      const report = await audit({ turns, lost: false, running: 0 }, new GatewayClient(url), {
        tolerance: 0,
        concurrency: 1,
      });
      t.has(report, { outcome: 'passed', turns: [{ checked_tokens: 4 }] });
      t.same(new Set(engine.readings.map(({ urls }) => `${urls}`)), new Set([red.url]), 'the audit sends its image');
    });

    await t.test('an engine that reads other IDs gives an error, and no token', async (t) => {
      t.teardown(() => Object.assign(engine, { misread: undefined, silent: false }));
      for (const [change, message] of [
        [{ misread: (ids) => ids.with(1, 77) }, 'from position 1 on'],
        [{ misread: (ids) => [...ids, 77] }, 'other token IDs'],
        [{ misread: undefined, silent: true }, 'does not say which'],
      ]) {
        Object.assign(engine, change);
        for (const fields of [
          { max_tokens: 1 },
          { max_tokens: 30 },
          { forced_token_ids: [70], max_tokens: 1, logprobs_mode: 'raw' },
        ]) {
          const reply = await call(`/sessions/wrong${CHAT}`, { messages: [user([red.part])], ...fields });
          t.match(reply, { status: 500, body: { error: { message } } });
        }
      }
      t.same((await ok('/sessions/wrong')).turns, []);
    });

    await t.test('an engine that fails on a sampled image token has that named as the cause', async (t) => {
      t.teardown(() => Object.assign(engine, { misread: undefined }));
      engine.misread = (ids) => ids.flatMap((id, at) => (id === PAD && ids[at - 1] === 70 ? [PAD, PAD] : id));
      const forced = { messages: [user([red.part])], forced_token_ids: [70, PAD, 71], logprobs_mode: 'raw' };
      const message = `The output has the image token ${PAD} at position 1`;
      for (const fields of [{ max_tokens: 3, logprobs: true }, { max_tokens: 5 }]) {
        t.match(await call(CHAT, { ...forced, ...fields }), { status: 500, body: { error: { message } } });
      }
    });

    await t.test('an update in mid-turn goes on with the images', async (t) => {
      engine.holdAt = 2;
      const sent = engine.requests.length;
      const running = chat([user([blue.part])], { max_tokens: 12, stop: 'never' }, 'update');
      await until(() => engine.requests.length > sent && engine.running.size > 0, { interval: 2 });
      t.equal((await update('1', checkpoint({ config: VISION_CONFIG }))).status, 200);
      engine.holdAt = Infinity;
      const ids = idsThrough(await running);
      t.same(lastReading(), { ids: ids.slice(0, -10), urls: [blue.url] });
      const [{ weight_versions }] = (await ok('/sessions/update/trajectories')).trajectories;
      t.same(
        weight_versions.map(({ version, end, start }) => [version, end - start]),
        [
          ['default', 2],
          ['1', 10],
        ],
      );
    });
  });
}

t.test('a turn fails over with its images', async (t) => {
  const { chat, engines, workers } = await visionFleet(t, ['vllm', 'sglang']);
  for (const engine of engines) engine.holdAt = 2;
  const running = chat([user([wide.part])], { max_tokens: 12, stop: 'never' }, 'a');
  await until(() => engines.some(({ running }) => running.size > 0), { interval: 2 });
  const lost = workers.find(({ engine }) => engine.running.size > 0);
  const other = engines.find((engine) => engine !== lost.engine);
  other.holdAt = Infinity;
  await lost.stop();
  const ids = idsThrough(await running);
  const [{ ids: read, urls }] = other.readings;
  t.same([ids.slice(0, read.length), urls], [read, [wide.url]]);
  t.same(ids.slice(0, -12), await encode(asked(shown(6))));
});

t.test('through one gateway', async (t) => {
  const fetched = [];
  const unlisted = await loopbackServer(t, (request, response) => response.end(void fetched.push(request.url)));
  const listed = await loopbackServer(t, ({ url }, response) => {
    const location = { '/moved': '/red', '/away': `${unlisted.url}/red`, '/loop': '/loop', '/data': red.url }[url];
    if (location) response.writeHead(302, { location }).end();
    else if (url === '/red') response.end(red.bytes);
    else if (url === '/huge') response.end(Buffer.alloc(21 << 20));
    else response.writeHead(404).end('a secret');
  });
  const flags = { allowedMediaDomains: [new URL(listed.url).host, '127.0.0.1'], storeRecordMib: 1 };
  const { ok, call, chat, lastReading, engines, update } = await visionFleet(t, ['vllm'], flags);
  const refuses = async (t, path, body, message, status = 400) => {
    const before = engines[0].readings.length;
    t.match(await call(path, { max_tokens: 1, ...body }), { status, body: { error: { message } } }, message);
    t.equal(engines[0].readings.length, before);
  };
  const refusesParts = (t, parts, message) => refuses(t, CHAT, { messages: [user(parts)] }, message);

  await t.test('two images never share a turn', async (t) => {
    let count = 0;
    const parts = fc.array(fc.constantFrom(red.part, blue.part, text('a')), { minLength: 1, maxLength: 3 });
    const property = fc.asyncProperty(parts, parts, fc.boolean(), async (was, is, loosely) => {
      const session = `same-${count++}`;
      const { message } = (await chat([user(was)], {}, session)).choices[0];
      const answer = { ...message, content: message.content + (loosely ? '\n' : '') };
      const match = async (parts) => (await chat([user(parts), answer, user('On')], {}, session)).session.match;
      const same = JSON.stringify(was) === JSON.stringify(is);
      return (await match(is)) === (same ? 'continued' : 'unknown') && (await match(was)) === 'continued';
    });
    await t.resolves(fc.assert(property, { numRuns: 15, seed: 1, examples: [[[red.part], [blue.part], true]] }));
  });

  await t.test('nor a routing key', async (t) => {
    const opening = [1, 9, PAD, 2, 1, 8, 7];
    const keys = (ids, ...images) => routingKeys(ids, [2], undefined, images);
    const first = keys(opening, { id: red.id, start: 2 });
    const other = keys(opening, { id: blue.id, start: 2 });
    const later = keys([...opening, 5, 2, 1, 9, PAD, 2, 1, 8, 7], { id: red.id, start: 2 }, { id: blue.id, start: 11 });
    t.not(first.prompt, other.prompt);
    t.not(first.conversation, other.conversation);
    t.equal(later.conversation, first.conversation, 'and an episode keeps its worker');
  });

  await t.test('stored responses keep their images, and tool results have them', async (t) => {
    const input = (image) => [{ type: 'input_image', image_url: image.url }];
    const first = await ok(RESPONSES, { input: [user(input(red))], ...SHORT });
    const output = [{ type: 'function_call_output', call_id: 'c', output: input(wide) }];
    const second = await ok(RESPONSES, { previous_response_id: first.id, input: output, ...SHORT });
    const rest = await encode(`<|im_end|><|im_start|>tool:${shown(6)}<|im_end|><|im_start|>assistant:`);
    t.same(second.sglext.prompt_token_ids, [...idsThrough(first), ...rest]);
    await ok(`/sessions/from-chain${RESPONSES}`, { previous_response_id: second.id, input: 'On', ...SHORT });
    t.same(lastReading().urls, [red.url, wide.url]);
    t.has((await ok('/sessions/from-chain')).images, [{ id: red.id }, { id: wide.id }]);

    // This message is joined to the summary for the template, and stored apart from it.
    const summary = { type: 'compaction', encrypted_content: packSummary('Red') };
    const joined = await ok(RESPONSES, { input: [summary, user(input(blue))], ...SHORT });
    await ok(RESPONSES, { previous_response_id: joined.id, input: 'On', ...SHORT });
    t.same(lastReading().urls, [blue.url]);

    const content = [text('Here'), { type: 'image', source: { type: 'url', url: `${listed.url}/red` } }];
    await ok('/v1/messages', { messages: [user([{ type: 'tool_result', tool_use_id: 'c', content }])], ...SHORT });
    t.same(lastReading(), { ids: await encode(asked(`Here${shown(4)}`).replace('user', 'tool')), urls: [red.url] });
  });

  await t.test('a placeholder that is typed is text', async (t) => {
    const messages = [user('What is <|image_pad|>?')];
    messages.push((await chat(messages, {}, 'typed')).choices[0].message, user([text('<|video_pad|>'), red.part]));
    const { session, sglext } = await chat(messages, {}, 'typed');
    t.equal(session.match, 'continued');
    t.same(
      sglext.prompt_token_ids.filter((id) => id >= PAD),
      Array(4).fill(PAD),
    );
    t.match(await tokenizer.decode(sglext.prompt_token_ids, true), /What is <\|image_pad\|>\?.*<\|video_pad\|>/);
  });

  await t.test('a placeholder that is sampled is kept, and never comes before an image', async (t) => {
    const forced = { forced_token_ids: [70, PAD, 71], logprobs_mode: 'raw' };
    const messages = [user('Hi')];
    const first = await chat(messages, forced, 'stray');
    messages.push(first.choices[0].message, user('On'));
    const second = await chat(messages, {}, 'stray');
    t.equal(second.session.match, 'continued', 'without images it is a token like any other');
    messages.push(second.choices[0].message, user([red.part]));
    const third = await chat(messages, {}, 'stray');
    t.equal(third.session.match, 'unknown');
    t.same(third.sglext.prompt_token_ids.filter((id) => id === PAD).length, 4);
    const [old, fresh] = (await ok('/sessions/stray/trajectories')).trajectories;
    t.equal(old.stray_image_token, first.sglext.prompt_token_ids.length + 1);
    t.equal(old.token_ids[old.stray_image_token], PAD);
    t.notHas(fresh, { stray_image_token: Number });
  });

  await t.test('placeholders and images must pair up', async (t) => {
    const generate = (text, ...image_data) => ['/generate', { text, image_data }];
    await refuses(t, ...generate(shown(1) + shown(1), red.url), 'belongs to none of its 1 images');
    await refuses(t, ...generate(shown(6), red.url), 'belongs to none');
    await refuses(t, ...generate(shown(1), red.url, red.url), 'has 2 images, but the prompt has 1');
    await refuses(t, ...generate(shown(4)), 'has the tokens of an image');
    await refuses(t, ...generate([shown(1), shown(1)], red.url), 'has 1 items for 2 prompts');
    await refuses(t, CHAT, { messages: [{ role: 'system', content: [red.part] }] }, 'does not show images');
    await refuses(t, CHAT, { messages: [{ role: 'assistant', content: [red.part] }] }, 'cannot have an image');
    await refuses(t, CHAT, { messages: [user([red.part])], truncate_prompt_tokens: 5 }, 'cannot cut');
    await refuses(t, CHAT, { messages: [user([red.part])], mm_processor_kwargs: { max_pixels: 9 } }, 'not supported');
    await refusesParts(t, [{ type: 'image_url', image_url: { url: red.url, detail: 'low' } }], 'detail');
    await refusesParts(t, [{ type: 'input_audio' }], 'input_audio content is not supported');
  });

  await t.test('URLs are fetched only from listed hosts', async (t) => {
    await chat([user([urlPart(`${listed.url}/moved`)])]);
    t.same(lastReading().urls, [red.url], 'and the engine never sees one');
    for (const [url, message] of [
      [`${unlisted.url}/red`, '--allowed-media-domains does not list'],
      [`${listed.url}/away`, 'is redirected to a URL on'],
      [
        `${listed.url.replace('//', `//${new URL(listed.url).host}@`).replace(/\d+$/, new URL(unlisted.url).port)}`,
        'not plain',
      ],
      [`${listed.url}/data`, 'not plain http'],
      [`${listed.url}/loop`, 'more than 3 times'],
      [`${listed.url}/gone`, /\(HTTP 404\)$/],
      [`${listed.url}/huge`, 'limit of 20971520 bytes'],
      [`file://${model}/config.json`, 'not plain http'],
      [`${model}/config.json`, 'not read by path'],
    ]) {
      await refusesParts(t, [urlPart(url)], message);
    }
    t.same(fetched, []);
  });

  await t.test('formats, and transparency', async (t) => {
    for (const format of ['jpeg', 'webp', 'gif']) {
      const image = await picture(56, 56, 'red', { format });
      await chat([user([urlPart(`data:image/png;base64,${image.base64.replace(/.{76}/g, '$&\r\n')}`)])]);
      t.same(lastReading().urls, [image.url], format);
    }
    const opaque = await picture(56, 56, '#ff0000ff', { channels: 4 });
    await chat([user([opaque.part, (await picture(56, 56, '#00000000', { channels: 4 })).part])]);
    const [kept, filled] = lastReading().urls;
    t.equal(kept, opaque.url);
    t.same(
      await sharp(Buffer.from(filled.split(',')[1], 'base64'))
        .raw()
        .toBuffer(),
      Buffer.alloc(56 * 56 * 3, 255),
    );
    const svg = Buffer.from('<svg xmlns="http://www.w3.org/2000/svg" width="56" height="56"/>');
    for (const bytes of [svg, red.bytes.subarray(0, 20)])
      await refusesParts(t, [red.part, imageOf(bytes).part], 'image 2 is damaged');
    await refusesParts(t, [urlPart('data:image/png;base64,')], 'is empty');
  });

  await t.test('limits', async (t) => {
    /** A JPEG's header, which has no checksum, with another size. */
    const claiming = async (width, height) => {
      const { bytes } = await picture(8, 8, 'red', { format: 'jpeg' });
      const frame = bytes.indexOf(Buffer.from([0xff, 0xc0]));
      bytes.writeUInt16BE(height, frame + 5);
      bytes.writeUInt16BE(width, frame + 7);
      return imageOf(bytes).part;
    };
    await refusesParts(t, Array(257).fill(red.part), 'has 257 images; the limit is 256');
    await refusesParts(t, [await claiming(8193, 8192)], '8193 × 8192 pixels; the limit is 67108864');
    await refusesParts(t, Array(9).fill(await claiming(8192, 8192)), 'limit of 536870912 pixels in all');
    await refusesParts(t, [await claiming(2010, 10)], 'over 200 times');
    await refusesParts(t, [await claiming(1000, 1000)], 'maximum context length');
    const padded = (bytes) => imageOf(Buffer.concat([red.bytes, randomBytes(bytes - red.bytes.length)])).part;
    await refusesParts(t, [padded((20 << 20) + 1)], 'bytes; the limit is 20971520');
    await refuses(t, `/sessions/full${CHAT}`, { messages: [user([padded(1 << 20)])] }, /./, 413);
  });

  await t.test('an update cannot change how images are sized', async (t) => {
    const folder = checkpoint({ config: VISION_CONFIG });
    writeFileSync(join(folder, 'processor_config.json'), '{"image_processor": {"max_pixels": 200000}}');
    t.match(await update('1', folder), { status: 400, text: 'gives other tokens for an image' });
  });
});

t.test('images that no body holds wait for room, and give it back', async (t) => {
  const downloads = [];
  const host = await loopbackServer(t, (_request, response) => downloads.push(response));
  const flags = { allowedMediaDomains: [new URL(host.url).host], bodyBudgetMib: 1, uploadTimeout: 0.1 };
  const { ok, call, chat } = await visionFleet(t, ['vllm'], flags);
  const { id } = await ok(RESPONSES, { input: [user([{ type: 'input_image', image_url: red.url }])], ...SHORT });
  const byUrl = (count = 1) => call(CHAT, { messages: [user(Array(count).fill(urlPart(host.url)))], ...SHORT });
  const fromStore = () => call(RESPONSES, { previous_response_id: id, input: 'On', ...SHORT });

  const first = byUrl(3);
  await until(() => downloads.length === 3);
  for (const refused of await Promise.all([byUrl(), fromStore()])) {
    t.has(refused, { status: 429, body: { error: { code: 'body_budget_full' } } });
  }
  t.equal(downloads.length, 3);
  await chat([user([red.part])]);
  for (const download of downloads.splice(0)) download.end(red.bytes);
  t.equal((await first).status, 200);

  const broken = byUrl(3);
  await until(() => downloads.length === 3);
  for (const download of downloads.splice(0)) download.end('no image');
  t.equal((await broken).status, 400);
  t.equal((await fromStore()).status, 200);
  const both = call(RESPONSES, {
    previous_response_id: id,
    input: [user([{ type: 'input_image', image_url: host.url }])],
    ...SHORT,
  });
  await until(() => downloads.length === 1);
  downloads[0].end(blue.bytes);
  t.equal((await both).status, 200);
});

t.test("Tokenwire's own engine refuses images by name, and is passed over for them", async (t) => {
  const facts = await readModelFacts(model);
  const backend = scriptedBackend({ precision: 'float32' });
  const { server } = await serveBackend(t, backend, { description: describeModel('tiny', facts, backend, [], {}) });
  const { call, chat, workers, gateway } = await visionFleet(t, ['vllm']);
  gateway.pool.setWorkers([workers[0].address, `127.0.0.1:${server.port}`]);
  await until(() => gateway.pool.roster.workers().length === 2, { interval: 2 });
  for (let at = 0; at < 8; at++) await chat([user([red.part, text(`${at}`)])]);
  await workers[0].stop();
  const { status, body } = await call(CHAT, { messages: [user([red.part])], max_tokens: 1 });
  t.match([status, body.error.message, backend.attempts.length], [400, /images need a worker with --engine vllm/, 0]);
});

t.test('a text model refuses images by name', async (t) => {
  const { call } = await scriptedGateway(t);
  const { status, body } = await call(CHAT, { messages: [user([red.part])] });
  t.match([status, body.error.message], [400, /has an image.*\(llama\).*vLLM or SGLang/]);
});
