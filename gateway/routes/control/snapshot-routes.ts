// Frozen copies of the serving weights, which requests choose as a model.
import { z } from 'zod';
import type { ServedModels } from '../../fleet/served-models.js';
import { nameField } from '../../generation/settings/fields.js';
import type { HttpServer } from '../http/server.js';
import { noQuery, only } from './fields.js';

const config = { access: 'admin' } as const;
/** It must be able to go in the URL that deletes it. */
const name = nameField
  .regex(/[^.]/, 'must have more than dots')
  .refine((name) => name.isWellFormed(), 'holds half a character');

export function addSnapshotRoutes(server: HttpServer, models: ServedModels): void {
  const create = {
    summary: 'Keep the serving weights under a name, as a frozen model',
    querystring: noQuery,
    body: only({ name }),
    response: { 200: z.object({ name: z.string(), weight_version: z.string() }) },
  };
  server.post('/snapshots', { config, schema: create }, async ({ body: { name }, served }) => {
    await models.expectFree(name, 'name', served.pool.roster.state.snapshots);
    return { name, weight_version: await served.fleet.snapshots.create(name) };
  });

  const remove = {
    summary: 'Delete a snapshot, and abort its requests',
    querystring: noQuery,
    params: z.object({ name }),
    response: { 200: z.object({ name: z.string(), deleted: z.literal(true) }) },
  };
  server.delete('/snapshots/:name', { config, schema: remove }, async ({ params: { name }, served, modelName }) => {
    const owner = modelName ? served : (models.all.find((each) => each.snapshot(name)) ?? served);
    await owner.fleet.snapshots.delete(name);
    return { name, deleted: true } as const;
  });
}
