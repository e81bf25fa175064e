/** Cases that press on a gateway's memory. Each takes a `post(path, body, options)` that resolves to a status. */
import { connect } from 'node:net';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { limits } from '#gateway/ground/limits.js';
import { CHAT, COMPLETIONS, user } from '../support/http-client.js';
import { ALLOWED, ids, REFUSED, words } from './heavy-cases.js';

const times = (count, send) => Promise.all(Array.from({ length: count }, (_, at) => send(at)));
const bytesOf = (body) => Buffer.from(JSON.stringify(body));
const fullText = (start = '') => bytesOf({ messages: [user(start.padEnd(limits.bodyBytes - 100, 'x'))] });
const PATCH = { method: 'PATCH' };

/** Each turn sends back the history, with the first of its answers. */
async function converse(post, session, turns, fields) {
  const messages = [];
  const statuses = [];
  while (statuses.length < turns) {
    messages.push(user(words(50)));
    const onReply = (reply) => messages.push(reply.choices[0].message);
    statuses.push(await post(`/sessions/${session}${CHAT}`, { messages, ...fields }, { onReply }));
  }
  return statuses;
}

export const PRESSURES = {
  'a prompt of 16,000 tokens with n of 1,024, exported': async (post) => [
    await post(`/sessions/wide${CHAT}`, { messages: [user(words(16_000))], n: 1024, max_tokens: 16 }),
    await post('/sessions/wide/trajectories'),
    await post('/trajectories'),
  ],
  '200 turns with n of 8, exported': async (post) => [
    ...(await converse(post, 'long', 200, { n: 8, max_tokens: 32 })),
    await post('/sessions/long/trajectories'),
    await post('/trajectories'),
  ],
  '/tokenize of 8 MB': (post) => post('/tokenize', { prompt: words(1_950_000) }),
  '/tokenize of 8 Mi Chinese characters': (post) => post('/tokenize', { prompt: '你好，世界。鑫淼'.repeat(2 ** 20) }),
  '/tokenize of 8 Mi spaces': (post) => post('/tokenize', { prompt: ' '.repeat(2 ** 23) }),
  '32 bodies of 64 MiB of text': (post, _, body = fullText()) => times(32, () => post(CHAT, body)),
  '32 bodies of 64 MiB, compressed': (post, _, body = gzipSync(fullText())) =>
    times(32, () => post(CHAT, body, { headers: { 'content-encoding': 'gzip' } })),
  '32 bodies of 64 MiB, chunked': (post, _, body = fullText()) =>
    times(32, () => post(CHAT, Readable.from([body], { objectMode: false }))),
  '4 bodies of 64 MiB of IDs': (post, _, body = bytesOf({ prompt: Array(4096).fill(ids(4000)), max_tokens: 1 })) =>
    times(4, () => post(COMPLETIONS, body)),
  '4 bodies of 64 MiB of one-digit IDs': (
    post,
    _,
    body = bytesOf({ prompt: Array(4096).fill(Array(8180).fill(5)), max_tokens: 1 }),
  ) => times(4, () => post(COMPLETIONS, body)),
  '4 bodies of 64 MiB that are not Latin-1, in a session': (post, _, body = fullText('你')) =>
    times(4, () => post(`/sessions/wide${CHAT}`, body)),
  '4 bodies of 64 MiB of padding, in a session': (
    post,
    _,
    body = `{"max_tokens": 1, "messages": [${JSON.stringify(user('你'))}]}`.padEnd(limits.bodyBytes - 9),
  ) => times(4, () => post(`/sessions/wide${CHAT}`, body)),
  '4 bodies of 15 Mi characters, in a session': (
    post,
    _,
    body = bytesOf({ messages: Array(15).fill(user('你'.repeat(2 ** 20))) }),
  ) => times(4, () => post(`/sessions/wide${CHAT}`, body)),
  '1,000 prompts of 100,000 IDs': (post, _, body = bytesOf({ prompt: ids(100_000), max_tokens: 64 })) =>
    times(1000, () => post(COMPLETIONS, body)),
  '32 requests that stop in mid-body': (_, { port }) =>
    times(32, async () => {
      const socket = connect(port, '127.0.0.1');
      socket.write(`POST ${CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: ${2 ** 20}\r\n\r\n{`);
      return Number((await text(socket)).split(' ')[1]);
    }),
  'a session at its limit, 60 refused turns, and its reward': async (post) => {
    const turn = (max_tokens) => post(`/sessions/full${CHAT}`, { messages: [user(words(9))], n: 64, max_tokens });
    const statuses = [];
    while (statuses.filter((status) => status !== 200).length < 60) statuses.push(await turn(4096));
    return [...statuses, await post('/sessions/full', { reward: 1, closed: true }, PATCH)];
  },
  '30 KB of metadata on each of 250 turns': async (post) => {
    const statuses = [];
    for (let turn = 0; turn < 250; turn++) {
      statuses.push(await post('/sessions/noted', { metadata: { note: words(7500) } }, PATCH));
      statuses.push(...(await converse(post, 'noted', 1, { max_tokens: 1 })));
    }
    return statuses;
  },
  'a turn of 64 × 509 tokens, top 128': (post) =>
    post(`/sessions/top${CHAT}`, { messages: [user('Hi')], n: 64, max_tokens: 509, logprobs: true, top_logprobs: 128 }),
  'sessions until the store is full': async (post) => {
    const statuses = [];
    const body = { metadata: { note: words(15_000) } };
    while (!statuses.includes(507)) {
      const start = statuses.length;
      statuses.push(...(await times(16, (at) => post(`/sessions/${start + at}`, body, PATCH))));
    }
    return statuses;
  },
};

/** The largest single requests, from the bystander benchmark. */
export const LARGEST = Object.fromEntries(
  [...Object.entries(ALLOWED), ...Object.entries(REFUSED).map(([name, make]) => [`refused: ${name}`, make])].flatMap(
    ([name, make]) => (name.includes('export') ? [] : [[name, (post) => post(...make().slice(0, 2))]]),
  ),
);
