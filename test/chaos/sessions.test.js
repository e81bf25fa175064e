import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { httpClient } from '../support/http-client.js';
import { until } from '../support/processes.js';
import { countDrift, playSession, startsWith } from '../support/session-agent.js';
import { HERMES_TEMPLATE } from '../support/templates.js';
import { scenario, size, startCluster } from './cluster.js';

const SESSIONS = size(100, 16);
const AT_ONCE = 8;

t.test('sessions keep their exact tokens while gateways are killed', scenario, async (t) => {
  // A template that knows reasoning would let the random model reason for ever before a forced call.
  const chatTemplate = HERMES_TEMPLATE.replaceAll('think>', 'thought>');
  const cluster = await startCluster(t, { checkpoint: { chatTemplate, config: { max_position_embeddings: 2048 } } });
  const client = httpClient(cluster.url);

  const sessions = [];
  let started = 0;
  const agents = Array.from({ length: AT_ONCE }, async () => {
    while (started < SESSIONS) sessions.push(await playSession(cluster.url, started++));
  });
  let kills = 0;
  let playing = true;
  const killer = (async () => {
    while (playing) {
      await sleep(500);
      await cluster.gateways[kills++ % 2].restart('SIGKILL');
    }
  })();
  await Promise.all(agents).finally(() => {
    playing = false;
    return killer;
  });
  await cluster.whole();

  const all = sessions.flatMap(({ turns }) => turns);
  const later = all.filter(({ parent }) => parent);
  t.strictSame(
    later.filter((turn) => !startsWith(turn.prompt_token_ids, turn.parent.through)),
    [],
    'every prompt goes on from the exact IDs',
  );
  t.ok(
    later.every(({ session, parent }) => session.match === 'continued' && session.parent === parent.session.turns[0]),
  );
  t.ok(['tool_calls', 'length'].every((reason) => all.some((turn) => turn.finish_reason === reason)));
  for (const { base, turns, retried } of sessions) {
    const path = new URL(base).pathname;
    const [stored, { trajectories }] = await until(() =>
      Promise.all([client.ok(path), client.ok(`${path}/trajectories`)]),
    );
    t.strictSame(
      [
        stored.turns.map(({ id, token_ids }) => [id, token_ids]),
        trajectories.map(({ token_ids }) => token_ids),
        retried.token_ids,
      ],
      [
        turns.map(({ session, token_ids }) => [session.turns[0], token_ids]),
        [turns[4].through, turns[5].through],
        turns[3].token_ids,
      ],
      `${path} holds each acknowledged turn once`,
    );
  }
  const interrupted = all.filter(({ attempts }) => attempts > 1).length;
  t.comment(JSON.stringify({ kills, interrupted, ...(await countDrift(client, sessions)) }));
});
