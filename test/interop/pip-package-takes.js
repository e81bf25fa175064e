// Cases of pip-package.test.js: asynchronous training from Python.
import { CHAT, httpClient, user } from '../support/http-client.js';

export function takeCases(t, python, { server, model }) {
  const http = httpClient(server.url, server.key);
  const at = (id) => `/sessions/${encodeURIComponent(id)}`;
  const patch = (id, body) => http.ok(at(id), body, { method: 'PATCH' });

  t.test('the client guards its requests with its last push', async (t) => {
    const refused = { status: 409, code: 'weight_version_mismatch' };
    t.match(await python('guarded_calls', { server, model }), [
      { before: '9000', pin: { default: '9000' }, generate: refused, score: refused },
      { before: 'named', pin: null, generate: refused, score: refused },
    ]);
    t.equal(await python('overtaken_call', { server, model }), 'later', 'its own push is no error');
  });

  t.test('batches of finished groups', async (t) => {
    const generate = async (label, input_ids, temperature) => {
      await http.ok('/update_weight_version', { new_version: label });
      const sampling_params = { max_new_tokens: 2, ignore_eos: true, temperature };
      return http.ok(`${at('take/a')}/generate`, { input_ids, sampling_params });
    };
    const first = await generate('one', [20], 0.5);
    const second = await generate('two', [20, ...first.output_ids, 21], 2);
    const [early, late] = [first, second].map(({ session }) => session.turns[0]);
    await patch('take/a', { rewards: { tests: 0.25 }, turn_rewards: { [late]: 3 }, untrained_turns: [early] });
    for (const group of ['b', 'c'])
      await http.ok(at(`take/${group}`) + CHAT, { messages: [user('Hi')], max_tokens: 1 });
    for (const group of ['a', 'b', 'c']) await patch(`take/${group}`, { group, reward: 1, closed: true });

    const { failed_on, ...rest } = await python('take_in_turn', { server, prefix: 'take/' });
    t.hasStrict(failed_on, {
      group_names: ['a'],
      staleness: [1],
      named_rewards: { tests: [0.25] },
      loss_mask: [[false, false, false, false, true, true]],
      turn_index: [[-1, 0, 0, -1, 1, 1]],
      turn_rewards: [[0, 3]],
      turns: [
        [
          { start: 1, end: 3, sampling: { temperature: 0.5 } },
          { id: late, sampling: { temperature: 2 } },
        ],
      ],
      versions: [{ version: 'one' }, { version: 'two' }],
      version_index: [[-1, 0, 0, -1, 1, 1]],
    });
    t.strictSame(
      rest,
      { slow: ['a'], meanwhile: [['b'], ['c']], left: [] },
      'given back, kept past its lease, deleted',
    );
  });

  t.test('the example that trains asynchronously', async (t) => {
    const command = [process.execPath, 'dist/cli/main.js'];
    const { batches, left } = await python('async_example', { command, model });
    t.strictSame(batches.flatMap(({ groups }) => groups).sort(), ['0', '1', '2', '3']);
    t.strictSame(batches[0].staleness, [0, 0]);
    t.strictSame(left, []);
  });
}
