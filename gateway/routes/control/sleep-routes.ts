// Sleep and wake in vLLM's and SGLang's spellings, for a trainer that shares the workers' devices.
import { z } from 'zod';
import type { HttpServer } from '../http/server.js';
import { only, SGLANG } from './fields.js';

const config = { access: 'admin' } as const;
const response = { 200: z.object({ status: z.literal('ok'), message: z.string() }) };

const tag = z.enum(['weights', 'kv_cache', 'cuda_graph', 'scheduling']);
const tags = z.preprocess((given) => (typeof given === 'string' ? [given] : given), z.array(tag)).nullish();
const body = only({ tags }, ...SGLANG);

/**
 * Trainers wake the weights, update them while they still hold their own memory, and only then wake the cache. Ours can
 * be updated asleep, so the whole pool follows the cache. vLLM's lightest sleep is ended by `scheduling`.
 */
function concernsCache(given: z.infer<typeof tags>): boolean {
  return !given?.length || given.includes('kv_cache') || given.includes('scheduling');
}

const done = (message: string) => ({ status: 'ok', message }) as const;
const unchanged = done('Nothing has changed: the pool sleeps and wakes as a whole, with the tag kv_cache.');

export function addSleepRoutes(server: HttpServer): void {
  for (const path of ['/sleep', '/release_memory_occupation']) {
    const querystring = only(
      { mode: z.enum(['abort', 'wait', 'keep']).optional() },
      'level',
      'reset_connector',
      'tags',
    );
    const schema = { summary: "Give the workers' device memory back", querystring, body, response };
    server.post(path, { config, schema }, async ({ query, body, served }) => {
      if (!concernsCache(body.tags)) return unchanged;
      await served.fleet.sleep(query.mode === 'abort');
      return done('The pool is asleep.');
    });
  }

  for (const path of ['/wake_up', '/resume_memory_occupation']) {
    const schema = { summary: 'End a sleep', querystring: only({ tags }), body, response };
    server.post(path, { config, schema }, async ({ query, body, served }) => {
      if (!concernsCache(query.tags ?? body.tags)) return unchanged;
      // As vLLM's does, since SkyRL pauses before it sleeps and never resumes.
      await served.fleet.wake(path === '/wake_up');
      return done('The pool is awake.');
    });
  }
}
