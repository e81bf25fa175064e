// Finished groups and a run's listings, in memory and through two gateways on one Redis.
import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import t from 'tap';
import { GroupQueue } from '#gateway/conversations/groups/group-queue.js';
import { CHAT, RESPONSES, user } from '../../support/http-client.js';
import { until } from '../../support/processes.js';
import { needsRedis, startRedis } from '../../support/redis.js';
import { byteIds, EOS, saying, scriptedGateway } from '../../support/scripted-gateway.js';

const at = (id) => `/sessions/${encodeURIComponent(id)}`;
const hi = { messages: [user('Hi')], max_tokens: 4 };
const range = (length) => [...Array(length).keys()];
const names = (groups) => groups.map(({ group }) => group);
const leaseOf = ({ lease, sessions }) => ({ lease, sessions: sessions.map(({ id }) => id) });

async function take(gateway, body, options) {
  const response = await gateway.send('/trajectories/take', { group_size: 2, groups: 100, ...body }, options);
  const text = await response.text();
  if (response.status !== 200) throw new Error(text);
  const groups = text.split('\n').flatMap((line) => (line ? JSON.parse(line) : []));
  return { groups, stale: Number(response.headers.get('x-stale-groups')) };
}

async function cases(t, a, b) {
  const patch = (id, body) => a.ok(at(id), body, { method: 'PATCH' });
  const finish = (id, group, reward = 1) => patch(id, { group, reward, closed: true });
  const pair = async (prefix, group) => {
    for (const episode of [0, 1]) await finish(`${prefix}${group}/${episode}`, group, episode);
  };
  const say = (version) => a.say([...byteIds('ok'), EOS], { versionAt: () => version });
  const taken = async (gateway, body) => names((await take(gateway, body)).groups);
  say();

  await t.test('a group is taken once all of it is closed and rewarded, oldest first', async (t) => {
    await patch('t/old/0', { group: 'old' });
    await a.ok(at('t/old/0') + CHAT, hi);
    await finish('t/old/1', 'old');
    await patch('t/unrewarded/0', { group: 'unrewarded', closed: true, rewards: { part: 1 } });
    await finish('t/unrewarded/1', 'unrewarded');
    await finish('t/short/0', 'short');
    await finish('u/short/1', 'short');
    t.strictSame(await taken(b, { prefix: 't/' }), []);
    await finish('t/7/0', 7, 0);
    await finish('t/7/1', '7');
    await finish('t/old/0', 'old', 0.5);
    const { groups } = await take(b, { prefix: 't/' });
    t.strictSame(names(groups), ['old', 7]);
    t.strictSame(groups[0].sessions[0], await a.ok(`${at('t/old/0')}/trajectories?peek=true`));
    t.strictSame([await taken(a, { prefix: 't/' }), await taken(a, { prefix: 't/o' })], [[], []], 'under any prefix');
    t.strictSame(await a.ok('/trajectories/delete', leaseOf(groups[0])), { deleted: 2 });
    t.strictSame(await b.ok('/trajectories/delete', leaseOf(groups[0])), { deleted: 0 }, 'which is safe to repeat');
  });

  await t.test('racing takers share the groups out, and lose none', async (t) => {
    const play = Promise.all(range(40).map((group) => pair('race/', group)));
    const seen = [];
    const taker = async (gateway, groups) => {
      while (seen.length < 40) seen.push(...(await taken(gateway, { prefix: 'race/', groups, wait: 0.05 })));
    };
    await Promise.all([play, taker(a, 1), taker(b, 3), taker(a, 7), taker(b, 2)]);
    t.strictSame(
      seen.toSorted((x, y) => x - y),
      range(40),
    );
  });

  await t.test('a group comes back after its lease, and its first taker then has no say', async (t) => {
    await pair('lease/', 'g');
    const [first] = (await take(a, { prefix: 'lease/', lease_seconds: 0.1 })).groups;
    const [second] = (await take(b, { prefix: 'lease/', groups: 1, wait: 20 })).groups;
    t.strictSame(leaseOf(second).sessions, leaseOf(first).sessions);
    for (const route of ['renew', 'delete'])
      t.match(await a.call(`/trajectories/${route}`, leaseOf(first)), { status: 409, text: /lease_lost/ });
    await a.ok('/trajectories/renew', { ...leaseOf(second), lease_seconds: 0 });
    t.strictSame(await taken(b, { prefix: 'lease/' }), ['g'], 'given back');
  });

  await t.test('a renewal still reaches the other groups when one session is gone', async (t) => {
    for (const group of ['kept', 'broken']) await pair('renew/', group);
    const { groups } = await take(a, { prefix: 'renew/' });
    const all = { lease: groups[0].lease, sessions: groups.flatMap((group) => leaseOf(group).sessions) };
    await a.ok(at('renew/broken/0'), undefined, { method: 'DELETE' });
    t.match(await a.call('/trajectories/renew', { ...all, lease_seconds: 0 }), { status: 409, text: /lease_lost/ });
    t.strictSame(await taken(b, { prefix: 'renew/' }), ['kept']);
  });

  await t.test('a taker that hangs up while it waits holds nothing', async (t) => {
    await pair('gone/', 'g');
    await t.rejects(take(a, { prefix: 'gone/', groups: 2, wait: 60 }, { signal: AbortSignal.timeout(100) }));
    t.strictSame(await taken(b, { prefix: 'gone/', groups: 1, wait: 20 }), ['g']);
  });

  await t.test('a closed episode is not taken before its last turn is stored', async (t) => {
    let release;
    a.play(async (call) => {
      await new Promise((resolve) => {
        release = resolve;
      });
      await saying([EOS])(call);
    });
    const turn = a.call(at('last/0') + CHAT, hi);
    await until(() => release);
    const closing = patch('last/0', { reward: 1, closed: true });
    const taking = take(b, { prefix: 'last/', group_size: 1, groups: 1, wait: 20 });
    await sleep(100);
    release();
    const [{ groups }] = await Promise.all([taking, turn, closing]);
    t.match(groups, [{ group: null, sessions: [{ running: 0, trajectories: { length: 1 } }] }]);
  });

  await t.test('staleness counts updates, whatever their labels', async (t) => {
    for (const label of ['100', 'warm', '20']) {
      await a.ok('/update_weight_version', { new_version: label });
      say(label);
      for (const episode of [0, 1]) await a.ok(at(`s/${label}/${episode}`) + CHAT, hi);
      await pair('s/', label);
    }
    const ages = async () => (await b.ok('/groups?prefix=s/&order=created')).groups.map(({ staleness }) => staleness);
    await until(async () => (await ages()).join() === '2,1,0');
    t.match(await b.ok('/rewards?prefix=s/'), {
      versions: ['100', 'warm', '20'].map((label) => ({ weight_version: label, count: 2, mean_reward: 0.5 })),
    });
    t.match(await take(b, { prefix: 's/', max_staleness: 0 }), { groups: [{ group: '20', staleness: 0 }], stale: 2 });
    const dropping = await take(b, { prefix: 's/', max_staleness: 1, drop_stale: true });
    t.match(dropping, { groups: [{ group: 'warm', staleness: 1 }], stale: 1 });
    t.strictSame(names((await a.ok('/groups?prefix=s/')).groups), ['20', 'warm']);
  });

  await t.test('the rewards of trained groups outlast them, until their prefix is deleted', async (t) => {
    say('v');
    for (const [episode, reward] of [1, 2, 4, 9].entries()) {
      await a.ok(at(`kept/${episode}`) + CHAT, hi);
      await finish(`kept/${episode}`, episode >> 1, reward);
    }
    const versions = async (prefix) => (await b.ok(`/rewards?prefix=${prefix}`)).versions;
    const before = await versions('kept/');
    t.match(before, [{ weight_version: 'v', count: 4, min_reward: 1, mean_reward: 4, max_reward: 9 }]);
    const { groups } = await take(a, { prefix: 'kept/' });
    await Promise.all([a, b].flatMap((each) => groups.map((group) => each.ok('/trajectories/delete', leaseOf(group)))));
    t.strictSame([(await b.ok('/sessions?prefix=kept/')).sessions, await versions('kept/')], [[], before]);
    t.strictSame(await versions('kept/other/'), []);
    await a.ok('/sessions?prefix=kept/', undefined, { method: 'DELETE' });
    t.strictSame(await versions('kept/'), []);
  });

  await t.test('listings are ordered, filtered and current', async (t) => {
    const ids = async (query) => {
      const found = [];
      for (let after = ''; after !== null; ) {
        const page = await b.ok(`/sessions?prefix=l/&limit=2&${query}&after=${after}`);
        found.push(...page.sessions.map(({ id }) => id.slice(2)));
        after = page.next;
      }
      return found.join(' ');
    };
    t.equal(await ids('order=created'), '');
    const before = Date.now() / 1000;
    await finish('l/2/c', 'g', 3);
    await patch('l/1/b', { group: 'g' });
    await finish('l/1/a', 'g', -1);
    await patch('l/1/d', { group: 5, closed: true });
    const { created, updated } = await patch('l/2/c', { reward: 2 });
    t.ok(before - 1 < created && created < updated && updated < Date.now() / 1000 + 1);
    t.equal(await ids('order=created'), '2/c 1/b 1/a 1/d');
    t.equal(await ids('order=-updated'), '2/c 1/d 1/a 1/b');
    t.equal(await ids('order=reward'), '1/a 2/c 1/b 1/d');
    t.equal(await ids('order=-reward&group=g'), '2/c 1/a 1/b');
    t.strictSame(await Promise.all(['state=open', 'state=finished', 'group=5'].map(ids)), ['1/b', '1/a 2/c', '1/d']);
    t.hasStrict((await b.ok('/groups?prefix=l/')).groups, [
      { group: 5, count: 1, closed: 1, finished: 0, mean_reward: null },
      { group: 'g', count: 3, finished: 2, min_reward: -1, mean_reward: 0.5, max_reward: 2, staleness: null },
    ]);
    await a.ok(at('l/1/d'), undefined, { method: 'DELETE', headers: { 'content-type': 'text/plain' } });
    const split = (await b.ok('/groups?prefix=l/&by=folder')).groups.map(({ prefix, count }) => [prefix, count]);
    t.strictSame(split, [
      ['l/1/', 2],
      ['l/2/', 1],
    ]);
    t.match(await b.call('/groups?after=nonsense'), { status: 400, text: /after/ });
  });

  await t.test('rewards by name and by turn add up, and an untrained turn has no loss', async (t) => {
    const first = await a.ok(at('r') + CHAT, hi);
    const second = await b.ok(at('r') + CHAT, { ...hi, messages: [user('Hi'), first.choices[0].message, user('On')] });
    const [one, two] = [first, second].map(({ session }) => session.turns[0]);
    await patch('r', { rewards: { format: true, tests: 0 }, turn_rewards: { [one]: -1 } });
    await patch('r', { rewards: { tests: 0.5 }, turn_rewards: { [two]: 2 }, untrained_turns: [one] });
    const exported = () => b.ok(`${at('r')}/trajectories`);
    const { trajectories, ...session } = await exported();
    t.hasStrict(session, { reward: null, rewards: { format: 1, tests: 0.5 }, turn_rewards: { [one]: -1, [two]: 2 } });
    const [{ turns, loss_mask }] = trajectories;
    t.hasStrict(turns, [
      { reward: -1, untrained: true },
      { reward: 2, untrained: undefined },
    ]);
    t.strictSame(
      loss_mask,
      range(turns[1].end).map((position) => Number(position >= turns[1].start)),
    );
    await patch('r', { untrained_turns: [] });
    t.equal((await exported()).trajectories[0].loss_mask[turns[0].start], 1);
    for (const body of [{ untrained_turns: [`${one}0`] }, { turn_rewards: { 0: 1 }, closed: true }])
      t.match(await a.call(at('r'), body, { method: 'PATCH' }), { status: 400, text: /no finished turn/ });
    t.equal((await exported()).closed, false);
  });
}

const PROMPT_ROUTES = {
  '/v1/completions': (prompt, fields) => ({ prompt, ...fields }),
  '/generate': (input_ids, { stream, ...fields }) => ({ input_ids, stream, sampling_params: fields }),
  '/inference/v1/generate': (token_ids, { stream, ...fields }) => ({ token_ids, stream, sampling_params: fields }),
};

async function promptCases(t, gateway) {
  const patch = (id, body) => gateway.ok(at(id), body, { method: 'PATCH' });

  await t.test('prompts of IDs are turns, each under the deepest one that starts it', async (t) => {
    for (const [route, bodyOf] of Object.entries(PROMPT_ROUTES)) {
      const send = async (ids, fields, options) =>
        [await gateway.ok(at(route) + route, bodyOf(ids, { max_tokens: 2, ...fields }), options)].flat()[0].session;
      await patch(route, { sampling: { temperature: 0.5 } });
      gateway.say((choice) => [20 + choice, 30]);
      const first = await send([10, 11], { n: 2, temperature: 0 });
      const retry = [[10, 11, 21, 30, 12], { stream: true }, { headers: { 'idempotency-key': 'k' } }];
      const second = await send(...retry);
      t.hasStrict([first, second], [{ match: 'new' }, { match: 'continued', parent: first.turns[1] }], route);
      t.strictSame(await send(...retry), second, 'a marked retry');
      t.hasStrict(await send([10, 11, 21, 30, 12, 20, 31], {}), { match: 'partial', parent: first.turns[1] });
      t.hasStrict(await send([10, 11, 22, 30], {}), { match: 'unknown', parent: null });
      const { trajectories, running, errors } = await gateway.ok(`${at(route)}/trajectories`);
      t.strictSame([trajectories.length, running, errors], [4, 0, []]);
      t.hasStrict(trajectories[1], {
        token_ids: [10, 11, 21, 30, 12, 20, 30],
        loss_mask: [0, 0, 1, 1, 0, 1, 1],
        logprobs: [0, 0, -1 / 8, -2 / 8, 0, -1 / 8, -2 / 8],
        turns: [{ sampling: { temperature: 0.5 } }, { start: 5, end: 7 }],
      });
      const cut = bodyOf([10, 11], { truncate_prompt_tokens: 1 });
      t.match(await gateway.call(at(route) + route, cut), { status: 400, text: /in a session/ });
      t.match(await gateway.ok(at(route)), { running: 0, errors: { length: 1 } });
    }
    t.match(await gateway.call(`${at('two')}/generate`, { input_ids: [[10], [11]] }), {
      status: 400,
      text: /one prompt/,
    });
  });

  await t.test('a guard refuses other weights before the first byte, and lets a begun request go on', async (t) => {
    gateway.say([20, 21], { versionAt: (position) => `${9 + position}` });
    const routes = {
      ...PROMPT_ROUTES,
      [CHAT]: (_, fields) => ({ ...hi, ...fields }),
      '/v1/messages': (_, { stream, ...fields }) => ({ ...hi, ...fields }),
      [RESPONSES]: (_, { stream, ...fields }) => ({ input: 'Hi', ...fields }),
    };
    const guards = [
      { weight_version: 9 },
      { min_weight_version: '9' },
      { weight_version: '10' },
      { min_weight_version: 10 },
    ];
    for (const [route, bodyOf] of Object.entries(routes)) {
      const replies = await Promise.all(
        guards.map((guard) => gateway.call(route, bodyOf([10], { ...guard, stream: true }))),
      );
      t.strictSame(
        replies.map(({ status }) => status),
        [200, 200, 409, 409],
        route,
      );
    }
    for (const route of ['/generate', '/inference/v1/generate'])
      t.equal(
        (await gateway.call(route, { ...routes[route]([10], {}), weight_version: 'x' })).status,
        409,
        'at the top',
      );
    t.equal((await gateway.call('/score', { sequences: [[10, 11]], weight_version: 'x' })).status, 409);
    for (const pin of [
      { min_weight_version: 10 },
      { min_weight_version: { default: 10 } },
      { sampling: { weight_version: '8' } },
    ]) {
      const id = JSON.stringify(pin);
      await patch(id, pin);
      t.match(await gateway.call(at(id) + CHAT, hi), { status: 409, text: /weight_version_mismatch/ });
      t.match(await gateway.ok(at(id)), { turns: { length: 0 }, errors: [{ code: 'weight_version_mismatch' }] });
    }
    await patch('guarded', { sampling: { min_weight_version: { default: 9, other: 10 } } });
    await gateway.ok(at('guarded') + CHAT, { ...hi, temperature: 0.25 });
    t.equal(gateway.lastSubmission().sampling.temperature, 0.25, 'a guard alone pins no sampling');
    gateway.say([20], { versionAt: () => 'default' });
    t.equal((await gateway.call(CHAT, { ...hi, min_weight_version: 0 })).status, 409, 'the starting weights');
  });
}

t.test('in memory', async (t) => {
  const gateway = await scriptedGateway(t);
  await cases(t, gateway, gateway);
  await promptCases(t, gateway);
});

t.test('on Redis', needsRedis, async (t) => {
  const redis = await startRedis();
  const first = await scriptedGateway(t, { redis: redis.url });
  t.teardown(() => redis.stop());
  const second = await first.another();
  await cases(t, first, second);
  const finish = (id) => first.ok(at(id), { reward: 1, closed: true }, { method: 'PATCH' });
  const ids = async () =>
    (await take(second, { prefix: 'f/', group_size: 1 })).groups.map(({ sessions }) => sessions[0].id);

  await t.test('a gateway that has missed too many changes reads its prefix again', async (t) => {
    t.strictSame(await ids(), []);
    await finish('f/0');
    await redis.call('DEL', 'tokenwire:v1:changes');
    t.strictSame(await ids(), ['f/0']);
  });

  await t.test('what Redis has lost is listed as lost, and never taken', async (t) => {
    await finish('f/1');
    await redis.call('FLUSHALL');
    await finish('f/2');
    t.strictSame(await ids(), ['f/2']);
    const lost = async () => (await second.ok('/sessions?prefix=f/&state=lost')).sessions.map(({ id }) => id);
    await until(async () => (await lost()).includes('f/1'));
  });
});

t.test('after any changes, the queue has the groups that a plain search finds', (t) => {
  const change = fc.record({
    id: fc.nat(11),
    group: fc.nat(2),
    state: fc.constantFrom('open', 'done', 'done', 'done', 'gone', 'lost'),
  });
  const property = fc.property(fc.array(change, { minLength: 20, maxLength: 60 }), (changes) => {
    const queue = new GroupQueue(2);
    const cards = new Map();
    for (const { id, group, state } of changes) {
      const facts = { closed: state !== 'open', lost: state === 'lost', created: id >> 1, leasedUntil: 0 };
      const card = state === 'gone' ? undefined : { id: id.toString(16), group, reward: 0, ...facts };
      queue.update(cards.get(id), card);
      cards.set(id, card);
      if (id % 2) queue.settle();
    }
    const kept = range(12).flatMap((id) => (cards.get(id)?.lost === false ? cards.get(id) : []));
    const wanted = range(3)
      .map((group) => kept.filter((card) => card.group === group).slice(0, 2))
      .filter((pair) => pair.length === 2 && pair.every(({ closed }) => closed))
      .map((pair) => pair.map(({ id }) => id).join());
    queue.settle();
    return (
      queue
        .pull(9, 0)
        .map(({ cards }) => cards.map(({ id }) => id).join())
        .join(' ') === wanted.sort().join(' ')
    );
  });
  t.doesNotThrow(() => fc.assert(property, { seed: 1, numRuns: 200 }));
  t.end();
});
