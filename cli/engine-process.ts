// A vLLM or SGLang that a worker starts for itself. The two end together, so a supervisor restarts both.
import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { type AddressInfo, createServer } from 'node:net';
import { basename, resolve } from 'node:path';
import { setTimeout as delay } from 'node:timers/promises';
import type { Logger } from 'pino';
import { MOST_ALTERNATIVES } from '../proto/contract.js';
import { engineLaunch } from '../worker/backends/remote/engine-launch.js';
import { expandHome } from '../worker/ground/hub/hub-settings.js';
import { afterExit } from './after-exit.js';
import { adapterLimitsOf, type WorkerOptions } from './worker-flags.js';

/** Less than a supervisor gives a worker to stop. */
const STOP_GRACE_MS = 4000;
/** NVIDIA's, AMD's, and that of Windows' Linux subsystem. */
const GPU_DRIVERS = ['/dev/nvidiactl', '/dev/kfd', '/dev/dxg'];

export interface EngineProcess {
  /** The worker's options for reaching it, less those that the engine has taken over. */
  options: WorkerOptions;
  /** Resolves once it has ended, or could not begin. */
  ended: Promise<Error>;
  stop(): Promise<void>;
}

/** `folder` has the model's tokenizer. */
export async function startEngine(
  engine: 'vllm' | 'sglang',
  options: WorkerOptions,
  folder: string,
  logger: Logger,
): Promise<EngineProcess> {
  const port = await freePort();
  const key = randomUUID();
  // A Hub model's folder is named for its commit, so the weights are those that go with the tokenizer.
  const isFolder = resolve(expandHome(options.model)) === folder;
  const source = isFolder ? { model: folder, revision: undefined } : { revision: basename(folder) };
  const onGpu = options.device !== 'cpu' && GPU_DRIVERS.some((path) => existsSync(path));
  const adapterLimits = adapterLimitsOf(options);
  const settings = { ...options, ...source, port, key, onGpu, adapterLimits, maxLogprobs: MOST_ALTERNATIVES };
  const { command, args, env } = engineLaunch(engine, settings, options.engineArg);

  // It leads a process group, which its own children are ended with. Standard output is kept for our JSON lines.
  const child = spawn(command, args, {
    env: { ...process.env, ...env, ...(options.engineGpus && { CUDA_VISIBLE_DEVICES: options.engineGpus }) },
    stdio: ['ignore', process.stderr, process.stderr],
    detached: true,
  });
  // The operator's words may hold a secret.
  const flags = args.flatMap((word) => /^--[\w-]+/.exec(word) ?? []);
  logger.info({ command, flags, port, enginePid: child.pid }, 'starting the engine');
  if (child.pid) afterExit('kill -s KILL -- "-$0"', String(child.pid));
  const ended = once(child, 'exit').then(
    ([code, signal]) => new Error(`${command} ended with ${signal ?? `status ${code}`}. Its own output says why.`),
    ({ message }: Error) =>
      new Error(`Cannot run ${command} (${message}). Put it on the PATH, or name a running engine with --engine-url.`),
  );
  return {
    options: {
      ...options,
      device: options.device === 'cpu' ? 'auto' : options.device,
      gpuMemoryUtilization: undefined,
      enforceEager: undefined,
      engineUrl: `http://127.0.0.1:${port}`,
      ...(engine === 'vllm' ? { engineApiKey: key } : { engineAdminKey: key }),
    },
    ended,
    async stop() {
      child.kill('SIGTERM');
      await Promise.race([ended, delay(STOP_GRACE_MS)]);
    },
  };
}

/** Neither engine reports the port that it was given by the system. */
async function freePort(): Promise<number> {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address() as AddressInfo;
  await once(server.close(), 'close');
  return port;
}
