/** The one client that drives every contestant. */
import { createParser } from 'eventsource-parser';
import { Agent, request } from 'undici';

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

async function send(url, body, stream) {
  const reply = await request(url, {
    method: 'POST',
    headers: { 'content-type': 'application/json' },
    body,
    dispatcher,
  });
  if (reply.statusCode !== 200) throw new Error(`${url} answered ${reply.statusCode}: ${await reply.body.text()}`);

  const times = [];
  let fullChoices = 0;
  const read = (json) => {
    const { choices = [], error } = JSON.parse(json);
    if (error) throw new Error(`${url} failed: ${json}`);
    if (choices.some(hasOutput)) times.push(performance.now());
    fullChoices += choices.filter((choice) => choice.finish_reason === 'length').length;
  };
  if (stream) {
    const parser = createParser({ onEvent: ({ data }) => data === '[DONE]' || read(data) });
    const decoder = new TextDecoder();
    for await (const bytes of reply.body) parser.feed(decoder.decode(bytes, { stream: true }));
  } else {
    read(await reply.body.text());
  }
  return { times, fullChoices };
}

const hasOutput = (choice) => choice.text || choice.delta?.content || choice.token_ids?.length;
