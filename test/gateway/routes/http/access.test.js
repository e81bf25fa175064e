import fastify from 'fastify';
import t from 'tap';
import { guardRoutes } from '#gateway/routes/http/access.js';

/** Returns a function that gives the statuses of an open, an API and a control route for some headers. */
function guarded(t, options) {
  const server = fastify();
  t.teardown(() => server.close());
  guardRoutes(server, { host: '127.0.0.1', ...options });
  server.post('/open', { config: { access: 'open' } }, async () => 'ok');
  server.post('/api', async () => 'ok');
  server.post('/admin', { config: { access: 'admin' } }, async () => 'ok');
  const statuses = async (headers) => {
    const replies = await Promise.all(
      ['/open', '/api', '/admin'].map((url) =>
        server
          .inject()
          .post(url)
          .headers(headers ?? {}),
      ),
    );
    return replies.map((reply) => reply.statusCode);
  };
  return Object.assign(statuses, { server });
}

const bearer = (key) => ({ authorization: `Bearer ${key}` });

t.test('without keys, control routes are served on loopback only, unless the operator opts out', async (t) => {
  for (const host of ['127.0.0.1', '127.8.0.1', '::1', '::ffff:127.0.0.1', 'localhost']) {
    t.same(await guarded(t, { host })(), [200, 200, 200], host);
  }
  for (const host of ['0.0.0.0', '::', '', '192.0.2.1', '127.0.0.1.example']) {
    t.same(await guarded(t, { host })(), [200, 200, 403], host);
  }
  t.same(await guarded(t, { host: '0.0.0.0', openControlRoutes: true })(), [200, 200, 200]);
  t.same(await guarded(t, { host: '0.0.0.0', adminKey: ' ', apiKey: [''] })(bearer('')), [200, 200, 403], 'blank keys');
});

t.test('with both kinds of key', async (t) => {
  const statuses = guarded(t, { host: '0.0.0.0', apiKey: ['one', 'two'], adminKey: 'root\n' });
  t.same(await statuses(bearer('one')), [200, 200, 403]);
  t.same(await statuses({ authorization: 'bearer  two' }), [200, 200, 403]);
  t.same(await statuses(bearer('root')), [200, 200, 200]);
  for (const headers of [{}, bearer(''), bearer('on'), bearer('one,two'), bearer('ROOT'), { authorization: 'root' }]) {
    t.same(await statuses(headers), [200, 401, 401], JSON.stringify(headers));
  }
  const reply = await statuses.server.inject({
    method: 'POST',
    url: '/%61dmin?x',
    payload: '{',
    headers: { 'content-type': 'application/json' },
  });
  t.match(reply, { statusCode: 401, headers: { 'www-authenticate': 'Bearer' } }, 'by route, and before the body');
  t.equal((await statuses.server.inject('/unknown')).statusCode, 401);
});

t.test('with one kind of key', async (t) => {
  const adminOnly = guarded(t, { adminKey: 'root', openControlRoutes: true });
  t.same(await adminOnly(bearer('EMPTY')), [200, 200, 401]);
  t.same(await adminOnly(bearer('root')), [200, 200, 200]);
  const apiOnly = guarded(t, { apiKey: ['one'] });
  t.same(await apiOnly(), [200, 401, 401]);
  t.same(await apiOnly(bearer('one')), [200, 200, 200]);
  t.same(await guarded(t, { apiKey: ['one'], host: '0.0.0.0' })(bearer('one')), [200, 200, 403]);
});

t.test('a web page cannot call a control route that has no key', async (t) => {
  const statuses = guarded(t, {});
  for (const headers of [
    { origin: 'https://site.example' },
    { origin: 'null' },
    { origin: 'http://site.example:8000', host: 'site.example:8000' },
    { 'sec-fetch-site': 'cross-site' },
    { 'sec-fetch-site': 'same-site' },
  ]) {
    t.same(await statuses(headers), [200, 200, 403], JSON.stringify(headers));
  }
  t.same(await statuses({ 'sec-fetch-site': 'same-origin' }), [200, 200, 200]);
  t.same(await statuses({ 'sec-fetch-mode': 'cors' }), [200, 200, 200], "Node's fetch is no web page");
  t.same(await guarded(t, { adminKey: 'root' })({ origin: 'null', ...bearer('root') }), [200, 200, 200]);
});
