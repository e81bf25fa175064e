import { Piscina } from 'piscina';

type Tasks<Module> = Record<keyof Module, (input: never) => unknown>;

/** Runs JavaScript whose cost grows with a request's size away from the event loop, where it would stall streams. */
export class TextThreads {
  /** A thread that waits collects no garbage, so it is ended soon, which gives all its memory back. */
  private readonly pool = new Piscina({ minThreads: 0, maxThreads: 2, idleTimeout: 10_000 });

  /** Returns a function that calls one of the exports of the module at `url` on a thread. */
  tasksOf<Module extends Tasks<Module>>(url: URL) {
    return <Name extends keyof Module & string>(
      name: Name,
      input: Parameters<Module[Name]>[0],
    ): Promise<ReturnType<Module[Name]>> => this.pool.run(input, { name, filename: url.href });
  }

  close(): Promise<void> {
    return this.pool.destroy();
  }
}
