import { Piscina } from 'piscina';
import type * as tasks from './text-tasks.js';

type Tasks = typeof tasks;

/** Runs JavaScript whose cost grows with a request's size away from the event loop, where it would stall streams. */
export class TextThreads {
  private readonly pool = new Piscina({
    filename: new URL('./text-tasks.js', import.meta.url).href,
    minThreads: 0,
    maxThreads: 2,
    idleTimeout: 600_000,
  });

  run<Name extends keyof Tasks>(name: Name, input: Parameters<Tasks[Name]>[0]): Promise<ReturnType<Tasks[Name]>> {
    return this.pool.run(input, { name });
  }

  close(): Promise<void> {
    return this.pool.destroy();
  }
}
