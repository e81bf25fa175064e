import type { LookupAddress } from 'node:dns';
import { lookup } from 'node:dns/promises';
import type { Logger } from 'pino';

export type Resolver = (name: string) => Promise<LookupAddress[]>;

/** The system's resolver, because a short Service name needs its search domains. */
export const systemResolver: Resolver = (name) => lookup(name, { all: true });

export interface Endpoint {
  /** `HOST:PORT`. */
  address: string;
  /** The name that the address was found under, which is the one in the worker's certificate. */
  name?: string;
}

interface Source {
  dns: boolean;
  host: string;
  port: number;
  endpoints: Endpoint[];
}

function parseSource(text: string): Source {
  const [, dns, host, digits] = /^(dns:)?([\w.-]+|\[[\da-f:.]+\]):(\d+)$/i.exec(text) ?? [];
  const port = Number(digits);
  if (!host || port < 1 || port > 65_535) {
    throw new Error(`--worker ${JSON.stringify(text)}: expected HOST:PORT or dns:NAME:PORT`);
  }
  return { dns: Boolean(dns), host, port, endpoints: dns ? [] : [{ address: `${host}:${port}` }] };
}

/** Turns `--worker` values into endpoints, and follows the DNS names among them. */
export class Discovery {
  private sources: Source[] = [];
  private timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly intervalMs: number,
    private readonly resolver: Resolver,
    private readonly logger: Logger,
    private readonly isConnected: (endpoint: Endpoint) => boolean,
    private readonly onEndpoints: (endpoints: Endpoint[]) => void,
  ) {}

  follow(workers: string[]): void {
    const sources = workers.map(parseSource);
    this.close();
    this.sources = sources;
    void this.refresh(sources);
  }

  close(): void {
    clearTimeout(this.timer);
    this.sources = [];
  }

  private async refresh(sources: Source[]): Promise<void> {
    const named = sources.filter((source) => source.dns);
    if (named.length > 0) await Promise.all(named.map((source) => this.resolve(source)));
    if (sources !== this.sources) return;
    this.onEndpoints(sources.flatMap((source) => source.endpoints));
    if (named.length > 0) this.timer = setTimeout(() => this.refresh(sources), this.intervalMs);
  }

  private async resolve(source: Source): Promise<void> {
    const { host: name, port } = source;
    try {
      const found = await this.resolver(name);
      // A dual-stack Service lists each worker once in each family.
      const ipv4 = found.filter(({ family }) => family === 4).map(({ address }) => address);
      const hosts = ipv4.length > 0 ? ipv4 : found.map(({ address }) => `[${address}]`);
      source.endpoints = hosts.map((host) => ({ address: `${host}:${port}`, name }));
    } catch (error) {
      // A Service with no pod has no name, but a resolver that has just restarted says the same. So the workers that
      // still answer stay, and the addresses of the others, which may be given to anyone, go.
      if ((error as NodeJS.ErrnoException).code === 'ENOTFOUND')
        source.endpoints = source.endpoints.filter(this.isConnected);
      else this.logger.warn({ name, reason: String(error) }, 'DNS lookup failed; keeping the last answer');
    }
  }
}
