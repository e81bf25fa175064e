// Fetches an image for a client, who must not reach anything through the gateway that its operator has not listed.
import { limits } from '../../../ground/limits.js';
import { ImageProblem } from './image-file.js';

const PATIENCE_MS = 30_000;
const MOST_REDIRECTS = 3;
const REDIRECTS = [301, 302, 303, 307, 308];

/** Brings `HOST` or `HOST:PORT` to the spelling that URLs are compared in. Throws if it is anything else. */
export function normalHost(entry: string): string {
  const url = URL.parse(`http://${entry}`);
  if (!url || /[/\\?#@*]/.test(entry))
    throw new Error('Expected HOST or HOST:PORT, without a scheme, path or wildcard.');
  return /:\d+$/.test(entry) ? `${url.hostname}:${url.port || 80}` : url.hostname;
}

export class ImageDownloads {
  private readonly hosts: Set<string>;

  /** A host that is listed without a port stands for the usual ports of HTTP and HTTPS. */
  constructor(hosts: string[]) {
    this.hosts = new Set(hosts.map(normalHost));
  }

  /** Throws unless the URL may be fetched. */
  allowed(address: string, base?: URL): URL {
    const url = URL.parse(address, base?.href);
    const how = base ? 'is redirected to' : 'has';
    if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password) {
      throw new ImageProblem(`${how} a URL that is not plain http or https. Send the image as a data URL`);
    }
    const port = url.port || (url.protocol === 'https:' ? 443 : 80);
    if (this.hosts.has(url.host) || this.hosts.has(`${url.hostname}:${port}`)) return url;
    throw new ImageProblem(
      `${how} a URL on ${url.host}, which --allowed-media-domains does not list. Send the image as a data URL`,
    );
  }

  /** `signal` gives the download up. */
  async fetch(address: string, signal: AbortSignal): Promise<Buffer> {
    const first = this.allowed(address);
    const late = AbortSignal.timeout(PATIENCE_MS);
    try {
      return await this.follow(first, AbortSignal.any([signal, late]));
    } catch (error) {
      if (error instanceof ImageProblem) throw error;
      const cause = (error as { cause?: { code?: string } }).cause?.code ?? 'no answer';
      const reason = late.aborted ? `it took over ${PATIENCE_MS / 1000} seconds` : cause;
      throw new ImageProblem(`could not be fetched from ${first.host} (${reason})`);
    }
  }

  private async follow(url: URL, signal: AbortSignal): Promise<Buffer> {
    for (let redirects = 0; redirects <= MOST_REDIRECTS; redirects++) {
      const response = await fetch(url, { redirect: 'manual', signal });
      if (response.ok) return readBody(response);
      await response.body?.cancel();
      const location = REDIRECTS.includes(response.status) && response.headers.get('location');
      if (!location) throw new ImageProblem(`could not be fetched from ${url.host} (HTTP ${response.status})`);
      url = this.allowed(location, url);
    }
    throw new ImageProblem(`is redirected more than ${MOST_REDIRECTS} times`);
  }
}

async function readBody({ body }: Response): Promise<Buffer> {
  const chunks: Uint8Array[] = [];
  let length = 0;
  for await (const chunk of body ?? []) {
    length += chunk.length;
    if (length > limits.imageBytes) throw new ImageProblem(`has more than the limit of ${limits.imageBytes} bytes`);
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}
