import { join } from 'node:path';
import { chromium } from 'playwright-core';
import t from 'tap';
import { httpClient } from '../../../support/http-client.js';
import { startServe } from '../../../support/processes.js';
import { findProgram, needs } from '../../../support/programs.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const MARKUP = '<b id="injected">bold</b> &amp;';

t.test('the page at /ui', needs('chromium'), async (t) => {
  const root = temporaryFolder();
  const folders = ['--weights-root', root, '--checkpoint-dir', temporaryFolder()];
  const server = await startServe(['--model', tinyCheckpoint(), '--api-key', 'key', ...folders]);
  t.teardown(() => server.stop());
  const browser = await chromium.launch({ executablePath: findProgram('chromium') });
  t.teardown(() => browser.close());
  const call = httpClient(server.url, 'key').ok;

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

  const page = await browser.newPage();
  page.setDefaultTimeout(60_000);
  const [problems, origins] = [[], new Set()];
  page.on('pageerror', (error) => problems.push(error.message));
  page.on(
    'console',
    (message) => /Failed to load resource.* 40[14]/.test(message.text()) || problems.push(message.text()),
  );
  page.on('request', (request) => origins.add(new URL(request.url()).origin));
  const enter = async (label, text) => {
    await page.getByLabel(label).fill(text);
    await page.keyboard.press('Enter');
  };
  const texts = (selector) => page.locator(selector).allTextContents();

  await t.test('shows nothing without the key', async (t) => {
    const reply = await page.goto(`${server.url}/ui/#session=demo`);
    t.match(reply.headers()['content-security-policy'], "default-src 'none'");
    await page.locator('#session-note', { hasText: 'Enter an API key' }).waitFor();
    await enter('API key', 'wrong');
    await page.locator('#workers-note', { hasText: 'refused this key' }).waitFor();
    t.equal(await page.locator('td, .token').count(), 0);
  });

  await t.test('shows the workers and the tree, with markup as text', async (t) => {
    await enter('API key', ' key ');
    await page.getByText('3 turns · 2 trajectories').waitFor();
    await page.getByText('1 worker · 0 running').waitFor();
    t.match(await texts('#workers td'), [/^127.0.0.1:\d+$/, 'serving', 'cpu', '<i>2</i>', /^0 \/ \d+$/, '0']);
    t.same(await texts('.branch h3'), ['Turn 2', 'Turn 2']);
    t.equal((await texts('#tree > .column > .turn .sampled')).join(''), `${MARKUP}<|im_end|>`);
    t.match((await texts('.given')).join(''), MARKUP);
    t.match((await texts('.given')).join('|'), '|·|·|·|🦊|', 'a character of four tokens');
    t.equal(await page.locator('b, i').count(), 0);
  });

  await t.test('describes and shades each token as the export does', async (t) => {
    const { token_ids, logprobs } = trajectories.at(-1);
    await page.locator('.token').last().hover();
    const facts = `ID ${token_ids.at(-1)} · position ${token_ids.length - 1} · loss mask 1 · logprob ${logprobs.at(-1).toFixed(4)}`;
    t.match(await page.locator('#token-detail').textContent(), facts);
    const trained = trajectories.flatMap((trajectory) => trajectory.loss_mask).filter(Boolean).length;
    t.equal(await page.locator('.token.sampled:not(.forced)').count(), trained);

    const colours = async (shading, selector = '.token.sampled') => {
      await page.getByLabel(shading, { exact: true }).check();
      const all = await page
        .locator(selector)
        .evaluateAll((nodes) => nodes.map((node) => getComputedStyle(node).backgroundColor));
      return [...new Set(all)];
    };
    const [unlikely, ...others] = await colours('Logprob');
    t.same([unlikely], await colours('Logprob', '.for-logprob span:last-child'), 'forced tokens are under 1%');
    t.ok(others.length > 0, 'nearly greedy ones are not');
    t.same(await colours('Loss mask', '.forced'), await colours('Loss mask', '.token.given'));
    t.equal((await colours('Loss mask', '.token')).length, 2);
    t.same(await colours('Weight version'), await colours('Weight version', '.for-version span'));
    t.equal((await colours('Weight version')).length, 2);
  });

  await t.test('follows the fleet, and says what went wrong', async (t) => {
    await call('/pause_generation', { mode: 'abort' });
    await page.getByText('paused (abort)').waitFor();
    await enter('Session ID', 'unknown');
    await page.locator('#session-note.problem').waitFor();
    t.equal(await page.locator('#tree').isVisible(), false);
    t.same(problems, []);
    t.same([...origins], [server.url]);
    await server.stop();
    await page.getByText('The gateway does not answer.').waitFor();
  });
});
