/** Starts Tokenwire's commands as real processes. None outlives the process that started it. */
import { spawn } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';

const MAIN = fileURLToPath(new URL('../../dist/cli/main.js', import.meta.url));

/** Each child leads a process group, so that its own children can be ended with it. */
const groups = new Set();
process.on('exit', () => groups.forEach(killGroup));
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.once(signal, () => process.exit(1));

function killGroup(pid) {
  groups.delete(pid);
  try {
    process.kill(-pid, 'SIGKILL');
  } catch (error) {
    if (error.code !== 'ESRCH') throw error;
  }
}

/**
 * Spawns any program. `options` are spawn's, with `env` added to this process's environment.
 * `output()` is all that it has printed. `stop(signal)` resolves to the exit code, or to the signal that ended it.
 */
export function startProcess(command, args, { env, ...options } = {}) {
  const child = spawn(command, args.map(String), {
    stdio: ['ignore', 'pipe', 'pipe'],
    detached: true,
    env: { ...process.env, ...env },
    ...options,
  });
  let output = '';
  for (const stream of [child.stdout, child.stderr]) {
    stream?.setEncoding('utf8').on('data', (text) => {
      output += text;
    });
  }
  if (child.pid) groups.add(child.pid);
  child.once('exit', () => killGroup(child.pid));
  const exited = once(child, 'close').then(([code, signal]) => code ?? signal);
  const stop = (signal = 'SIGKILL') => {
    child.kill(signal);
    return exited;
  };
  return { child, exited, stop, output: () => output };
}

/**
 * Resolves when the command is ready, to startProcess's result with `port`, `url`, `address` (host:port) and `logs`
 * (the parsed JSON lines of stdout, which keep growing). `stop()` kills at once; `stop('SIGTERM')` drains.
 * The option `main` names another build's entry point.
 */
function startCommand(command, readyMessage, args = [], { main = MAIN, ...options } = {}) {
  const namesPort = args.some((arg) => /^--port(=|$)/.test(arg));
  const started = startProcess(
    process.execPath,
    [...process.execArgv, main, command, ...args, ...(namesPort ? [] : ['--port', 0])],
    options,
  );
  const logs = [];
  return new Promise((resolve, reject) => {
    createInterface({ input: started.child.stdout }).on('line', (line) => {
      if (!line.startsWith('{') || !line.endsWith('}')) return;
      const entry = JSON.parse(line);
      logs.push(entry);
      if (entry.msg !== readyMessage) return;
      const address = `127.0.0.1:${entry.port}`;
      resolve({ ...started, port: entry.port, address, url: `http://${address}`, logs });
    });
    started.exited.then((code) => {
      reject(new Error(`tokenwire ${command} exited with ${code} before it was ready:\n${started.output()}`));
    }, reject);
  });
}

export const startWorker = (args, options) => startCommand('worker', 'worker ready', args, options);
export const startGateway = (args, options) => startCommand('gateway', 'gateway ready', args, options);
export const startServe = (args, options) => startCommand('serve', 'gateway ready', args, options);

/** Whether a server that was just told to listen could. */
const listens = (server) => once(server, 'listening').then(Boolean, () => false);

/**
 * A loopback port that stays free for its caller, also while a program restarts on it. It lies below the range from which
 * the system serves port 0 and outgoing connections. Holding its UDP twin keeps every other call away, in any process.
 * Prefer port 0 where the program reports its port.
 */
export async function freePort() {
  for (;;) {
    const port = randomInt(10_000, 32_768);
    const claim = createSocket('udp4').bind(port, '127.0.0.1').unref();
    if (await listens(claim)) {
      const server = createServer().listen(port, '127.0.0.1');
      if (await listens(server)) return once(server.close(), 'close').then(() => port);
    }
    claim.close();
  }
}

/** Polls until the condition gives a truthy value, and returns it. A condition that throws is not yet met. */
export async function until(condition, { timeout = 60_000, interval = 20 } = {}) {
  const deadline = Date.now() + timeout;
  let cause;
  while (Date.now() < deadline) {
    try {
      const value = await condition();
      if (value) return value;
    } catch (error) {
      cause = error;
    }
    await sleep(interval);
  }
  throw new Error(`Still waiting after ${timeout} ms for ${condition}`, { cause });
}
