/** Seeded requests on every generation route. Nothing here retries. */
import { createParser } from 'eventsource-parser';

async function expectOk(response) {
  if (response.ok) return response;
  throw Object.assign(new Error(`${response.url}: ${await response.text()}`), { status: response.status });
}

export const get = async (url, path) => (await expectOk(await fetch(url + path))).json();

export const send = (url, path, body = {}, signal) =>
  fetch(url + path, { method: 'POST', body: JSON.stringify(body), signal }).then(expectOk);

export const post = async (url, path, body) => (await send(url, path, body)).json();

/** The JSON events of a stream, which must hold no error and must reach its end. */
export async function eventsOf(response) {
  const data = [];
  createParser({ onEvent: (event) => data.push(event.data) }).feed(await response.text());
  if (data.pop() !== '[DONE]') throw new Error(`${response.url}: the stream broke off`);
  const events = data.map((text) => JSON.parse(text));
  const failure = events.find((event) => event.error);
  if (failure) throw new Error(`${response.url}: ${JSON.stringify(failure)}`);
  return events;
}

/** Running and waiting sequences. */
export async function loadOf(url) {
  const [{ num_running_reqs, num_waiting_reqs }] = (await get(url, '/v1/loads')).loads;
  return num_running_reqs + num_waiting_reqs;
}

/** A repeatable stand-in for Math.random that gives integers below `limit`. */
export function randomIntegers(seed) {
  let state = Math.imul(seed + 1, 0x9e3779b9);
  return (limit) => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * limit);
  };
}

export function promptIds(seed, length) {
  const random = randomIntegers(seed);
  return Array.from({ length }, () => 10 + random(200));
}

function choiceIds(events) {
  const ids = [];
  for (const { index, token_ids } of events.flatMap((event) => event.choices)) {
    ids[index] = [...(ids[index] ?? []), ...(token_ids ?? [])];
  }
  return ids;
}

const question = (seed) => `Question ${seed}: what comes next?`;
const chat = (path) => ({
  request: (seed, length, settings) => [
    path(),
    { messages: [{ role: 'user', content: question(seed) }], seed, max_tokens: length, ...settings },
  ],
  ids: choiceIds,
});

/** Each route's request, without `stream` and `return_token_ids`, and the IDs of each choice in its events. */
const routes = [
  chat(() => '/v1/chat/completions'),
  chat(() => `/sessions/${crypto.randomUUID()}/v1/chat/completions`),
  {
    request: (seed, length, settings) => [
      '/v1/completions',
      { prompt: question(seed), seed, max_tokens: length, n: 2, ...settings },
    ],
    ids: choiceIds,
  },
  {
    request: (seed, length, settings) => [
      '/v1/responses',
      { input: question(seed), seed, max_output_tokens: length, ...settings },
    ],
    ids: (events) => (events.at(-1).response ?? events.at(-1)).sglext.completion_token_ids,
  },
  {
    request: (seed, length, { structured_outputs, ...settings }) => [
      '/generate',
      {
        input_ids: promptIds(seed, 30),
        sampling_params: { sampling_seed: seed, max_new_tokens: length, ...structured_outputs, ...settings },
      },
    ],
    ids: (events) => [events.at(-1).output_ids],
  },
  {
    request: (seed, length, settings) => [
      '/inference/v1/generate',
      { token_ids: promptIds(seed, 30), sampling_params: { seed, max_tokens: length, ...settings } },
    ],
    ids: choiceIds,
  },
];

/** All but the first depend on the output so far, which a sequence must carry to its next worker. */
const settings = [
  { ignore_eos: true, top_k: 40, top_p: 0.95 },
  { ignore_eos: true, frequency_penalty: 0.5, presence_penalty: 0.5 },
  { ignore_eos: true, repetition_penalty: 1.3, temperature: 0.8 },
  { structured_outputs: { regex: '([a-z]{3}[0-9]{2}-){80}' } },
  { ignore_eos: true, repetition_penalty: 1.5, temperature: 0 },
];

/** Sends the request that `seed` stands for, and resolves to each choice's IDs. Any 60 in a row cover every kind. */
export async function sample(url, seed, overrides) {
  const route = routes[(seed >> 1) % routes.length];
  const length = 32 + randomIntegers(seed)(128);
  const [path, body] = route.request(seed, length, {
    temperature: 1,
    ...settings[seed % settings.length],
    ...overrides,
  });
  const stream = seed % 2 === 1;
  const response = await send(url, path, { ...body, stream, return_token_ids: true });
  const ids = route.ids(stream ? await eventsOf(response) : [await response.json()]);
  if (ids.length > 0 && ids.every((choice) => choice.length === length)) return ids;
  throw new Error(`${path}: expected ${length} tokens, and got ${ids.map((choice) => choice.length)}`);
}

/** Keeps `width` calls of `request(index)` going. The function that it returns stops them, and gives the outcomes. */
export function keepBusy(width, request) {
  const [results, failures] = [[], []];
  let [next, stopped] = [0, false];
  const lanes = Array.from({ length: width }, async () => {
    while (!stopped) {
      await request(next++).then(
        (result) => results.push(result),
        (error) => failures.push(`${error.message} ${error.cause ?? ''}`),
      );
    }
  });
  return async () => {
    stopped = true;
    await Promise.all(lanes);
    return { results, failures: [...new Set(failures)] };
  };
}
