import type { Readable } from 'node:stream';
import { type Dispatcher, EnvHttpProxyAgent, interceptors, request } from 'undici';
import { z } from 'zod';
import type { HubSettings } from './hub-settings.js';

/** A file at the top of a repository. */
export interface HubFile {
  name: string;
  size: number;
  /** SHA-256 for a large file and the git object ID for a small one. The cache names its blobs by it. */
  hash: string;
}

export const COMMIT = /^[0-9a-f]{40}$/;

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

/** One model on the Hugging Face Hub. The token is not sent on to another origin by a redirect. */
export class HubRepository {
  private readonly agent = new EnvHttpProxyAgent();
  private readonly listing = this.agent.compose(interceptors.redirect({ maxRedirections: 10 }));
  /** A download that is cut off goes on from the byte that it reached. */
  private readonly downloading = this.agent.compose(
    interceptors.retry({ maxRetries: 3, minTimeout: 100, timeoutFactor: 4 }),
    interceptors.redirect({ maxRedirections: 10 }),
  );

  constructor(
    private readonly id: string,
    private readonly settings: HubSettings,
  ) {}

  async list(revision: string, signal: AbortSignal): Promise<{ commit: string; files: HubFile[] }> {
    const json = async (path: string) =>
      (await this.get(`api/models/${this.id}/${path}`, `revision "${revision}"`, this.listing, signal)).json();
    const { sha } = revisionSchema.parse(await json(`revision/${encodeURIComponent(revision)}`));
    const files = treeSchema
      .parse(await json(`tree/${sha}?recursive=true`))
      .filter((entry) => entry.type === 'file')
      .map((entry) => ({ name: entry.path, size: entry.size, hash: entry.lfs?.oid ?? entry.oid }));
    return { commit: sha, files };
  }

  open(commit: string, name: string): Promise<Readable> {
    return this.get(
      `${this.id}/resolve/${commit}/${name.split('/').map(encodeURIComponent).join('/')}`,
      `file ${name}`,
      this.downloading,
    );
  }

  close(): Promise<void> {
    return this.agent.destroy();
  }

  private async get(path: string, subject: string, dispatcher: Dispatcher, signal?: AbortSignal) {
    const { endpoint, token } = this.settings;
    const headers = { 'user-agent': 'tokenwire', ...(token && { authorization: `Bearer ${token}` }) };
    const reply = await request(`${endpoint}/${path}`, { dispatcher, headers, signal }).catch((error) => {
      throw new Error(`Cannot get ${this.id} from ${endpoint}: ${error.message || error.code}.`);
    });
    if (reply.statusCode === 200) return reply.body;
    await reply.body.dump();
    throw new Error(this.explain(reply.statusCode, reply.headers['x-error-code'], subject));
  }

  private explain(status: number, code: unknown, subject: string): string {
    const { endpoint, token } = this.settings;
    const advice = token ? 'check that your token (HF_TOKEN) may read it' : 'set HF_TOKEN';
    if (code === 'GatedRepo') return `${this.id} is gated. Ask for access at ${endpoint}/${this.id}, and ${advice}.`;
    if (code === 'RevisionNotFound' || code === 'EntryNotFound') return `${this.id} has no ${subject}.`;
    if (![401, 403, 404].includes(status)) return `${endpoint} answered HTTP ${status} for ${subject} of ${this.id}.`;
    return `"${this.id}" is neither a folder nor a model at ${endpoint} (HTTP ${status}). If it is private, ${advice}.`;
  }
}
