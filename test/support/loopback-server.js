import { once } from 'node:events';
import { createServer } from 'node:http';

/** An HTTP server on a free loopback port, until the test ends or `stop` is called. */
export async function loopbackServer(t, handler) {
  const server = createServer(handler).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const stop = () => server.close().closeAllConnections();
  t.teardown(stop);
  return { server, stop, url: `http://127.0.0.1:${server.address().port}` };
}
