import { join } from 'node:path';
import t from 'tap';
import { openPage } from '../../../support/browser.js';
import { engineFleet } from '../../../support/engine-fleet.js';
import { httpClient } from '../../../support/http-client.js';
import { showImages } from '../../../support/mock-engine-images.js';
import { freePort, startGateway, startWorker } from '../../../support/processes.js';
import { needs } from '../../../support/programs.js';
import { tinyAdapter } from '../../../support/tiny-adapter.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';
import { picture, visionModel } from '../../../support/vision-model.js';

const MARKUP = '<b id="injected">bold</b> &amp;';

t.test('the page at /ui', needs('chromium'), async (t) => {
  const root = temporaryFolder();
  const folders = ['--weights-root', root, '--checkpoint-dir', temporaryFolder()];
  const model = tinyCheckpoint();
  const worker = await startWorker(['--model', model, '--threads', 1, '--enable-lora', ...folders.slice(2)]);
  const flags = [
    '--worker',
    worker.address,
    '--api-key',
    'key',
    '--admin-key',
    'admin',
    '--port',
    await freePort(),
    ...folders,
  ];
  let server = await startGateway(flags);
  t.teardown(() => Promise.all([server.stop(), worker.stop()]));
  const call = httpClient(server.url, 'admin').ok;

  // One turn whose output is markup, then two replies to it under weights whose label is markup too.
  const chat = (messages, fields) => call('/sessions/demo/v1/chat/completions', { messages, max_tokens: 6, ...fields });
  const { tokens } = await call('/tokenize', { prompt: `${MARKUP}<|im_end|>`, add_special_tokens: false });
  const question = { role: 'user', content: MARKUP };
  const first = await chat([question], { forced_token_ids: tokens, max_tokens: tokens.length });
  const model_path = tinyCheckpoint({ seed: 2, folder: join(root, 'step') });
  await call('/update_weights_from_disk', { model_path, weight_version: '<i>2</i>' });
  for (const content of ['one', '🦊']) {
    await chat([question, first.choices[0].message, { role: 'user', content }], {
      temperature: 0.02,
      ignore_eos: true,
      seed: 1,
    });
  }
  const { trajectories } = await call('/sessions/demo/trajectories');

  const { page, problems, origins, texts, shows, enter } = await openPage(t);

  await t.test('shows nothing without the key', async (t) => {
    const reply = await page.goto(`${server.url}/ui/#session=demo`);
    t.match(reply.headers()['content-security-policy'], "default-src 'none'");
    await page.locator('#session-note', { hasText: 'Enter the admin key' }).waitFor();
    await enter('Key', 'clé🔑');
    await shows('#session-note', 'not ASCII');
    await enter('Key', 'wrong');
    await shows('#session-note', 'refused this key');
    t.equal(await page.locator('td, .token').count(), 0);
    t.equal((await httpClient(server.url, 'key').send('/ui/turns?session=demo')).status, 403);
  });

  await t.test('shows the workers and the tree, with markup as text', async (t) => {
    await enter('Key', 'key');
    await shows('#session-note', 'needs the admin key');
    await page.getByRole('link', { name: 'Run' }).click();
    await shows('#list-note', 'needs the admin key');
    await shows('#light', 'Needs a key');
    await page.getByText('1 worker · 0 running').waitFor();
    t.match(await texts('#workers td'), [
      /^127.0.0.1:\d+$/,
      'serving',
      'cpu',
      '<i>2</i>',
      /^0 \/ \d+$/,
      '0',
      '0%',
      '0',
    ]);
    await enter('Key', ' admin ');
    await page.getByRole('link', { name: 'demo' }).click();
    await shows('#session-note', `3 turns · 2 trajectories · 12 sampled tokens · ${tokens.length} forced`);
    t.same(await texts('.branch h3'), ['Turn 2', 'Turn 2']);
    t.equal((await texts('.episode > .column > .turn .forced')).join(''), `${MARKUP}<|im_end|>`);
    t.match((await texts('.given')).join(''), MARKUP);
    t.match((await texts('.given')).join('|'), '||||🦊|', 'a character of four tokens');
    t.equal(await page.locator('b, i').count(), 0);
  });

  await t.test('describes and shades each token as the export does', async (t) => {
    const { token_ids, logprobs } = trajectories.at(-1);
    await page.locator('.token').last().hover();
    const facts = `ID ${token_ids.at(-1)} · position ${token_ids.length - 1} · loss mask 1 · logprob ${logprobs.at(-1).toFixed(4)}`;
    t.match(await page.locator('#token-detail').textContent(), facts);
    const trained = trajectories.flatMap((trajectory) => trajectory.loss_mask).filter(Boolean).length;
    t.equal(await page.locator('.token.sampled').count(), trained);

    const colours = async (shading, selector = '.token:not(.given)') => {
      await page.getByLabel(shading, { exact: true }).check();
      const all = await page
        .locator(selector)
        .evaluateAll((nodes) => nodes.map((node) => getComputedStyle(node).backgroundColor));
      return [...new Set(all)];
    };
    const [unlikely, ...others] = await colours('Logprob');
    t.same([unlikely], await colours('Logprob', '.for-logprob .shade-4'), 'forced tokens are under 1%');
    t.ok(others.length > 0, 'nearly greedy ones are not');
    t.same(await colours('Loss mask', '.token.forced'), await colours('Loss mask', '.token.given'));
    t.equal((await colours('Loss mask', '.token')).length, 2);
    t.same(await colours('Weight version'), await colours('Weight version', '.for-version span'));
    t.equal((await colours('Weight version')).length, 2);
  });

  await t.test('lists sessions, and puts a group side by side', async (t) => {
    const lora_path = tinyAdapter(model, { folder: join(root, 'adapter') }).folder;
    await call('/load_lora_adapter', { lora_name: '<i>a</i>', lora_path });
    for (const [id, group, reward] of [
      ['s/a', MARKUP, 1],
      ['s/b', MARKUP, 0],
      ['s/c', 'other', 0.5],
    ]) {
      const url = `/sessions/${encodeURIComponent(id)}`;
      const messages = [question, { role: 'assistant', content: 'made up' }, question];
      await call(
        `${url}/v1/chat/completions`,
        `{"model": "<i>a</i>", "max_tokens": 9, "seed": 9007199254740993, "messages": ${JSON.stringify(messages)}}`,
      );
      await call(url, { group, reward, closed: true }, { method: 'PATCH' });
    }
    await page.goto(`${server.url}/ui#prefix=s/&list=sessions&order=id`);
    await shows('#list-note', '3 sessions');
    t.same((await texts('#list td')).slice(0, 5), ['s/a', '1', MARKUP, '1', 'closed']);
    await shows('#variants', 'adapter <i>a</i> · version 1');
    await shows('#plot-legend', 'adapter <i>a</i>');

    const slow = await new Promise((resolve) => {
      page
        .route(/turns\?session=s%2Fb/, resolve, { times: 1 })
        .then(() => page.getByRole('link', { name: MARKUP }).first().click());
    });
    t.same([await texts('#session-note'), await page.locator('#tree').isVisible()], [['Loading…'], false]);
    await slow.continue();
    await page.getByText('2 turns · 2 trajectories').waitFor();
    const [left, right] = await Promise.all([0, 1].map((at) => page.locator('.episode').nth(at).boundingBox()));
    t.ok(left.y === right.y && left.x + left.width <= right.x);
    t.match((await texts('.episode')).join(), /reward 1.*unknown history.*9007199254740993.*reward 0/s);
    t.equal(await page.locator('b, i').count(), 0);
  });

  await t.test('finds the least likely token, and moves by keyboard', async (t) => {
    await enter('Session ID', 's/a');
    await page.getByText('1 turn · 1 trajectory').waitFor();
    const [{ logprobs }] = (await call('/sessions/s%2Fa/trajectories')).trajectories;
    const least = logprobs.indexOf(Math.min(...logprobs));
    await page.getByRole('button', { name: 'Least likely' }).press('Enter');
    t.match(await texts('#token-detail'), [`position ${least} `]);
    await page.keyboard.press('ArrowLeft');
    t.match(await texts('#token-detail'), [`position ${least - 1} `]);
  });

  await t.test("reads a snapshot's turn after the snapshot is deleted", async (t) => {
    await call('/snapshots', { name: 'eval' });
    const fields = { model: 'eval', messages: [question], forced_token_ids: tokens, max_tokens: tokens.length };
    await call('/sessions/frozen/v1/chat/completions', fields);
    await call('/snapshots/eval', undefined, { method: 'DELETE' });
    await enter('Session ID', 'frozen');
    await shows('.facts', 'version <i>2</i> of eval');
    t.equal((await texts('.token.forced')).join(''), `${MARKUP}<|im_end|>`);
  });

  await t.test('opens a session of 2,048 turns', async (t) => {
    for (const content of 'ab')
      await call('/sessions/wide/v1/chat/completions', {
        messages: [{ role: 'user', content }],
        n: 1024,
        max_tokens: 1,
      });
    await enter('Session ID', 'wide');
    await page.locator('#session-note', { hasText: '2,048 turns' }).waitFor();
    t.equal(await page.locator('.token.sampled').count(), 2048);
  });

  await t.test('follows the fleet, says what went wrong, and recovers', async (t) => {
    await enter('Session ID', 'unknown');
    await shows('.episode', 'There is no such session');
    await page.getByRole('link', { name: 'Run' }).click();
    await call('/pause_generation', { mode: 'abort' });
    await page.locator('#workers .badge.warning', { hasText: 'paused (abort)' }).waitFor();
    await worker.stop();
    call('/v1/completions', { prompt: [1] }).catch(() => {});
    await page.getByText('0 running · 1 queued · none is serving').waitFor();

    server.child.kill('SIGSTOP');
    await shows('#outage', 'does not answer');
    await server.stop();
    await enter('Prefix', '');
    await page.locator('#list-note', { hasText: 'does not answer' }).waitFor();
    server = await startGateway(flags);
    await page.getByText('0 sessions').waitFor();
    for (const path of ['/', '/v1', '/v1/']) t.equal((await page.goto(server.url + path)).url(), `${server.url}/ui`);
    t.same(problems, []);
    t.same([...origins], [server.url]);
  });

  await t.test('shows an image in the place of its tokens', async (t) => {
    const { folder, ids } = visionModel();
    const { ok, url, engines } = await engineFleet(t, ['vllm'], { model: folder });
    showImages(engines[0], ids['<|image_pad|>']);
    const messages = [{ role: 'user', content: [(await picture(84, 56)).part] }];
    const { usage } = await ok('/sessions/seen/v1/chat/completions', { messages, max_tokens: 2 });
    await page.goto(`${url}/ui#session=seen`);
    const image = page.locator('.token img');
    t.match(await image.getAttribute('alt'), '84 × 56 · 6 tokens');
    const [{ start }] = (await ok('/sessions/seen/trajectories')).trajectories[0].images;
    t.same(await texts('figcaption'), [`positions ${start} to ${start + 5}`]);
    t.equal(await image.evaluate((node) => node.decode().then(() => node.naturalWidth)), 84);
    t.equal(await page.locator('span.token').count(), usage.total_tokens - 6);
    await page.locator('.token.sampled').first().hover();
    await page.getByText(`position ${usage.prompt_tokens} ·`).waitFor();
    t.same(problems, []);
  });
});
