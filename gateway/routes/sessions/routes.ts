import { z } from 'zod';
import type { Sessions } from '../../conversations/sessions/sessions.js';
import { nameField } from '../../generation/settings/fields.js';
import { ApiError } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import type { HttpServer } from '../http/server.js';
import { peekField, sendDownload } from './download.js';

/** An agent must not read its group's answers, or delete its own failure. */
const config = { access: 'admin' } as const;
const params = z.object({ session: nameField });
const querystring = z.strictObject({});

export function addSessionRoutes(server: HttpServer, sessions: Sessions, stallMs: number): void {
  // A request that fails its validation is part of its episode too. One without a key may write nothing.
  server.refusals.listen(async ({ method, ws, params }, error) => {
    const { session } = (params ?? {}) as { session?: string };
    const keyless = error instanceof ApiError && (error.kind === 'unauthorized' || error.kind === 'forbidden');
    if ((method === 'POST' || ws) && session && session.length <= limits.nameCharacters && !keyless)
      await sessions.refused(session, error);
  });

  const type = 'application/json';
  server.get(
    '/sessions/:session',
    { config, exposeHeadRoute: false, schema: { summary: "List a session's turns", params, querystring } },
    ({ params }, reply) =>
      sendDownload(reply.type(type), sessions.export(params.session, 'turns'), { peek: true, stallMs }),
  );

  server.get(
    '/sessions/:session/trajectories',
    {
      config,
      exposeHeadRoute: false,
      schema: {
        summary: "Export one trajectory for each leaf of a session's tree",
        params,
        querystring: querystring.extend({ peek: peekField }),
      },
    },
    ({ params, query: { peek } }, reply) =>
      sendDownload(reply.type(type), sessions.export(params.session, 'trajectories'), { peek, stallMs }),
  );

  server.delete(
    '/sessions/:session',
    { config, schema: { summary: 'Delete a session', params, querystring } },
    async (request) => {
      const id = request.params.session;
      await sessions.delete(id);
      return { id, object: 'session', deleted: true };
    },
  );
}
