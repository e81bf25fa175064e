// Owns onnxruntime's handles: nothing outside this folder sees one, but for a device's `Provider`.

import { usableCores } from '../usable-cores.js';
import { type CApi, type Handle, loadCApi } from './c-api.js';
import { CustomDomain, type CustomOperator } from './custom-operators.js';
import type { Graph } from './graph.js';
import type { Provider } from './provider.js';
import { Session } from './session.js';

export interface RuntimeOptions {
  ortLibrary?: string;
  /** The size of the process's one thread pool. The first runtime to open decides it. */
  threads: number;
}

export interface SessionSettings {
  operators?: CustomOperator[];
  /** Runs can be captured as CUDA graphs. */
  captures?: boolean;
}

/** onnxruntime, for one thread. All sessions share a thread pool, so that none spins while another works. */
export class Runtime {
  readonly api: CApi;
  private readonly env: Handle;
  private readonly sessions = new Set<Session>();
  private readonly domains = new Map<CustomOperator[], CustomDomain>();

  constructor(readonly options: RuntimeOptions) {
    const api = loadCApi(options.ortLibrary);
    const threading = api.create('CreateThreadingOptions');
    api.call('SetGlobalIntraOpNumThreads', threading, options.threads);
    api.call('SetGlobalInterOpNumThreads', threading, 1);
    // With more threads than cores, one that spins for work holds up one that has work.
    if (options.threads > usableCores()) api.call('SetGlobalSpinControl', threading, 0);
    const fatalOnly = 4;
    this.env = api.create('CreateEnvWithGlobalThreadPools', fatalOnly, 'tokenwire', threading);
    api.release('ThreadingOptions', threading);
    this.api = api;
  }

  /** Without a provider it runs on the CPU. */
  createSession(
    graph: Graph,
    provider: Provider | undefined,
    { operators, captures = false }: SessionSettings = {},
  ): Session {
    const { api } = this;
    const options = api.create('CreateSessionOptions');
    try {
      api.call('DisablePerSessionThreads', options);
      // A memory plan is kept for every combination of shapes, and ours keep changing.
      api.call('DisableMemPattern', options);
      // A node that a GPU lacks would otherwise run on the CPU without a word.
      if (provider) api.call('AddSessionConfigEntry', options, 'session.disable_cpu_ep_fallback', '1');
      provider?.append(api, options, captures);
      if (operators) {
        const domain = this.domains.get(operators) ?? new CustomDomain(api, operators, this.options.threads);
        this.domains.set(operators, domain);
        api.call('AddCustomOpDomain', options, domain.handle);
      }
      const model = graph.encode();
      const handle = api.create('CreateSessionFromArray', this.env, model, model.length, options);
      const session: Session = new Session(api, handle, provider, () => this.sessions.delete(session));
      this.sessions.add(session);
      return session;
    } finally {
      api.release('SessionOptions', options);
    }
  }

  /** What the open sessions have taken of a CUDA device for the values within a run. They never give any back. */
  arenaBytes(): number {
    return [...this.sessions].reduce((sum, session) => sum + session.arenaBytes(), 0);
  }

  /** A process that has loaded the CUDA provider crashes at exit without this. */
  close(): void {
    for (const session of this.sessions) session.close();
    for (const domain of this.domains.values()) domain.close();
    this.api.release('Env', this.env);
  }
}
