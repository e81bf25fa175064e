/** The one client that drives every contestant. */
import { createParser } from 'eventsource-parser';
import { Agent, request } from 'undici';
import { completionBodies, randomIds } from './workloads.js';

// Connections are not reused: a server may have closed one while another contestant had its turn.
const dispatcher = new Agent({ headersTimeout: 0, bodyTimeout: 0, pipelining: 0 });

/**
 * Sends all the bodies at once. Resolves to the seconds until the last has finished, the number of output tokens, and
 * for each request the milliseconds from the start at which its tokens arrived.
 */
export async function drive({ url, model }, path, bodies, { stream = true } = {}) {
  const texts = bodies.map((body) => JSON.stringify({ model, stream, ...body }));
  const start = performance.now();
  const replies = await Promise.all(texts.map((text) => send(url + path, text, stream)));
  const seconds = (performance.now() - start) / 1000;

  let tokens = 0;
  for (const [index, { n = 1, max_tokens }] of bodies.entries()) {
    // A choice that stopped early would count tokens that nobody computed.
    if (replies[index].fullChoices !== n) throw new Error(`${url} ended a choice before its max_tokens.`);
    tokens += n * max_tokens;
  }
  return { seconds, tokens, arrivals: replies.map(({ times }) => times.map((time) => time - start)) };
}

/**
 * Plays all the episodes at once, each turn on the IDs of the turns before it. Resolves as `drive` does. `missed` counts
 * the tokens that a turn should have found in the cache and did not, where the server says so.
 */
export async function play({ url, model }, { episodes, ...fields }, { stream = true } = {}) {
  const [body] = completionBodies({
    prompts: 1,
    ...fields,
    ...(stream && { stream_options: { include_usage: true } }),
  });
  const result = { tokens: 0, arrivals: [], missed: 0 };
  const playEpisode = async (turns) => {
    const prompt = [];
    for (const { added, answered } of turns) {
      const [earlier, sent] = [Math.max(prompt.length - 1, 0), performance.now()];
      prompt.push(...randomIds(added));
      const text = JSON.stringify({ model, stream, ...body, prompt, max_tokens: answered });
      const { times, tokenIds, cached } = await send(`${url}/v1/completions`, text, stream);
      if (tokenIds.length !== answered) throw new Error(`${url} gave ${tokenIds.length} token IDs of ${answered}.`);
      prompt.push(...tokenIds);
      result.tokens += answered;
      result.missed += Math.max(earlier - cached, 0);
      result.arrivals.push(times.map((time) => time - sent));
    }
  };
  const start = performance.now();
  await Promise.all(episodes.map(playEpisode));
  return { ...result, seconds: (performance.now() - start) / 1000 };
}

async function send(url, body, stream) {
  const reply = await request(url, {
    method: 'POST',
    headers: { 'content-type': 'application/json' },
    body,
    dispatcher,
  });
  if (reply.statusCode !== 200) throw new Error(`${url} answered ${reply.statusCode}: ${await reply.body.text()}`);

  const times = [];
  const tokenIds = [];
  let [fullChoices, cached] = [0, Number.NaN];
  const read = (json) => {
    const { choices = [], usage, error } = JSON.parse(json);
    if (error) throw new Error(`${url} failed: ${json}`);
    if (choices.some(hasOutput)) times.push(performance.now());
    tokenIds.push(...(choices[0]?.token_ids ?? []));
    cached = usage?.prompt_tokens_details?.cached_tokens ?? cached;
    fullChoices += choices.filter((choice) => choice.finish_reason === 'length').length;
  };
  if (stream) {
    const parser = createParser({ onEvent: ({ data }) => data === '[DONE]' || read(data) });
    const decoder = new TextDecoder();
    for await (const bytes of reply.body) parser.feed(decoder.decode(bytes, { stream: true }));
  } else {
    read(await reply.body.text());
  }
  return { times, tokenIds, cached, fullChoices };
}

const hasOutput = (choice) => choice.text || choice.delta?.content || choice.token_ids?.length;
