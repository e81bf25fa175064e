import { Piscina } from 'piscina';

type Tasks<Module> = Record<keyof Module, (input: never) => unknown>;

/** Runs JavaScript whose cost grows with a request's size away from the event loop, where it would stall streams. */
export class TextThreads {
  /** A thread that waits collects no garbage, so it is ended soon, which gives all its memory back. */
  private readonly pools = {
    shared: new Piscina({ minThreads: 0, maxThreads: 2, idleTimeout: 10_000 }),
    fresh: new Piscina({ minThreads: 0, maxThreads: 1, idleTimeout: 0 }),
  };

  /** Returns a function that calls one of the exports of the module at `url` on a thread. A `fresh` one ends with its work. */
  tasksOf<Module extends Tasks<Module>>(url: URL, pool: 'shared' | 'fresh' = 'shared') {
    return <Name extends keyof Module & string>(
      name: Name,
      input: Parameters<Module[Name]>[0],
    ): Promise<ReturnType<Module[Name]>> => this.pools[pool].run(input, { name, filename: url.href });
  }

  async close(): Promise<void> {
    await Promise.all(Object.values(this.pools).map((pool) => pool.destroy()));
  }
}
