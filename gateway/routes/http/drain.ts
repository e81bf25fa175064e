import { setTimeout as sleep } from 'node:timers/promises';
import type { HttpServer } from './server.js';

/** How long a reply that was ended by the deadline has to reach its client. */
const lastWordsMs = 1000;
const pollMs = 20;

/** Takes a server out of service without failing a request that can still finish. */
export class Drain {
  begun = false;
  private unanswered = 0;

  constructor(private readonly server: HttpServer) {
    server.server.prependListener('request', (_request, response) => {
      // The client's next request then opens a new connection, which the load balancer gives to another gateway.
      if (this.begun) response.setHeader('connection', 'close');
      this.unanswered++;
      response.once('close', () => this.unanswered--);
    });
  }

  /** Serves on for `delayMs`, while load balancers notice. Calls `expire` if requests are left after `timeoutMs` more. */
  async run(delayMs: number, timeoutMs: number, expire: () => void): Promise<void> {
    this.begun = true;
    await sleep(delayMs);
    const closed = this.server.close();
    await this.answered(timeoutMs);
    expire();
    await this.answered(lastWordsMs);
    this.server.server.closeAllConnections();
    await closed;
  }

  private async answered(withinMs: number): Promise<void> {
    const deadline = performance.now() + withinMs;
    while (this.unanswered > 0 && performance.now() < deadline) await sleep(pollMs);
  }
}
