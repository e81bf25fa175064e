/** An agent that resends its history as text through the official SDK, as the sessions' tests and benchmark run it. */
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import OpenAI from 'openai';
import { foldChunks, user } from './http-client.js';
import { CHAT_TOOLS } from './templates.js';

const TOPICS = ['the sea', 'a cat', 'prime numbers', 'Oslo', 'bread', 'chess', 'rain', 'Python', 'the moon', 'music'];

/** One turn. An attempt that breaks is made again under the same key. */
async function ask(client, body, key) {
  const options = { headers: { 'idempotency-key': key } };
  for (let attempts = 1; ; attempts++) {
    try {
      const reply = await client.chat.completions.create(body, options);
      if (!body.stream) return { ...reply.choices[0], session: reply.session, attempts };
      const chunks = [];
      for await (const chunk of reply) chunks.push(chunk);
      const [choice] = foldChunks(chunks);
      if (!choice?.finish_reason) throw new Error('The stream was cut');
      return { ...choice, session: chunks[0].session, attempts };
    } catch (error) {
      if (attempts === 200 || error.status === 400) throw error;
      await sleep(100);
    }
  }
}

/**
 * Plays session number `index`: five turns at temperature 1, one a forced tool call and one cut short, then a branch
 * from the second turn and a retry of the fourth. Resolves to the session's base URL, `retried`, and the six `turns`,
 * each with its `body`, its `parent` and the token IDs `through` it.
 */
export async function playSession(url, index) {
  const base = `${url}/sessions/agent-${index}`;
  const client = new OpenAI({ baseURL: `${base}/v1`, apiKey: 'none', maxRetries: 0 });
  const turns = [];
  async function speak(parent, settings) {
    const [call] = parent?.message.tool_calls ?? [];
    const question = `Tell me about ${TOPICS[(index + turns.length) % TOPICS.length]}.`;
    const news = call ? { role: 'tool', tool_call_id: call.id, content: 'rain' } : user(question);
    const body = {
      messages: [...(parent ? [...parent.body.messages, parent.message] : []), news],
      tools: CHAT_TOOLS,
      temperature: 1,
      max_tokens: 48,
      seed: index * 10 + turns.length,
      stream: (index + turns.length) % 2 === 0,
      return_token_ids: true,
      ...settings,
    };
    const key = randomUUID();
    const turn = await ask(client, body, key);
    turns.push({ ...turn, body, key, parent, through: [...turn.prompt_token_ids, ...turn.token_ids] });
    return turns.at(-1);
  }
  const forced = { tool_choice: { type: 'function', function: { name: 'weather' } }, max_tokens: 200 };
  let last;
  for (const settings of [{}, forced, {}, { max_tokens: 5 }, {}]) last = await speak(last, settings);
  await speak(turns[1], {});
  return { base, turns, retried: await ask(client, turns[3].body, turns[3].key) };
}

export const startsWith = (ids, prefix) => prefix.every((id, position) => ids[position] === id);

/** How many of the sessions' later turns would have had another prompt had their text been tokenized again. */
export async function countDrift(client, sessions) {
  const counts = { turns: 0, driftedTurns: 0, sessions: sessions.length, driftedSessions: 0 };
  for (const { turns } of sessions) {
    let drifted = 0;
    for (const { body, parent } of turns.slice(1)) {
      const { tokens } = await client.ok('/tokenize', { messages: body.messages, tools: body.tools });
      drifted += Number(!startsWith(tokens, parent.through));
      counts.turns++;
    }
    counts.driftedTurns += drifted;
    counts.driftedSessions += Number(drifted > 0);
  }
  return counts;
}
