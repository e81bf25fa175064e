import { z } from 'zod';
import { ApiError } from '../errors.js';
import type { HttpServer } from '../http/server.js';
import { nameField } from '../sampling/fields.js';
import type { Store } from '../store/store.js';
import type { TextThreads } from '../text-threads.js';
import { sessionKey } from './session-format.js';
import { readExchanges } from './session-record.js';

const params = z.object({ session: nameField });

const notFound = (id: string) => new ApiError('notFound', `There is no session "${id}"; it may have expired`);

export function addSessionRoutes(server: HttpServer, store: Store, threads: TextThreads): void {
  const exports = [
    ['/sessions/:session', 'listTurns', "List a session's turns"],
    ['/sessions/:session/trajectories', 'listTrajectories', "Export one trajectory for each leaf of a session's tree"],
  ] as const;
  for (const [url, task, summary] of exports) {
    server.get(url, { schema: { summary, params } }, async ({ params: { session: id } }, reply) => {
      const [ids = []] = await store.read(sessionKey(id), ['exchanges']);
      if (ids.length === 0) throw notFound(id);
      const json = await threads.run(task, { id, exchanges: await readExchanges(store, sessionKey(id), ids) });
      return reply.type('application/json').send(Buffer.from(json));
    });
  }

  server.delete('/sessions/:session', { schema: { summary: 'Delete a session', params } }, async (request) => {
    const id = request.params.session;
    if (!(await store.delete(sessionKey(id)))) throw notFound(id);
    return { id, object: 'session', deleted: true };
  });
}
