/** A real redis-server on loopback. */
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import { freePort, startProcess, until } from './processes.js';
import { needs } from './programs.js';
import { temporaryFolder } from './tiny-checkpoint.js';

/** tap options for a test that calls startRedis: `t.test(name, needsRedis, ...)`. */
export const needsRedis = needs('redis-server');

/**
 * Resolves once Redis takes connections. `config` holds lines of redis.conf, and `tls` the files `{cert, key}`.
 * It saves nothing unless told to: `restart()` kills it, if it was not stopped first, and brings it back on the same port.
 * `call(...command)` sends it one command, if it has no password.
 * `shutDown()` lets it end by itself. `freeze()` makes it hang with its connections open, until `thaw()`.
 */
export async function startRedis({ config = [], tls, sentinel = false } = {}) {
  const port = await freePort();
  const folder = temporaryFolder();
  const file = join(folder, 'redis.conf');
  const listening = tls
    ? ['port 0', `tls-port ${port}`, `tls-cert-file ${tls.cert}`, `tls-key-file ${tls.key}`, 'tls-auth-clients no']
    : [`port ${port}`];
  writeFileSync(file, ['bind 127.0.0.1', `dir ${folder}`, 'save ""', ...listening, ...config].join('\n'));

  let server;
  const restart = async () => {
    await server?.stop();
    server = startProcess('redis-server', [file, ...(sentinel ? ['--sentinel'] : [])]);
    await until(() => /Ready to accept connections|\+monitor/.test(server.output()) || server.child.exitCode !== null);
    if (server.child.exitCode !== null) throw new Error(`redis-server did not start:\n${server.output()}`);
  };
  await restart();
  return {
    port,
    url: `${tls ? 'rediss' : 'redis'}://127.0.0.1:${port}`,
    restart,
    async call(...command) {
      const client = new Redis(port, '127.0.0.1');
      return client.call(...command).finally(() => client.disconnect());
    },
    stop: () => server.stop(),
    shutDown: () => server.stop('SIGTERM'),
    freeze: () => server.child.kill('SIGSTOP'),
    thaw: () => server.child.kill('SIGCONT'),
  };
}
