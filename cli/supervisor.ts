import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import type { WorkerOptions } from './worker-flags.js';

/** What a child process is asked to do. */
export type ChildTask = { worker: WorkerOptions } | { gpusOf: { ortLibrary?: string } };

const longestBackoffMs = 30_000;
const stopGraceMs = 5000;

/** A child ends when this process does, even by SIGKILL, because it exits when its channel closes. */
function spawnChild(task: ChildTask): ChildProcess {
  const child = fork(new URL('./child.js', import.meta.url));
  child.send(task);
  return child;
}

/** Resolves to the child's first message, or to undefined if it exits without one. */
function firstMessage<Message>(child: ChildProcess): Promise<Message | undefined> {
  return new Promise((resolve, reject) => {
    child.once('message', (message) => resolve(message as Message));
    child.once('close', () => resolve(undefined)).on('error', reject);
  });
}

/** Asks a child, since the gateway's process never loads onnxruntime. */
export async function countGpus(ortLibrary: string | undefined): Promise<number> {
  return (await firstMessage<{ gpus: number }>(spawnChild({ gpusOf: { ortLibrary } })))?.gpus ?? 0;
}

/** Runs worker processes, and starts one again when it dies. */
export class Supervisor {
  private readonly children = new Map<ChildProcess, string | undefined>();
  private stopped = false;
  private announce: (addresses: string[]) => void = () => {};

  constructor(private readonly logger: Logger) {}

  /** Resolves when all are ready. A worker that cannot start the first time is not tried again. */
  async start(workers: WorkerOptions[], announce: (addresses: string[]) => void): Promise<void> {
    this.announce = announce;
    const started = workers.map(async (options) => {
      const { ready, exited } = this.launch(options);
      if (!(await ready) && !this.stopped) throw new Error('A worker could not start.');
      void this.keepAlive(options, exited);
    });
    await Promise.all(started);
  }

  async stop(): Promise<void> {
    this.stopped = true;
    const stopping = [...this.children.keys()].map(async (child) => {
      const force = setTimeout(() => child.kill('SIGKILL'), stopGraceMs);
      child.kill('SIGTERM');
      await once(child, 'exit');
      clearTimeout(force);
    });
    await Promise.all(stopping);
  }

  private async keepAlive(options: WorkerOptions, first: Promise<unknown[]>): Promise<void> {
    for (let exited = first, failures = 0; ; ) {
      const [code, signal] = await exited;
      if (this.stopped) return;
      this.logger.warn({ code, signal }, 'a worker exited; starting it again');
      await sleep(Math.min(250 * 2 ** failures, longestBackoffMs));
      if (this.stopped) return;
      const next = this.launch(options);
      exited = next.exited;
      failures = (await next.ready) ? 0 : failures + 1;
    }
  }

  private launch(worker: WorkerOptions) {
    const child = spawnChild({ worker });
    const publish = () => this.announce([...this.children.values()].flatMap((address) => address ?? []));
    this.children.set(child, undefined);
    const exited = once(child, 'exit').finally(() => {
      this.children.delete(child);
      if (!this.stopped) publish();
    });
    const ready = firstMessage<{ port: number }>(child).then((message) => {
      if (!message || !this.children.has(child)) return false;
      this.children.set(child, `${worker.host}:${message.port}`);
      publish();
      return true;
    });
    return { ready, exited };
  }
}
