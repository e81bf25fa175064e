// The routes by which slime, Miles, SkyRL and vLLM's trainers name deltas that they have published in a folder.
import { dirname, resolve } from 'node:path';
import { z } from 'zod';
import { skyrlFolder } from '../../fleet/deltas/publishers.js';
import type { Fleet } from '../../fleet/fleet.js';
import { invalid } from '../../ground/errors.js';
import type { HttpServer } from '../http/server.js';
import { errorHandler, folder, noQuery, only, SGLANG } from './fields.js';

const config = { access: 'admin' } as const;
const version = z.int().min(0);

export function addDeltaRoutes(server: HttpServer): void {
  const pull = {
    summary: "Apply slime's or Miles's deltas, for an update from local_checkpoint_dir",
    querystring: noQuery,
    body: only({ local_checkpoint_dir: folder, source_dir: folder, target_version: version }, ...SGLANG),
    response: { 200: z.object({ success: z.literal(true), message: z.string() }) },
  };
  server.post('/pull_weights', { config, errorHandler, schema: pull }, async ({ body, served }) => {
    await served.fleet.deltas.pull(body.source_dir, body.local_checkpoint_dir, body.target_version);
    return { success: true, message: `Version ${body.target_version} is ready for an update.` } as const;
  });

  const fetch = {
    summary: "Apply SkyRL's deltas, ahead of the update",
    querystring: noQuery,
    body: only({ target_version: version, sync_dir: folder.optional(), uri: folder.optional() }),
    response: { 200: z.object({ status: z.literal('ok') }) },
  };
  server.post('/fetch_weights', { config, errorHandler, schema: fetch }, async ({ body, served }) => {
    const { target_version, uri, sync_dir = uri && dirname(uri) } = body;
    if (uri && sync_dir && resolve(uri) !== resolve(skyrlFolder(sync_dir, target_version)))
      throw invalid('uri', "expected the target version's folder in sync_dir, as SkyRL names it");
    await served.fleet.deltas.fetch(target_version, sync_dir);
    return { status: 'ok' } as const;
  });
}

/** What tells these backends from NCCL in vLLM's `init_info`. */
export const deltaInit = { patch_dir: folder, base_version: version, base_model_path: folder };

/** Whether a call to one of vLLM's routes is for deltas, going by its body as it came. */
export async function isForDeltas({ deltas }: Fleet, body: unknown): Promise<boolean> {
  const info = z.object({ init_info: z.looseObject({}) }).safeParse(body).data?.init_info;
  return info ? 'patch_dir' in info || 'base_model_path' in info : deltas.takesSteps();
}

/** Returns whether `init_info` is of a backend for deltas. */
export async function beginDeltas({ deltas }: Fleet, info: Partial<z.infer<z.ZodObject<typeof deltaInit>>>) {
  if (info.patch_dir) await deltas.beginVllm(info.patch_dir, info.base_version ?? 0);
  else if (info.base_model_path) await deltas.beginSkyrl(info.base_model_path);
  else return false;
  return true;
}

const updateInfo = z.object({ version, target_version: version, sync_dir: folder }).partial();

/** Returns whether vLLM's `update_info` names a version. */
export async function receiveDelta({ deltas }: Fleet, given: unknown): Promise<boolean> {
  const { data } = updateInfo.safeParse(given);
  const target = data?.target_version ?? data?.version;
  if (target === undefined) {
    if (await deltas.takesSteps()) throw invalid('update_info', 'expected a version, as a whole number');
    return false;
  }
  await deltas.fetch(target, data?.sync_dir);
  return true;
}
