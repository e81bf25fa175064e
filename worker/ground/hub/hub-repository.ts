import type { Readable } from 'node:stream';
import { type Dispatcher, EnvHttpProxyAgent, interceptors, request } from 'undici';
import { COMMIT, type HubSettings } from './hub-settings.js';

/** A file of a repository, as the Hub describes it. */
export interface HubFile {
  name: string;
  commit: string;
  size: number;
  /** On the Hub, SHA-256 for a large file and the git object ID for a small one. A mirror may have its own. */
  etag: string;
}

const MAX_REDIRECTS = 10;

/** Waits as `Retry-After` says, or else for five minutes in all, which is the window of the Hub's rate limit. */
const whileBusy = (errorCodes: string[]) =>
  interceptors.retry({
    statusCodes: [408, 429, 500, 502, 503, 504],
    errorCodes,
    maxRetries: 12,
    minTimeout: 250,
    maxTimeout: 60_000,
  });

const CUT_OFF = [
  'ECONNRESET',
  'EPIPE',
  'ETIMEDOUT',
  'UND_ERR_SOCKET',
  'UND_ERR_BODY_TIMEOUT',
  'UND_ERR_HEADERS_TIMEOUT',
];
const UNREACHABLE = [
  'ECONNREFUSED',
  'ENOTFOUND',
  'EAI_AGAIN',
  'ENETUNREACH',
  'EHOSTUNREACH',
  'UND_ERR_CONNECT_TIMEOUT',
];

/** A large file may be cut off many times. */
const resumes = () =>
  interceptors.retry({
    statusCodes: [],
    errorCodes: CUT_OFF,
    maxRetries: 100,
    minTimeout: 5,
    timeoutFactor: 1.5,
    maxTimeout: 2000,
  });

/**
 * One model on the Hugging Face Hub. Files are asked for by name, as transformers asks for them, since many mirrors have
 * no list of them. The token is not sent on to another origin by a redirect.
 */
export class HubRepository {
  private readonly agent = new EnvHttpProxyAgent({ headersTimeout: 60_000, bodyTimeout: 60_000 });
  private readonly patient = this.agent.compose(whileBusy(['ECONNRESET', 'UND_ERR_SOCKET']));
  /** A download goes on from the byte that it reached. It asks the Hub again, since a redirect's address expires. */
  private readonly downloading = this.agent.compose(
    whileBusy(UNREACHABLE),
    interceptors.redirect({ maxRedirections: MAX_REDIRECTS }),
    resumes(),
  );
  private token: string | undefined;

  constructor(
    private readonly id: string,
    private readonly settings: HubSettings,
    /** With this, a lookup has so many milliseconds, and is not tried twice. */
    private readonly patienceMs?: number,
  ) {
    this.token = settings.token;
  }

  /** Undefined if the revision has no such file. */
  async find(revision: string, name: string): Promise<HubFile | undefined> {
    const signal = this.patienceMs ? AbortSignal.timeout(this.patienceMs) : undefined;
    const options = { method: 'HEAD', dispatcher: signal ? this.agent : this.patient, signal } as const;
    let url = this.address(revision, name);
    let headers: Dispatcher.ResponseData['headers'] = {};
    for (let redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
      const reply = await this.send(url, name, options);
      await reply.body.dump();
      const { location, 'x-error-code': code } = reply.headers;
      if (code === 'RevisionNotFound') throw new Error(`${this.id} has no revision "${revision}".`);
      if (reply.statusCode === 404 && code !== 'RepoNotFound') return undefined;
      if (reply.statusCode >= 400) throw new Error(this.explain(reply.statusCode, code, name));
      headers = { ...headers, ...reply.headers };
      // A redirect to a large file's storage describes the file itself.
      if (location && !headers['x-linked-size']) {
        url = new URL(String(location), url).href;
        continue;
      }
      const commit = String(headers['x-repo-commit'] ?? revision);
      const size = Number(headers['x-linked-size'] ?? reply.headers['content-length']);
      const etag = String(headers['x-linked-etag'] ?? headers.etag ?? '').replace(/^W\/|"/g, '');
      if (COMMIT.test(commit) && Number.isSafeInteger(size)) return { name, commit, size, etag };
      throw new Error(`${this.settings.endpoint} does not give the commit and size of ${name}, as a Hub does.`);
    }
    throw new Error(`${this.settings.endpoint} redirects ${name} of ${this.id} over ${MAX_REDIRECTS} times.`);
  }

  async open({ commit, name }: HubFile): Promise<Readable> {
    const reply = await this.send(this.address(commit, name), name, { method: 'GET', dispatcher: this.downloading });
    if (reply.statusCode === 200) return reply.body;
    await reply.body.dump();
    throw new Error(this.explain(reply.statusCode, reply.headers['x-error-code'], name));
  }

  close(): Promise<void> {
    return this.agent.destroy();
  }

  private address(revision: string, name: string): string {
    const path = [revision, ...name.split('/')].map(encodeURIComponent).join('/');
    return `${this.settings.endpoint}/${this.id}/resolve/${path}`;
  }

  private async send(
    url: string,
    name: string,
    options: { method: 'HEAD' | 'GET'; dispatcher: Dispatcher; signal?: AbortSignal },
  ): Promise<Dispatcher.ResponseData> {
    const { endpoint } = this.settings;
    const token = new URL(url).origin === new URL(endpoint).origin && this.token;
    const headers = { 'user-agent': 'tokenwire', ...(token && { authorization: `Bearer ${token}` }) };
    const reply = await request(url, { ...options, headers }).catch((error) => {
      if (error.statusCode >= 400) throw new Error(this.explain(error.statusCode, undefined, name));
      throw new Error(`Cannot get ${this.id} from ${endpoint}: ${error.message || error.code}.`);
    });
    if (reply.statusCode !== 401 || !token) return reply;
    // The Hub refuses an expired token even for a public model, which needs none.
    await reply.body.dump();
    this.token = undefined;
    return this.send(url, name, options);
  }

  /** For a model that has no config.json, which is all that a mirror may say of one that it lacks. */
  absent(): Error {
    return new Error(this.explain(404, undefined, 'config.json'));
  }

  private explain(status: number, code: unknown, name: string): string {
    const { endpoint, token, anonymous } = this.settings;
    const missing = anonymous ? 'unset HF_HUB_DISABLE_IMPLICIT_TOKEN' : 'set HF_TOKEN';
    const advice = token ? 'check that your token (HF_TOKEN) may read it' : missing;
    if (code === 'GatedRepo') return `${this.id} is gated. Ask for access at ${endpoint}/${this.id}, and ${advice}.`;
    if (![401, 403, 404].includes(status)) return `${endpoint} answered HTTP ${status} for ${name} of ${this.id}.`;
    return `"${this.id}" is neither a folder nor a model at ${endpoint} (HTTP ${status}). If it is private, ${advice}.`;
  }
}
