import { setTimeout as sleep } from 'node:timers/promises';
import type { HttpServer } from './server.js';

/** How long a reply that was ended by the deadline has to reach its client. */
const lastWordsMs = 1000;
const pollMs = 20;

/** A connection that has left HTTP, and so the server's care. */
interface Upgraded {
  /** Closes it if it has nothing under way. */
  retire(): void;
  destroy(): void;
}

/** Takes a server out of service without failing a request that can still finish. */
export class Drain {
  begun = false;
  private unanswered = 0;
  private readonly upgraded = new Set<Upgraded>();

  /** While `expectsCalls`, as with an upload that is open, new connections are still taken. */
  constructor(
    private readonly server: HttpServer,
    private readonly expectsCalls = () => false,
  ) {
    server.server.prependListener('request', (_request, response) => {
      // The client's next request then opens a new connection, which the load balancer gives to another gateway.
      if (this.begun) response.setHeader('connection', 'close');
      this.unanswered++;
      response.once('close', () => this.unanswered--);
    });
  }

  /** The drain waits for this connection until the result is called. */
  track(connection: Upgraded): () => void {
    this.upgraded.add(connection);
    return () => this.upgraded.delete(connection);
  }

  /** Serves on for `delayMs`, while load balancers notice. Calls `expire` if requests are left after `timeoutMs` more. */
  async run(delayMs: number, timeoutMs: number, expire: () => void): Promise<void> {
    this.begun = true;
    await sleep(delayMs);
    const deadline = performance.now() + timeoutMs;
    while (this.expectsCalls() && performance.now() < deadline) await sleep(pollMs);
    const closed = this.server.close();
    for (const connection of this.upgraded) connection.retire();
    await this.answered(deadline - performance.now());
    expire();
    await this.answered(lastWordsMs);
    this.server.server.closeAllConnections();
    for (const connection of this.upgraded) connection.destroy();
    await closed;
  }

  private async answered(withinMs: number): Promise<void> {
    const deadline = performance.now() + withinMs;
    while (this.unanswered + this.upgraded.size > 0 && performance.now() < deadline) await sleep(pollMs);
  }
}
