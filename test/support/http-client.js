/** Calls a gateway over HTTP, and folds its streams the way a careful client would. */

/** A body is sent as JSON, unless it is text or bytes already. */
export function httpClient(url, apiKey) {
  const login = apiKey && { authorization: `Bearer ${apiKey}` };
  const send = (path, body, { headers, ...options } = {}) =>
    fetch(url + path, {
      method: body === undefined ? 'GET' : 'POST',
      body: body === undefined || typeof body === 'string' || Buffer.isBuffer(body) ? body : JSON.stringify(body),
      headers: { 'content-type': 'application/json', ...login, ...headers },
      ...options,
    });

  /** Resolves to the status, the headers, the raw text, and the parsed `body` or stream `events`. */
  async function call(path, body, options) {
    const response = await send(path, body, options);
    const { status, headers } = response;
    const text = await response.text();
    if (!headers.get('content-type')?.startsWith('text/event-stream'))
      return { status, headers, text, body: JSON.parse(text) };
    const data = text.split('\n').flatMap((line) => (line.startsWith('data: ') ? line.slice(6) : []));
    if (data.pop() !== '[DONE]') throw new Error(`The stream did not end with [DONE]: ${text.slice(-300)}`);
    return { status, headers, text, events: data.map((json) => JSON.parse(json)) };
  }

  /** The body or the events of a call that must succeed. */
  async function ok(path, body, options) {
    const reply = await call(path, body, options);
    if (reply.status !== 200) throw new Error(`${path} answered ${reply.status}: ${reply.text}`);
    return reply.events ?? reply.body;
  }

  return { url, send, call, ok, stream: (path, body, options) => ok(path, { ...body, stream: true }, options) };
}

export const CHAT = '/v1/chat/completions';
export const COMPLETIONS = '/v1/completions';
export const RESPONSES = '/v1/responses';

export const user = (content) => ({ role: 'user', content });

/** The IDs that a reply read and sampled. */
export const idsThrough = ({ sglext }) => [...sglext.prompt_token_ids, ...sglext.completion_token_ids[0]];

/** A request for each of the three OpenAI routes, and the text of its reply. */
export const ROUTES = [
  { path: CHAT, input: { messages: [user('Hi')] }, text: (reply) => reply.choices[0].message.content },
  { path: COMPLETIONS, input: { prompt: 'Hi' }, text: (reply) => reply.choices[0].text },
  { path: RESPONSES, input: { input: 'Hi' }, text: (reply) => reply.output.at(-1).content[0].text },
];

/** The choices of a chat or completions stream, as the reply without streaming has them. */
export function foldChunks(chunks) {
  const choices = [];
  for (const { delta, ...piece } of chunks.flatMap((chunk) => chunk.choices)) {
    choices[piece.index] ??= {};
    if (choices[piece.index].finish_reason) throw new Error(`Choice ${piece.index} went on after its finish`);
    merge(choices[piece.index], delta ? { ...piece, message: delta } : piece);
  }
  for (const { message } of choices) if (message?.tool_calls && !message.content) message.content = null;
  return choices;
}

function merge(whole, piece) {
  for (const [key, value] of Object.entries(piece)) {
    if (key === 'tool_calls') {
      whole[key] ??= [];
      for (const { index, ...call } of value) whole[key][index] = merge(whole[key][index] ?? {}, call);
    } else if (whole[key] === undefined || whole[key] === null) whole[key] = structuredClone(value);
    else if (typeof value === 'string') whole[key] += value;
    else if (Array.isArray(value)) whole[key].push(...value);
    else if (value !== null && typeof value === 'object') merge(whole[key], value);
  }
  return whole;
}
