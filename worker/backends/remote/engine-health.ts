import { setTimeout as delay } from 'node:timers/promises';
import type { Logger } from 'pino';
import type { EngineClient } from './engine-client.js';

const WATCH_INTERVAL_MS = 5_000;
const WAIT_INTERVAL_MS = 500;

/** Follows an engine's health. A check must be answered within `timeoutMs`. */
export class EngineHealth {
  private timer?: NodeJS.Timeout;
  private onLost?: (error: Error) => void;
  private checking = false;
  private excuses = 0;
  private route = '/health';

  constructor(
    private readonly client: EngineClient,
    private readonly timeoutMs: number,
  ) {}

  /** Waits without a limit, since an engine that starts beside the worker may load for many minutes. */
  async untilUp(logger: Logger, rouse: () => Promise<void>): Promise<void> {
    for (let tries = 0; ; tries++) {
      const problem = await this.problem();
      if (!problem) return;
      if (tries % 60 === 0) logger.info({ reason: problem }, 'waiting for the engine');
      await delay(WAIT_INTERVAL_MS);
      // SGLang is unhealthy for as long as it is paused.
      await rouse().catch(() => {});
    }
  }

  watch(route: string, onLost: (error: Error) => void): void {
    this.route = route;
    this.onLost = onLost;
    this.timer = setInterval(() => this.checkNow(), WATCH_INTERVAL_MS);
  }

  /** Asks twice, since one failure may be only a connection that the engine had closed. */
  async checkNow(): Promise<void> {
    if (this.checking) return;
    this.checking = true;
    const problem = (await this.problem()) && (await this.problem());
    this.checking = false;
    if (problem && this.excuses === 0) this.onLost?.(new Error(`The engine failed its health check. ${problem}`));
  }

  /** An engine may answer nothing else while it loads weights. Its death would break off the load itself. */
  async excuse<Result>(load: () => Promise<Result>): Promise<Result> {
    this.excuses++;
    try {
      return await load();
    } finally {
      this.excuses--;
    }
  }

  close(): Promise<void> {
    clearInterval(this.timer);
    this.onLost = undefined;
    return this.client.close();
  }

  private problem(): Promise<string | undefined> {
    return this.client.text(this.route, undefined, { signal: AbortSignal.timeout(this.timeoutMs) }).then(
      () => undefined,
      (error: Error) => error.message,
    );
  }
}
