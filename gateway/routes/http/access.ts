import type { FastifyRequest } from 'fastify';
import { ApiError } from '../../ground/errors.js';
import { type KeyOptions, Keys } from './keys.js';
import { isFromWebPage, isLoopback, signOfProxy } from './local-caller.js';
import type { HttpServer } from './server.js';

export interface AccessOptions extends KeyOptions {
  /** Without an admin key, serves control routes to everyone whom API routes are served to. */
  openControlRoutes?: boolean;
}

declare module 'fastify' {
  interface FastifyRequest {
    /** What the caller may use: control routes too, all API routes, or only those of the session in its URL. */
    role(): 'admin' | 'api' | 'session';
    /** The key that opens only this session's generation routes. There is none without an admin key. */
    sessionKey(id: string): string | undefined;
  }
}

const forbidden = (message: string, code: string) => new ApiError('forbidden', message, null, code);

/** Holds every route to its `config.access`, before its body is read. `host` is the address that the server binds. */
export function guardRoutes(server: HttpServer, options: AccessOptions & { host: string }): void {
  const keys = new Keys(options);
  const kindOf = ({ headers, params }: FastifyRequest) =>
    keys.kindOf(headers, (params as { session?: string } | undefined)?.session);

  /** Why a request may not use the control routes of a gateway that has no admin key. */
  function closure(request: FastifyRequest): ApiError | undefined {
    const closed = (where: string) =>
      forbidden(
        `Control routes are closed ${where}. Set --admin-key or --open-control-routes.`,
        'control_routes_closed',
      );
    if (!options.openControlRoutes) {
      if (keys.hasApi) return closed('to API keys, which agents hold');
      if (!isLoopback(options.host)) return closed('on a non-loopback address');
      const sign = signOfProxy(request.raw);
      if (sign) return closed(`to a request with ${sign}`);
    }
    if (keys.hasApi || !isFromWebPage(request.headers)) return undefined;
    return forbidden('A web page may not call a control route that has no key.', 'cross_site');
  }

  server.decorateRequest('sessionKey', (id: string) => keys.ofSession(id));
  server.decorateRequest('role', function () {
    if (!keys.hasAdmin) return closure(this) ? 'api' : 'admin';
    return (['admin', 'session'] as const).find((role) => role === kindOf(this)) ?? 'api';
  });
  server.addHook('onRequest', async (request, reply) => {
    const access = request.routeOptions.config.access ?? 'api';
    if (access === 'open' || request.routeOptions.config.admits?.(request)) return;
    const closed = access === 'admin' && !keys.hasAdmin && closure(request);
    if (closed) throw closed;

    const kind = kindOf(request);
    const needsAdminKey = access === 'admin' && keys.hasAdmin;
    if (needsAdminKey && kind && kind !== 'admin') {
      const held = kind === 'api' ? 'an API key' : "a session's key";
      throw forbidden(`This route needs the admin key, not ${held}.`, 'admin_key_required');
    }
    if (kind === 'stray') {
      throw forbidden("A session's key opens only the routes under that session's base URL.", 'wrong_session');
    }
    if (kind || (!needsAdminKey && !keys.hasApi)) return;
    reply.header('www-authenticate', 'Bearer');
    const message = `Send ${needsAdminKey ? 'the admin key' : 'a valid API key'} as "Authorization: Bearer KEY" or "x-api-key: KEY".`;
    throw new ApiError('unauthorized', message, null, 'invalid_api_key');
  });
}
