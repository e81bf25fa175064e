// A run as a whole: its listings, and the finished groups that an asynchronous trainer takes.
import { z } from 'zod';
import { type Listings, STATES } from '../../conversations/groups/listings.js';
import { ORDERS } from '../../conversations/groups/ordering.js';
import type { Takes } from '../../conversations/groups/takes.js';
import type { Sessions } from '../../conversations/sessions/sessions.js';
import { countField, nameField } from '../../generation/settings/fields.js';
import { invalid } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import type { HttpServer } from '../http/server.js';
import { sendDownload } from './download.js';

const config = { access: 'admin' } as const;
const prefix = nameField.describe('Plain text, never a pattern');

const listing = z.strictObject({
  prefix: prefix.default(''),
  after: z.string().optional(),
  limit: z.coerce.number().int().min(1).max(limits.listedSessions).default(100),
  order: z.enum(ORDERS).default('id'),
});

export function addListingRoutes(server: HttpServer, sessions: Sessions, listings: Listings): void {
  const states = Object.keys(STATES) as (keyof typeof STATES)[];
  const filtered = listing.extend({ group: nameField.optional(), state: z.enum(states).optional() });
  server.get(
    '/sessions',
    { config, schema: { summary: 'List sessions', querystring: filtered } },
    async ({ query }) => {
      if (query.order !== 'id' || query.group !== undefined || query.state) return listings.sessions(query);
      if (query.after && !query.after.startsWith(query.prefix)) throw invalid('after', 'is no cursor of this prefix');
      return sessions.list(query.prefix, query.after || undefined, query.limit);
    },
  );

  const grouped = listing.extend({ by: z.enum(['name', 'folder']).default('name') });
  server.get(
    '/groups',
    { config, schema: { summary: 'List groups, with their rewards and staleness', querystring: grouped } },
    ({ query }) => listings.groups(query),
  );

  server.get(
    '/rewards',
    { config, schema: { summary: 'Sum up rewards by weight version', querystring: listing.pick({ prefix: true }) } },
    ({ query }) => listings.rewards(query.prefix),
  );
}

/** Of one take. */
const TAKEN_SESSIONS = 16_384;
const LONGEST_WAIT = 600;
const leaseSeconds = z.number().min(0).max(86_400).default(600);

const takeRequest = z
  .strictObject({
    prefix,
    group_size: z.int().min(1).max(TAKEN_SESSIONS),
    groups: z.int().min(1),
    max_staleness: countField.optional().describe('Leaves out groups that were sampled more updates ago'),
    drop_stale: z.boolean().default(false).describe('Deletes those groups'),
    wait: z
      .union([z.number().min(0).max(LONGEST_WAIT), z.boolean()], `expected 0 to ${LONGEST_WAIT} seconds`)
      .default(0)
      .describe('Seconds to wait for that many groups'),
    lease_seconds: leaseSeconds.refine(Boolean, 'expected more than 0'),
  })
  .refine(({ groups, group_size }) => groups * group_size <= TAKEN_SESSIONS, {
    path: ['groups'],
    error: `a take may have at most ${TAKEN_SESSIONS} sessions`,
  });

const leased = z.strictObject({ lease: nameField, sessions: z.array(nameField).min(1).max(TAKEN_SESSIONS) });

export function addTakeRoutes(
  server: HttpServer,
  takes: Takes,
  { stallMs, draining }: { stallMs: number; draining(): boolean },
): void {
  const querystring = z.strictObject({});
  const options = <Body extends z.ZodType>(summary: string, body: Body) => ({
    config,
    schema: { summary, querystring, body },
  });

  server.post(
    '/trajectories/take',
    options('Lease finished groups, and stream them as JSON Lines', takeRequest),
    async ({ body, socket }, reply) => {
      const deadline = performance.now() + 1000 * (body.wait === true ? LONGEST_WAIT : Number(body.wait));
      const take = await takes.take({
        prefix: body.prefix,
        groupSize: body.group_size,
        groups: body.groups,
        maxStaleness: body.max_staleness,
        dropStale: body.drop_stale,
        leaseMs: body.lease_seconds * 1000,
        waits: () => performance.now() < deadline && !socket.destroyed && !draining(),
      });
      if (socket.destroyed) {
        await takes.release(take);
        return reply.hijack();
      }
      // The taker may have read some groups of a reply that broke off, so even then they stay its own until the lease ends.
      const download = { chunks: takes.lines(take), setExported: async () => {} };
      reply.type('application/x-ndjson').header('x-stale-groups', take.stale);
      return sendDownload(reply, download, { peek: true, stallMs });
    },
  );

  server.post(
    '/trajectories/renew',
    options('Prolong a lease, or end it with 0 seconds', leased.extend({ lease_seconds: leaseSeconds })),
    async ({ body: { lease, sessions, lease_seconds } }) => {
      await takes.renew(lease, sessions, lease_seconds * 1000);
      return { lease, lease_seconds };
    },
  );

  server.post('/trajectories/delete', options('Delete leased sessions, all at once', leased), async ({ body }) => ({
    deleted: await takes.delete(body.lease, body.sessions),
  }));
}
