import { pino } from 'pino';
import t from 'tap';
import { sessionKey } from '#gateway/conversations/sessions/session-format.js';
import { writeSettings } from '#gateway/conversations/sessions/session-state.js';
import { startGateway } from '#gateway/gateway.js';
import { openStore } from '#gateway/resources/store/open-store.js';
import { openPage } from '../../../support/browser.js';
import { CHAT, httpClient, user } from '../../../support/http-client.js';
import { mockWorker } from '../../../support/pool.js';
import { freePort, until } from '../../../support/processes.js';
import { needs } from '../../../support/programs.js';
import { needsRedis, startRedis } from '../../../support/redis.js';
import { byteIds, EOS, saying } from '../../../support/scripted-gateway.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const logger = pino({ level: 'silent' });
const GREETING = '你好，世界\nHi';
const range = (length) => [...Array(length).keys()];

/**
 * 25 steps of 50 groups of 8, under the same 50 names. In step S, the first 16 S episodes earn 1 and the others 0, so its
 * mean is S / 25. They have a version and no turns, which would take a minute to play.
 */
async function fillStore(redis) {
  const store = openStore({ redis }, logger);
  for (const step of range(25)) {
    const writes = range(400).map(async (at) => {
      const key = sessionKey(`run/step-${step}/${at}`);
      await writeSettings(store, key, { group: `task-${at % 50}`, reward: Number(at < 16 * step), closed: true });
      await store.append(key, new Map([['versions', JSON.stringify([{ version: `${step}` }])]]));
    });
    await Promise.all(writes);
  }
  await store.close();
}

t.test('the page serves a run of 10,000 sessions', { ...needsRedis, ...needs('chromium') }, async (t) => {
  const redis = await startRedis();
  await fillStore(redis.url);
  // The teacher has other IDs for its words, so the student's tokenizer would garble them.
  const script = saying([...byteIds(GREETING), EOS]);
  const folder = tinyCheckpoint({ tokenizer: { style: 'sentencepiece' } });
  const student = await mockWorker(t, { script });
  const teacher = await mockWorker(t, { script, folder, describe: { pool: 'teacher', fingerprint: 'teacher' } });
  const options = { port: await freePort(), redis: redis.url, worker: [student.address, `teacher=${teacher.address}`] };
  let gateway = await startGateway(options, logger);
  t.teardown(() => gateway.close().then(redis.stop));
  await gateway.modelLoaded;
  const { ok, send, url } = httpClient(`http://127.0.0.1:${options.port}`);
  const at = (id) => `/sessions/${encodeURIComponent(id)}`;
  const patch = (id, body) => ok(at(id), body, { method: 'PATCH' });
  const chat = (id, messages, fields) => ok(at(id) + CHAT, { messages, ...fields });

  const { page, problems, texts, shows, enter } = await openPage(t, { viewport: { width: 1920, height: 700 } });
  const open = (fields) => page.goto(`${url}/ui#${new URLSearchParams(fields)}`);
  const row = (index) => texts(`#list tbody tr:nth-child(${index + 1}) td`);

  await t.test('plots every version, and lists a page of groups', async (t) => {
    await open({});
    await shows('#list-note', '50 of 1,250 groups');
    await shows('#plot-note', '10,000 rewarded episodes · mean 0.48 · 25 versions');
    await page.getByRole('slider').press('ArrowLeft');
    t.same(await texts('#plot-readout'), ['Version 23 · policy: mean 0.92 of 400 episodes, 0 to 1']);
    const heights = await page.locator('#plot circle').evaluateAll((dots) => dots.map((dot) => dot.cy.baseVal.value));
    const rises = heights.map((y) => Math.round((24 * (heights[0] - y)) / (heights[0] - heights[24])));
    t.same(rises, range(25));
    t.ok((await page.locator('body *').count()) < 2000, 'what is drawn does not grow with the run');
    t.same(await texts('#workers td:first-child'), ['default', 'teacher']);
  });

  await t.test('sums up a step, in any order', async (t) => {
    await enter('Prefix', 'run/step-10/');
    await shows('#plot-note', '400 rewarded episodes · mean 0.4 ·');
    await page.getByRole('link', { name: 'Mean reward' }).click();
    await shows('th', 'Mean reward ↓');
    // Episodes 0 to 159 earn 1: four each of the first ten tasks, and three of the others.
    t.same(await texts('#list .figure'), [...Array(10).fill('0.5'), ...Array(40).fill('0.375')]);
    const { groups } = await ok('/groups?prefix=run/step-10/&order=-reward');
    t.same((await row(0)).slice(0, 7), ['task-9', '8 / 8', '0.5', '01', '10', `${groups[0].staleness}`, 'finished']);

    await page.getByRole('link', { name: 'Sessions' }).click();
    await shows('#list-note', '50 of 400 sessions');
    for (const _ of range(3)) {
      const [first] = await row(0);
      await page.getByRole('link', { name: 'Next page' }).click();
      await page.getByTitle(first, { exact: true }).waitFor({ state: 'detached' });
    }
    t.same(await texts('#list .figure'), [...Array(10).fill('1'), ...Array(40).fill('0')]);
  });

  await t.test("a group's link has all of its episodes, and none of another step", async (t) => {
    await open({ order: 'id', prefix: 'run/step-1' });
    await shows('#list-note', '50 of 550 groups');
    await page.getByRole('link', { name: 'task-0', exact: true }).click();
    await shows('#session-note', '8 episodes · mean reward 0.125');
    t.same(
      await texts('.head .name'),
      range(8).map((index) => `run/step-1/${50 * index}`),
    );
    const last = await page.locator('.episode').last().boundingBox();
    t.ok(last.x + last.width <= 1920, 'eight fit');

    await send(at('run/step-1/50'), undefined, { method: 'DELETE' });
    await shows('#session-note', '7 episodes · 1 gone');
    await page.reload();
    await shows('#session-note', '7 episodes · mean reward 0.143');

    await open({ group: 'task-0', prefix: 'run/', sort: 'reward' });
    await shows('#session-note', /^199 episodes .* showing 1 to 16/);
    t.same(new Set(await texts('.reward')), new Set(['reward 1']));
  });

  await t.test('follows an episode as it is played and judged', async (t) => {
    await open({ session: 'live' });
    await shows('.episode', 'no such session');
    const first = await chat('live', [user('Hi')], { forced_token_ids: byteIds('你') });
    await shows('#session-note', '1 turn · 1 trajectory · 16 sampled tokens · 3 forced');
    t.equal((await texts('.token:not(.given)')).join(''), `${GREETING}<|im_end|>`);
    await page.getByText('Settings').click();

    const changed = { role: 'assistant', content: GREETING.replace('\n', '\r\n') };
    const second = await chat('live', [user('Hi'), changed, user('On')]);
    const [[one], [two]] = [first, second].map(({ session }) => session.turns);
    const judged = {
      reward: 2 / 3,
      rewards: { '<b>': 0.1 + 0.2 },
      turn_rewards: { [two]: -1 },
      untrained_turns: [one],
    };
    await patch('live', `{"metadata": {"task": 9007199254740993}, ${JSON.stringify(judged).slice(1)}`);
    for (const _ of range(12)) await send(at('live') + CHAT, { messages: 'none' });
    await shows('.errors', '12 errors');
    t.equal((await texts('.errors pre'))[0].split('\n\n').length, 12);
    t.same(await texts('.reward, .episode > .badges .badge'), ['reward 0.667', '<b> 0.3']);
    t.same(await texts('.turn .badge'), ['stop', 'untrained', 'stop', 'loose match', 'reward -1']);
    t.match(await texts('.about pre'), ['"task": 9007199254740993']);
    t.ok(await page.locator('.turn pre').first().isVisible(), 'what the reader opened stays open');
    await page.locator('.token.sampled').nth(2).click();
    t.match(await texts('#token-detail'), ['"好"']);
    t.match(await texts('#token-detail'), ['loss mask 0 (untrained turn)']);

    await page.locator('#tree').evaluate((tree) => tree.scrollTo(0, tree.scrollHeight));
    const [head, tree] = await Promise.all(['.head', '#tree'].map((each) => page.locator(each).boundingBox()));
    t.ok(head.y >= tree.y && (await page.locator('#tree').evaluate((node) => node.scrollTop)) > 0, 'the name stays');
  });

  await t.test('a link keeps the shading and the token, also on a phone', async (t) => {
    await page.getByLabel('Loss mask').check();
    await page.locator('.token.sampled').last().click();
    const [detail] = await texts('#token-detail');
    await page.mouse.move(0, 0);
    await page.setViewportSize({ width: 375, height: 667 });
    await page.reload();
    await shows('#token-detail', detail);
    t.ok(await page.getByLabel('Loss mask').isChecked());
    const cut = (node) => node.scrollWidth > node.clientWidth || node.getBoundingClientRect().bottom > innerHeight;
    t.equal(await page.locator('#token-detail').evaluate(cut), false);
    await page.setViewportSize({ width: 1280, height: 700 });
  });

  await t.test("reads a teacher's turn with the teacher's tokenizer", async (t) => {
    await chat('taught', [user('the weather')], { model: 'teacher' });
    await open({ session: 'taught' });
    await shows('.facts', 'version default of teacher');
    t.match((await texts('.given')).join(''), 'the weather');
  });

  await t.test('none of that was an export', async (t) => {
    const marks = () => redis.call('KEYS', '*:exported');
    t.same(await marks(), []);
    await ok(`${at('taught')}/trajectories`);
    t.ok(await until(async () => (await marks()).length === 1));
  });

  await t.test('takes any ID', async (t) => {
    const long = `odd/${'x'.repeat(160)}7`;
    await patch(long, { reward: 1 });
    const store = openStore({ redis: redis.url }, logger);
    await writeSettings(store, sessionKey('.'), { reward: 5 });
    await store.close();
    await enter('Session ID', '.');
    await shows('.head', /^\.reward 5open$/);
    await open({ prefix: 'odd/' });
    await shows('#list-note', '1 session');
    t.equal(await page.locator('#list').evaluate((node) => node.scrollWidth - node.clientWidth), 0);
  });

  await t.test('says that it has lost the gateway, and catches up after a restart', async (t) => {
    await open({ prefix: 'run/', order: '-updated' });
    await shows('#list-note', '50 of 1,250 groups');
    await shows('#light', 'Live');
    await gateway.close();
    await shows('#outage', /The gateway does not answer. What you see is from \d\d:\d\d:\d\d/);
    t.same(await texts('#light'), ['Connection lost']);
    t.equal(await page.locator('#list tbody tr:visible').count(), 50);

    gateway = await startGateway(options, logger);
    await patch('run/step-25/0', { group: 'task-0', reward: 3 });
    await shows('#list-note', '50 of 1,251 groups');
    t.same((await row(0)).slice(0, 3), ['task-0run/step-25/', '0 / 1', '3']);
    await shows('#light', 'Live');
    t.same(await texts('#outage'), ['']);
    t.same(problems, []);
  });
});
