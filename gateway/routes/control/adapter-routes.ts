// Loading and unloading LoRA adapters, in the spellings of vLLM, SGLang and SkyRL.
import { z } from 'zod';
import type { ServedModels } from '../../fleet/served-models.js';
import { nameField } from '../../generation/settings/fields.js';
import type { HttpServer } from '../http/server.js';
import { errorHandler, folder, label, noQuery, only, SGLANG } from './fields.js';
import { probeField, probeResult, readProbe } from './probe-field.js';

const config = { access: 'admin' } as const;
export const lora_name = nameField.min(1).refine((name) => name.isWellFormed(), 'holds half a character');
const done = z.object({ success: z.literal(true), message: z.string() });

export function addAdapterRoutes(server: HttpServer, models: ServedModels): void {
  const load = {
    summary: 'Load a PEFT folder on the whole pool, in place of any adapter with that name',
    querystring: noQuery,
    body: only(
      { lora_name, lora_path: folder, weight_version: label.optional(), probe: probeField },
      ...['load_inplace', 'is_3d_lora_weight', 'pinned', 'lora_id', ...SGLANG],
    ),
    response: { 200: done.extend({ weight_version: z.string(), probe: probeResult }) },
  };
  const unload = {
    summary: 'Unload an adapter, and abort its requests',
    querystring: noQuery,
    body: only({ lora_name }, 'lora_int_id', 'lora_id', ...SGLANG),
    response: { 200: done },
  };

  for (const prefix of ['', '/v1', '/skyrl/v1']) {
    server.post(`${prefix}/load_lora_adapter`, { config, errorHandler, schema: load }, async ({ body, served }) => {
      const { fleet, pool, model } = served;
      const name = body.lora_name;
      await models.expectFree(name, 'lora_name', pool.roster.state.adapters);
      const probe = await readProbe(body.probe, model);
      const version = await fleet.adapters.load({
        name,
        folder: body.lora_path,
        label: body.weight_version?.toString(),
        probe,
      });
      return {
        success: true,
        message: `Every serving worker has version ${version} of the adapter.`,
        weight_version: version,
        probe: probe?.result,
      } as const;
    });
    server.post(`${prefix}/unload_lora_adapter`, { config, errorHandler, schema: unload }, async ({ body, served }) => {
      await served.fleet.adapters.unload(body.lora_name);
      return { success: true, message: 'The adapter is unloaded.' } as const;
    });
  }
}
