import { status } from '@grpc/grpc-js';
import t from 'tap';
import { Channel } from '#gateway/resources/pool/channel.js';
import { workerService } from '#proto/contract.js';
import { startWorker } from '../../support/processes.js';
import { workerClient } from '../../support/worker-client.js';
import { scriptedBackend, serveBackend } from '../../support/worker-server.js';

t.test('a worker with a key answers only gateways that have it, and health checks', async (t) => {
  const backend = scriptedBackend();
  const { server } = await serveBackend(t, backend, { workerKey: 'secret' });
  const stranger = workerClient(t, server.port);
  const stream = stranger.generate();
  stream.submit();
  t.equal((await stream.ended).code, status.UNAUTHENTICATED);
  for (const name of Object.keys(workerService).filter((name) => name !== 'generate')) {
    await t.rejects(stranger[name](), { code: status.UNAUTHENTICATED }, name);
  }
  t.same([backend.attempts, backend.calls], [[], []]);
  t.equal(await stranger.health(), 'SERVING');

  const describe = (workerKey) => {
    const channel = new Channel({ address: `127.0.0.1:${server.port}` }, { workerKey, controlTimeout: 60 });
    channel.stream.on('error', () => {});
    return channel.call(workerService.describe, {}).finally(() => channel.close());
  };
  await t.rejects(describe('secre'), /the same --worker-key/);
  t.equal((await describe('secret')).vocabSize, 1000);
});

t.test('a worker without one does not listen beyond loopback', async (t) => {
  await t.rejects(
    startWorker(['--host', '0.0.0.0', '--worker-key', ' ', '--model', '/nonexistent']),
    /set --worker-key/,
  );
});
