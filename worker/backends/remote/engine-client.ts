import { createParser } from 'eventsource-parser';
import { Agent, request } from 'undici';
import { v1 } from '../../../proto/contract.js';
import { Refusal, unavailable } from '../../ground/refusal.js';

const { ERROR_CODE_INTERNAL, ERROR_CODE_INVALID, ERROR_CODE_OVERLOADED, ERROR_CODE_UNAVAILABLE } = v1.ErrorCode;

const CODES: Record<number, v1.ErrorCode> = {
  400: ERROR_CODE_INVALID,
  422: ERROR_CODE_INVALID,
  429: ERROR_CODE_OVERLOADED,
  502: ERROR_CODE_UNAVAILABLE,
  503: ERROR_CODE_OVERLOADED,
};

/** An engine's complaint, with the code that its HTTP status stands for. */
export class EngineError extends Refusal {
  constructor(
    readonly status: number,
    message: string,
    keyFlag = '--engine-api-key',
  ) {
    // A proxy's refusal may quote the key. vLLM's 403 is about a route that it was started without.
    const ofKey = status === 401 || (status === 403 && !message.includes('--enable-scale-out'));
    const reason = ofKey ? `give its key as ${keyFlag}` : message.slice(0, 500);
    super(`The engine answered ${status}: ${reason}`, '', CODES[status] ?? ERROR_CODE_INTERNAL);
  }
}

/** Undefined if the engine answers with one of these statuses. */
export function unlessStatus<Answer>(statuses: number[], call: Promise<Answer>): Promise<Answer | undefined> {
  return call.catch((error) => {
    if (error instanceof EngineError && statuses.includes(error.status)) return undefined;
    throw error;
  });
}

function lost(reason: string): Refusal {
  return unavailable(`The engine cannot be reached: ${reason}`);
}

function broken(error: NodeJS.ErrnoException): never {
  throw error instanceof Refusal ? error : lost(error.message || String(error.code));
}

/** What goes with a request besides its body. */
export interface CallOptions {
  signal?: AbortSignal;
  headers?: Record<string, string>;
  /** SGLang opens the route only to its admin key. */
  admin?: boolean;
}

/** HTTP to an engine. Every failure is a `Refusal`. A request has no time limit, since it may queue in the engine. */
export class EngineClient {
  private readonly agent = new Agent({ headersTimeout: 0, bodyTimeout: 0 });

  constructor(
    private readonly url: string,
    private readonly apiKey?: string,
    private readonly adminKey?: string,
  ) {}

  /** Gets the path, or posts to it if there is a body. */
  async text(path: string, body?: object, options?: CallOptions): Promise<string> {
    return (await this.send(path, body, options)).text().catch(broken);
  }

  async json<Answer>(path: string, body?: object, options?: CallOptions): Promise<Answer> {
    return JSON.parse(await this.text(path, body, options));
  }

  /** The events of a streamed answer. Leaving the loop early hangs up, which both engines take as a cancel. */
  async *events<Event>(path: string, body: object, options: CallOptions): AsyncGenerator<Event> {
    const stream = await this.send(path, body, options);
    const events: string[] = [];
    const parser = createParser({ onEvent: ({ data }) => data === '[DONE]' || events.push(data) });
    const decoder = new TextDecoder();
    try {
      for await (const bytes of stream) {
        parser.feed(decoder.decode(bytes, { stream: true }));
        for (const data of events.splice(0)) {
          const event = JSON.parse(data);
          if (event.error) throw new EngineError(event.error.code ?? 400, event.error.message);
          yield event;
        }
      }
    } catch (error) {
      broken(error as Error);
    }
  }

  close(): Promise<void> {
    return this.agent.destroy();
  }

  private async send(path: string, body?: object, { signal, headers, admin }: CallOptions = {}) {
    const key = (admin && this.adminKey) || this.apiKey;
    const reply = await request(this.url + path, {
      dispatcher: this.agent,
      signal,
      method: body ? 'POST' : 'GET',
      body: body && JSON.stringify(body),
      headers: {
        ...headers,
        ...(body && { 'content-type': 'application/json' }),
        ...(key && { authorization: `Bearer ${key}` }),
      },
    }).catch(broken);
    if (reply.statusCode === 200) return reply.body;
    const text = await reply.body.text().catch(broken);
    throw new EngineError(reply.statusCode, messageIn(text) || path, admin ? '--engine-admin-key' : undefined);
  }
}

function messageIn(text: string): string {
  try {
    const body = JSON.parse(text);
    return body.error?.message ?? body.error_message ?? body.message ?? text;
  } catch {
    return text;
  }
}
