import type { Readable } from 'node:stream';
import LinkHeader from 'http-link-header';
import { type Dispatcher, EnvHttpProxyAgent, interceptors, request } from 'undici';
import { z } from 'zod';
import { COMMIT, type HubSettings } from './hub-settings.js';

/** A file at the top of a repository. */
export interface HubFile {
  name: string;
  size: number;
  /** SHA-256 for a large file and the git object ID for a small one. The cache names its blobs by it. */
  hash: string;
}

const revisionSchema = z.object({ sha: z.string().regex(COMMIT) });
const treeSchema = z.array(
  z.object({
    type: z.string(),
    path: z.string(),
    size: z.number(),
    oid: z.string(),
    lfs: z.object({ oid: z.string() }).nullish(),
  }),
);

const redirects = () => interceptors.redirect({ maxRedirections: 10 });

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

/** One model on the Hugging Face Hub. The token is not sent on to another origin by a redirect or a link. */
export class HubRepository {
  private readonly agent = new EnvHttpProxyAgent({ headersTimeout: 60_000, bodyTimeout: 60_000 });
  private readonly hurried = this.agent.compose(redirects());
  private readonly patient = this.agent.compose(whileBusy(['ECONNRESET', 'UND_ERR_SOCKET']), redirects());
  /** A download goes on from the byte that it reached. It asks the Hub again, since a redirect's address expires. */
  private readonly downloading = this.agent.compose(whileBusy(UNREACHABLE), redirects(), resumes());

  constructor(
    private readonly id: string,
    private readonly settings: HubSettings,
  ) {}

  /** With a `deadline`, nothing is tried twice. */
  async list(revision: string, deadline?: AbortSignal): Promise<{ commit: string; files: HubFile[] }> {
    const get = (url: string) =>
      this.get(url, `revision "${revision}"`, deadline ? this.hurried : this.patient, deadline);
    const api = `${this.settings.endpoint}/api/models/${this.id}`;
    const { sha } = revisionSchema.parse(
      await (await get(`${api}/revision/${encodeURIComponent(revision)}`)).body.json(),
    );
    const files: HubFile[] = [];
    for (let page: string | undefined = `${api}/tree/${sha}?recursive=true`; page; ) {
      const { body, headers } = await get(page);
      for (const { type, path, size, oid, lfs } of treeSchema.parse(await body.json())) {
        if (type === 'file') files.push({ name: path, size, hash: lfs?.oid ?? oid });
      }
      const [next] = LinkHeader.parse(String(headers.link ?? '')).rel('next');
      page = next && new URL(next.uri, page).href;
    }
    return { commit: sha, files };
  }

  async open(commit: string, name: string): Promise<Readable> {
    const path = `${this.id}/resolve/${commit}/${name.split('/').map(encodeURIComponent).join('/')}`;
    return (await this.get(`${this.settings.endpoint}/${path}`, `file ${name}`, this.downloading)).body;
  }

  close(): Promise<void> {
    return this.agent.destroy();
  }

  private async get(url: string, subject: string, dispatcher: Dispatcher, signal?: AbortSignal) {
    const { endpoint, token } = this.settings;
    const trusted = new URL(url).origin === new URL(endpoint).origin;
    const headers = { 'user-agent': 'tokenwire', ...(token && trusted && { authorization: `Bearer ${token}` }) };
    const reply = await request(url, { dispatcher, headers, signal }).catch((error) => {
      if (error.statusCode >= 400) throw new Error(this.explain(error.statusCode, undefined, subject));
      throw new Error(`Cannot get ${this.id} from ${endpoint}: ${error.message || error.code}.`);
    });
    if (reply.statusCode === 200) return reply;
    await reply.body.dump();
    throw new Error(this.explain(reply.statusCode, reply.headers['x-error-code'], subject));
  }

  private explain(status: number, code: unknown, subject: string): string {
    const { endpoint, token, anonymous } = this.settings;
    const missing = anonymous ? 'unset HF_HUB_DISABLE_IMPLICIT_TOKEN' : 'set HF_TOKEN';
    const advice = token ? 'check that your token (HF_TOKEN) may read it' : missing;
    if (code === 'GatedRepo') return `${this.id} is gated. Ask for access at ${endpoint}/${this.id}, and ${advice}.`;
    if (code === 'RevisionNotFound' || code === 'EntryNotFound') return `${this.id} has no ${subject}.`;
    if (![401, 403, 404].includes(status)) return `${endpoint} answered HTTP ${status} for ${subject} of ${this.id}.`;
    return `"${this.id}" is neither a folder nor a model at ${endpoint} (HTTP ${status}). If it is private, ${advice}.`;
  }
}
