import { createHash, timingSafeEqual } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http';
import { BlockList, isIPv6 } from 'node:net';
import { ApiError } from '../../ground/errors.js';
import type { HttpServer } from './server.js';

export interface AccessOptions {
  /** With none, API routes need no key. */
  apiKey?: string[];
  /** Without one, control routes are API routes where they are served at all. */
  adminKey?: string;
  /** Serves control routes without an admin key even though the address is not loopback. */
  openControlRoutes?: boolean;
}

declare module 'fastify' {
  interface FastifyRequest {
    /** Whether it has the admin key, or none is set. */
    isAdmin(): boolean;
  }
}

/** Holds every route to its `config.access`, before its body is read. `host` is the address that the server binds. */
export function guardRoutes(server: HttpServer, options: AccessOptions & { host: string }): void {
  const apiKeys = digests(options.apiKey ?? []);
  const adminKeys = digests([options.adminKey ?? '']);
  const servesControl = adminKeys.length > 0 || options.openControlRoutes || isLoopback(options.host);

  server.decorateRequest('isAdmin', function () {
    return adminKeys.length === 0 || hasOneOf(adminKeys, this.headers);
  });
  server.addHook('onRequest', async (request, reply) => {
    const access = request.routeOptions.config.access ?? 'api';
    if (access === 'open') return;
    if (access === 'admin' && !servesControl) {
      const message = 'Control routes are closed on a non-loopback address. Set --admin-key or --open-control-routes.';
      throw new ApiError('forbidden', message, null, 'control_routes_closed');
    }

    const needsAdminKey = access === 'admin' && adminKeys.length > 0;
    if (!needsAdminKey && apiKeys.length === 0) {
      if (access === 'api' || !isFromWebPage(request.headers)) return;
      throw new ApiError('forbidden', 'A web page may not call a control route that has no key.', null, 'cross_site');
    }

    if (hasOneOf(adminKeys, request.headers)) return;
    if (hasOneOf(apiKeys, request.headers)) {
      if (!needsAdminKey) return;
      throw new ApiError('forbidden', 'This route needs the admin key, not an API key.', null, 'admin_key_required');
    }
    reply.header('www-authenticate', 'Bearer');
    const message = `Send ${needsAdminKey ? 'the admin key' : 'a valid API key'} as "Authorization: Bearer KEY" or "x-api-key: KEY".`;
    throw new ApiError('unauthorized', message, null, 'invalid_api_key');
  });
}

function hasOneOf(keys: Buffer[], headers: IncomingHttpHeaders): boolean {
  const sent = sentKeys(headers).map(digest);
  return keys.flatMap((key) => sent.filter((each) => timingSafeEqual(key, each))).length > 0;
}

/** Anthropic's clients send `x-api-key`, and some send both headers, with a placeholder in one. */
function sentKeys(headers: IncomingHttpHeaders): string[] {
  return [/^Bearer +(.*)$/i.exec(headers.authorization ?? '')?.[1] ?? '', String(headers['x-api-key'] ?? '')];
}

/** Digests have one length, so comparing them takes the same time whatever was sent. */
function digest(key: string): Buffer {
  return createHash('sha256').update(key).digest();
}

/** A secret often ends in a newline, and a blank variable means no key. */
function digests(keys: string[]): Buffer[] {
  return keys.flatMap((key) => key.trim() || []).map(digest);
}

function isLoopback(host: string): boolean {
  const loopback = new BlockList();
  loopback.addSubnet('127.0.0.0', 8);
  loopback.addAddress('::1', 'ipv6');
  return host === 'localhost' || loopback.check(host, isIPv6(host) ? 'ipv6' : 'ipv4');
}

/**
 * Any page can make a browser send a form or fetch an image here. No page of ours posts to a control route, so every
 * Origin is refused, which also stops a page that has pointed its own host name at this address.
 */
function isFromWebPage(headers: IncomingHttpHeaders): boolean {
  const site = headers['sec-fetch-site'];
  return headers.origin !== undefined || site === 'cross-site' || site === 'same-site';
}
