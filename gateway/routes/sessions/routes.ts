import { z } from 'zod';
import type { Sessions } from '../../conversations/sessions/sessions.js';
import { nameField } from '../../generation/settings/fields.js';
import { ApiError } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import type { HttpServer } from '../http/server.js';

/** An agent must not read its group's answers, or delete its own failure. */
const config = { access: 'admin' } as const;
const params = z.object({ session: nameField });

export function addSessionRoutes(server: HttpServer, sessions: Sessions): void {
  // A request that fails its validation is part of its episode too. One without a key may write nothing.
  server.addHook('onError', async ({ method, params }, _reply, error) => {
    const { session } = (params ?? {}) as { session?: string };
    const keyless = error instanceof ApiError && (error.kind === 'unauthorized' || error.kind === 'forbidden');
    if (method === 'POST' && session && session.length <= limits.nameCharacters && !keyless)
      await sessions.refused(session, error);
  });

  const exports = [
    ['/sessions/:session', 'listTurns', "List a session's turns"],
    ['/sessions/:session/trajectories', 'listTrajectories', "Export one trajectory for each leaf of a session's tree"],
  ] as const;
  for (const [url, exporter, summary] of exports) {
    server.get(url, { config, schema: { summary, params } }, async (request, reply) =>
      reply.type('application/json').send(await sessions.export(request.params.session, exporter, true)),
    );
  }

  server.delete('/sessions/:session', { config, schema: { summary: 'Delete a session', params } }, async (request) => {
    const id = request.params.session;
    await sessions.delete(id);
    return { id, object: 'session', deleted: true };
  });
}
