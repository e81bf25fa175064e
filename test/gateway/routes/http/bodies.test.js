import { once } from 'node:events';
import { request } from 'node:http';
import { connect } from 'node:net';
import { json, text } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import fc from 'fast-check';
import t from 'tap';
import { BodyBudget } from '#gateway/routes/http/body-budget.js';
import { COMPLETIONS } from '../../../support/http-client.js';
import { until } from '../../../support/processes.js';
import { EOS, saying, scriptedGateway } from '../../../support/scripted-gateway.js';

const MIB = 2 ** 20;
const padded = (bytes) => '{"prompt": [5]}'.padEnd(bytes);
const head = (length) => `POST ${COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: ${length}\r\n\r\n`;

function open(t, gateway, sent) {
  const socket = connect(new URL(gateway.url).port, '127.0.0.1');
  t.teardown(() => socket.destroy());
  socket.write(sent);
  return socket;
}

async function chunked(gateway, body) {
  const sending = request(gateway.url + COMPLETIONS, { method: 'POST' });
  sending.write(body);
  const [reply] = await once(sending.end(), 'response');
  return { status: reply.statusCode, headers: new Headers(reply.headers), body: await json(reply) };
}

/** A body of 3 MiB in each way that one can be sent. */
const sendLarge = (gateway) => [
  gateway.call(COMPLETIONS, padded(3 * MIB)),
  gateway.call(COMPLETIONS, gzipSync(padded(3 * MIB)), { headers: { 'content-encoding': 'gzip' } }),
  chunked(gateway, padded(3 * MIB)),
];

function hold(gateway) {
  const calls = [];
  gateway.play((call) => calls.push(call));
  return calls;
}

t.test('large bodies wait for room, while smaller ones, probes and control calls pass', async (t) => {
  const gateway = await scriptedGateway(t, { bodyBudgetMib: 10 });
  const calls = hold(gateway);
  const replies = sendLarge(gateway);
  await until(() => calls.length === 1);
  replies.push(...[100, MIB].map((bytes) => gateway.call(COMPLETIONS, padded(bytes))));
  await until(() => calls.length === 3);
  await gateway.ok('/ready');
  t.equal((await gateway.send('/abort_request', '{"rid": "none"}'.padEnd(3 * MIB))).status, 200);
  t.equal(calls.length, 3, 'half the budget fits one of them');
  gateway.say([EOS]);
  for (const call of calls) await saying([EOS])(call);
  for (const reply of replies) t.equal((await reply).status, 200);
});

t.test('a gateway that is short of patience', async (t) => {
  const gateway = await scriptedGateway(t, { bodyBudgetMib: 10, uploadTimeout: 1 });

  await t.test('answers 429 where no room comes, and has it again once the holder hangs up', async (t) => {
    const calls = hold(gateway);
    const holder = open(t, gateway, head(20) + padded(20) + head(3 * MIB) + padded(3 * MIB));
    await until(() => calls.length === 2);
    for (const { status, headers, body } of await Promise.all(sendLarge(gateway))) {
      t.same([status, headers.get('retry-after'), body.error.code], [429, '1', 'body_budget_full']);
    }
    holder.destroy();
    await until(() => calls[0].signal.aborted);
    await saying([EOS])(calls[1]);
    gateway.say([EOS]);
    for (const reply of sendLarge(gateway)) t.equal((await reply).status, 200);
  });

  await t.test('closes a request that stops or drips, in its headers or its body', async (t) => {
    const chunks = `POST ${COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n`;
    const starts = [head(9).slice(0, 40), head(9), `${head(3 * MIB)}{`, chunks, head(9999)];
    const sockets = starts.map((start) => open(t, gateway, start));
    const drip = setInterval(() => sockets.at(-1).write(' '), 100);
    sockets.at(-1).once('readable', () => clearInterval(drip));
    for (const answer of await Promise.all(sockets.map(text))) t.match(answer, /^HTTP\/1.1 408/);
    t.equal((await gateway.call(COMPLETIONS, padded(3 * MIB))).status, 200, 'its room is free again');
  });

  await t.test('refuses a declared length past the limit before the body comes', async (t) => {
    t.match(await text(open(t, gateway, head(64 * MIB + 1))), /^HTTP\/1.1 413/);
  });
});

t.test('claims never exceed their room together, and all are granted or refused in the end', async (t) => {
  const sizes = fc.array(fc.integer({ min: 2 * MIB + 1, max: 64 * MIB }), { maxLength: 40 });
  const holds = async (claims, scheduler) => {
    const budget = new BodyBudget(128 * MIB);
    let held = 0;
    const use = async (bytes) => {
      const claim = budget.claim();
      await scheduler.schedule(Promise.resolve());
      const patience = new AbortController();
      if (bytes % 3 === 0) scheduler.schedule(Promise.resolve()).then(() => patience.abort());
      if (!(await claim.grow(bytes, () => patience.signal))) return patience.signal.aborted;
      held += bytes;
      const within = held <= 64 * MIB;
      await scheduler.schedule(Promise.resolve());
      held -= bytes;
      claim.shrink(0);
      return within;
    };
    const outcomes = await scheduler.waitFor(Promise.all(claims.map(use)));
    return outcomes.every(Boolean) && budget.claim().grow(64 * MIB) === true;
  };
  await t.resolves(fc.assert(fc.asyncProperty(sizes, fc.scheduler(), holds), { seed: 1, numRuns: 50 }));
});
