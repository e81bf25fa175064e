import { z } from 'zod';
import type { Sessions } from '../../conversations/sessions/sessions.js';
import { nameField } from '../../generation/settings/fields.js';
import type { HttpServer } from '../http/server.js';

const params = z.object({ session: nameField });

export function addSessionRoutes(server: HttpServer, sessions: Sessions): void {
  const exports = [
    ['/sessions/:session', 'listTurns', "List a session's turns"],
    ['/sessions/:session/trajectories', 'listTrajectories', "Export one trajectory for each leaf of a session's tree"],
  ] as const;
  for (const [url, exporter, summary] of exports) {
    server.get(url, { schema: { summary, params } }, async ({ params: { session } }, reply) =>
      reply.type('application/json').send(Buffer.from(await sessions.export(session, exporter))),
    );
  }

  server.delete('/sessions/:session', { schema: { summary: 'Delete a session', params } }, async (request) => {
    const id = request.params.session;
    await sessions.delete(id);
    return { id, object: 'session', deleted: true };
  });
}
