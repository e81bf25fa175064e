import { pino } from 'pino';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { CHAT, COMPLETIONS, httpClient, user } from '../../../support/http-client.js';
import { scriptedGateway } from '../../../support/scripted-gateway.js';

const lines = [];
const gateway = await scriptedGateway(t, {
  logger: pino({ level: 'warn' }, { write: (line) => lines.push(JSON.parse(line)) }),
  apiKey: ['SECRET-key'],
  openControlRoutes: true,
  chatTemplate: "{{ raise_exception('Cannot say ' + messages[0].content) }}",
  refuse: () => ({ code: v1.ErrorCode.ERROR_CODE_INVALID, message: 'The engine answered 400: bad prompt SECRET' }),
});
const { send } = httpClient(gateway.url, 'SECRET-key');
const wrongKey = { headers: { authorization: 'Bearer SECRET-guess' } };

/** The call, and then the route, status and reason that it is recorded under. */
const refusals = [
  [[COMPLETIONS, { prompt: 'SECRET', temperature: -1 }], COMPLETIONS, 400, /^temperature: .*>=0/],
  [[COMPLETIONS, { prompt: 'SECRET', max_tokens: 9999 }], COMPLETIONS, 400, /context length is 512/],
  [[COMPLETIONS, { prompt: 'SECRET', logit_bias: { '"SECRET': 1 } }], COMPLETIONS, 400, /^logit_bias: .*token ID/],
  [[COMPLETIONS, '{"prompt": SECRET}'], COMPLETIONS, 400, /^The request body is not valid JSON$/],
  [[COMPLETIONS, { prompt: 'SECRET', stream: true }], COMPLETIONS, 400, /^The engine answered 400$/],
  [[COMPLETIONS, { prompt: 'SECRET', model: 'other' }], COMPLETIONS, 404, /"other" does not exist/],
  [[COMPLETIONS, { prompt: 'SECRET' }, wrongKey], COMPLETIONS, 401, /valid API key/],
  [[CHAT, { messages: [user('SECRET')] }], CHAT, 400, /^The chat template refused the messages$/],
  [['/update_weights', { update_info: {} }], '/update_weights', 501, /NCCL/],
  [['/v1/responses/one'], '/v1/responses/:id', 404, /response/],
  [['/v1/responses/two'], '/v1/responses/:id', 404, /response/],
  [['/nowhere?key=SECRET'], 'unknown', 404, /no route GET \/nowhere$/],
  [['/%zz?key=SECRET'], 'unknown', 400, /%zz/],
];

t.test('each refusal is logged once with its reason, and with no prompt or key', async (t) => {
  for (const [call, route, status, reason] of refusals) {
    lines.length = 0;
    const reply = await send(...call);
    t.equal(reply.status, status);
    t.equal(lines.length, 1);
    t.match(lines[0], { msg: 'request refused', route, status, reason });
    t.type(lines[0].requestId, 'string');
    t.notMatch(JSON.stringify(lines), /SECRET/);
  }
});

t.test('and counted by its route pattern and status, while a success is not', async (t) => {
  t.equal((await send('/v1/models')).status, 200);
  const counts = new Map();
  for (const [, route, status] of refusals) {
    const series = `tokenwire_gateway_refusals_total{route="${route}",status="${status}"}`;
    counts.set(series, (counts.get(series) ?? 0) + 1);
  }
  const exported = (await (await send('/metrics')).text()).match(/^tokenwire_gateway_refusals_total.*/gm);
  t.strictSame(exported.sort(), [...counts].map((entry) => entry.join(' ')).sort());
});
