import { once } from 'node:events';
import { createServer } from 'node:http';

/** An HTTP server on a loopback port, by default a free one, until the test ends or `stop` is called. */
export async function loopbackServer(t, handler, port = 0) {
  const server = createServer(handler).listen(port, '127.0.0.1');
  await once(server, 'listening');
  const stop = () => server.close().closeAllConnections();
  t.teardown(stop);
  return { server, stop, url: `http://127.0.0.1:${server.address().port}` };
}
