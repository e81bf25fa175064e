import { type ChildProcess, fork } from 'node:child_process';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import type { WorkerOptions } from './worker-flags.js';

/** What a child process is asked to do. */
export type ChildTask = { worker: WorkerOptions } | { gpusOf: { ortLibrary?: string } };

const longestBackoffMs = 30_000;
const stopGraceMs = 5000;

/** How a child ended, or why it never began. */
type Exit = { code: number | null; signal: NodeJS.Signals | null } | { err: unknown };

interface Child<Message> {
  /** Resolves to its first message, or to undefined if it ends without one. */
  message: Promise<Message | undefined>;
  exited: Promise<Exit>;
  kill(signal: NodeJS.Signals): void;
}

/**
 * Never throws or rejects: a child that cannot be forked has simply exited. A child ends when this process does, even by
 * SIGKILL, because it exits when its channel closes.
 */
function spawnChild<Message>(task: ChildTask): Child<Message> {
  let child: ChildProcess;
  try {
    child = fork(new URL('./child.js', import.meta.url));
  } catch (err) {
    return { message: Promise.resolve(undefined), exited: Promise.resolve({ err }), kill() {} };
  }
  const exited = new Promise<Exit>((resolve) => {
    child.once('exit', (code, signal) => resolve({ code, signal }));
    // For a process that exists, an error is only a message or a signal that did not reach it, and its exit follows.
    child.on('error', (err) => child.pid === undefined && resolve({ err }));
  });
  const message = new Promise<Message | undefined>((resolve) => {
    child.once('message', (first) => resolve(first as Message)).once('close', () => resolve(undefined));
    if (child.pid === undefined) resolve(undefined);
    else child.send(task);
  });
  return { message, exited, kill: (signal) => child.pid !== undefined && child.kill(signal) };
}

/** Asks a child, since the gateway's process never loads onnxruntime. */
export async function countGpus(ortLibrary: string | undefined): Promise<number> {
  const child = spawnChild<{ gpus: number }>({ gpusOf: { ortLibrary } });
  const exit = await child.exited;
  if ('err' in exit) throw exit.err;
  return (await child.message)?.gpus ?? 0;
}

/** Runs worker processes, and starts one again when it dies. */
export class Supervisor {
  private readonly children = new Map<Child<unknown>, string | undefined>();
  private stopped = false;
  private announce: (addresses: string[]) => void = () => {};

  constructor(private readonly logger: Logger) {}

  /** Resolves when all are ready. A worker that cannot start the first time is not tried again. Addresses are as `--worker` takes them. */
  async start(workers: WorkerOptions[], announce: (addresses: string[]) => void): Promise<void> {
    this.announce = announce;
    const started = workers.map(async (options) => {
      const { ready, exited } = this.launch(options);
      if (!(await ready) && !this.stopped) {
        const exit = await exited;
        throw 'err' in exit ? exit.err : new Error('A worker could not start.');
      }
      void this.keepAlive(options, exited);
    });
    await Promise.all(started);
  }

  async stop(): Promise<void> {
    this.stopped = true;
    const stopping = [...this.children.keys()].map(async (child) => {
      const force = setTimeout(() => child.kill('SIGKILL'), stopGraceMs);
      child.kill('SIGTERM');
      await child.exited;
      clearTimeout(force);
    });
    await Promise.all(stopping);
  }

  private async keepAlive(options: WorkerOptions, first: Promise<Exit>): Promise<void> {
    for (let exited = first, failures = 0; ; ) {
      const exit = await exited;
      if (this.stopped) return;
      this.logger.warn(exit, 'a worker exited; starting it again');
      await sleep(Math.min(250 * 2 ** failures, longestBackoffMs));
      if (this.stopped) return;
      const next = this.launch(options);
      exited = next.exited;
      failures = (await next.ready) ? 0 : failures + 1;
    }
  }

  private launch(worker: WorkerOptions) {
    const child = spawnChild<{ port: number }>({ worker });
    const publish = () => this.announce([...this.children.values()].flatMap((address) => address ?? []));
    this.children.set(child, undefined);
    const exited = child.exited.finally(() => {
      this.children.delete(child);
      if (!this.stopped) publish();
    });
    const ready = child.message.then((message) => {
      if (!message || !this.children.has(child)) return false;
      this.children.set(child, `${worker.pool ? `${worker.pool}=` : ''}${worker.host}:${message.port}`);
      publish();
      return true;
    });
    return { ready, exited };
  }
}
