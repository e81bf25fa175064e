import { readdirSync, readFileSync } from 'node:fs';
import { extname } from 'node:path';
import { z } from 'zod';
import type { Sessions } from '../../conversations/sessions/sessions.js';
import { nameField } from '../../generation/settings/fields.js';
import type { HttpServer } from '../http/server.js';
import { sendDownload } from '../sessions/download.js';

const PAGE_FOLDER = new URL('browser/', import.meta.url);

const CONTENT_TYPES: Record<string, string> = {
  '.html': 'text/html; charset=utf-8',
  '.css': 'text/css; charset=utf-8',
  '.js': 'text/javascript; charset=utf-8',
  '.svg': 'image/svg+xml',
};

/** Requiring Trusted Types, with no policy allowed, makes the browser refuse to parse any string as markup. */
const POLICY = [
  "default-src 'none'",
  ...['script', 'style', 'connect'].map((kind) => `${kind}-src 'self'`),
  "img-src 'self' data:",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  "require-trusted-types-for 'script'",
  "trusted-types 'none'",
].join('; ');

/** Serves the page at /ui. Its files hold no data and need no key; it sends the user's key with each call it makes. */
export function addPageRoutes(server: HttpServer, sessions: Sessions, stallMs: number): void {
  // This is GET /sessions/ID with the ID in the query, since a browser rewrites a path that has `.` or `..`.
  const schema = { hide: true, querystring: z.strictObject({ session: nameField }) };
  server.get('/ui/turns', { config: { access: 'admin' }, exposeHeadRoute: false, schema }, ({ query }, reply) =>
    sendDownload(reply.type('application/json'), sessions.export(query.session, 'turns'), { peek: true, stallMs }),
  );

  const options = { config: { access: 'open' }, schema: { hide: true } } as const;
  // These are the addresses that a user finds in the log and in the README.
  for (const url of ['/', '/v1']) {
    server.get(url, options, (request, reply) => reply.redirect(request.url.startsWith('/v1/') ? '../ui' : 'ui'));
  }
  for (const name of readdirSync(PAGE_FOLDER)) {
    const body = readFileSync(new URL(name, PAGE_FOLDER));
    const headers = {
      'content-type': CONTENT_TYPES[extname(name)],
      'content-security-policy': POLICY,
      'x-content-type-options': 'nosniff',
      'cache-control': 'no-cache',
    };
    server.get(name === 'index.html' ? '/ui' : `/ui/${name}`, options, (request, reply) =>
      // The page's addresses are relative to /ui, so that it also works under a proxy's path prefix.
      /^\/ui\/(\?|$)/.test(request.url) ? reply.redirect('../ui') : reply.headers(headers).send(body),
    );
  }
}
