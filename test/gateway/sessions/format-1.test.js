// format-1.json holds Redis records as the first release wrote them. It never changes: every release must open it.
import { readFileSync } from 'node:fs';
import { Redis } from 'ioredis';
import t from 'tap';
import { CHAT, RESPONSES, user } from '../../support/http-client.js';
import { needsRedis, startRedis } from '../../support/redis.js';
import { byteIds, EOS, scriptedGateway } from '../../support/scripted-gateway.js';

const { responseId, records } = JSON.parse(readFileSync(new URL('format-1.json', import.meta.url)));

t.test('a session and a response of format 1 can be read and continued', needsRedis, async (t) => {
  const redis = await startRedis();
  t.teardown(redis.stop);
  const client = new Redis(redis.url);
  for (const [key, fields] of Object.entries(records)) await client.hset(key, fields);
  client.disconnect();
  const gateway = await scriptedGateway(t, { redis: redis.url });
  const prompt = await gateway.encode('<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n');
  const through = [...prompt, ...byteIds(' the cat'), EOS];

  const { trajectories } = await gateway.ok('/sessions/old/trajectories');
  t.strictSame([trajectories[0].token_ids, trajectories[0].turns[0].sampling.seed], [through, 7]);
  t.strictSame((await gateway.ok(`${RESPONSES}/${responseId}`)).sglext.prompt_token_ids, prompt);

  const messages = [user('Hi'), { role: 'assistant', content: ' the cat' }, user('Go')];
  const requests = [
    [`/sessions/old${CHAT}`, { messages }],
    [RESPONSES, { input: 'Go', previous_response_id: responseId }],
  ];
  for (const [path, body] of requests) {
    const { sglext } = await gateway.ok(path, { ...body, return_token_ids: true });
    t.strictSame(sglext.prompt_token_ids.slice(0, through.length), through, path);
  }
});
