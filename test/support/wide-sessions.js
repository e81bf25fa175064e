/** Sessions whose exports are far larger than their records. The worker must sample to each request's budget. */
import { CHAT, user } from './http-client.js';

/** One turn with `n` choices. The text is one token a character in the tiny tokenizers. */
export async function playWide(client, id, { promptTokens, n, maxTokens = 4 }) {
  const messages = [user('\u0001'.repeat(promptTokens))];
  const reply = await client.send(`/sessions/${id}${CHAT}`, { messages, n, max_tokens: maxTokens });
  if (!reply.ok) throw new Error(await reply.text());
  return (await reply.json()).usage.prompt_tokens;
}

/** `turns` turns with `n` choices each, which go on from the first. */
export async function playDeep(client, id, { turns, n, promptTokens = 64, maxTokens = 64 }) {
  const messages = [];
  while (messages.length < 2 * turns) {
    messages.push(user('\u0001'.repeat(promptTokens)));
    const { choices } = await client.ok(`/sessions/${id}${CHAT}`, { messages, n, max_tokens: maxTokens });
    messages.push(choices[0].message);
  }
}

/** Reads a reply of any size, and resolves to how many bytes it has, how often it has `text`, and how it ends. */
export async function scan(reply, text) {
  if (!reply.ok) throw new Error(await reply.text());
  const found = { bytes: 0, count: 0, end: '' };
  for await (const chunk of reply.body) {
    const window = Buffer.concat([Buffer.from(found.end, 'latin1'), chunk]);
    for (let at = window.indexOf(text); at >= 0; at = window.indexOf(text, at + 1)) found.count++;
    found.bytes += chunk.length;
    found.end = window.toString('latin1', Math.max(0, window.length - text.length + 1));
  }
  return found;
}
