// The control calls in SGLang's and vLLM's spellings. Those that start with /areal_ are AReaL's for its patched vLLM.
import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import { v1 } from '../../../proto/contract.js';
import type { ServedModel } from '../../fleet/served-model.js';
import type { ServedModels } from '../../fleet/served-models.js';
import { invalid } from '../../ground/errors.js';
import type { HttpServer } from '../http/server.js';
import { addAdapterRoutes } from './adapter-routes.js';
import { addBroadcastRoutes, receiveUpdateInfo } from './broadcast-routes.js';
import { addDeltaRoutes, receiveDelta } from './delta-routes.js';
import { errorHandler, folder, label, noQuery, only, SGLANG } from './fields.js';
import { probeField, probeResult, readProbe } from './probe-field.js';
import { addSleepRoutes } from './sleep-routes.js';
import { addSnapshotRoutes } from './snapshot-routes.js';
import { addTransportRoutes } from './transport-routes.js';
import { addUploadRoutes } from './upload-routes.js';

const config = { access: 'admin' } as const;

const pauseModes = {
  abort: v1.PauseMode.PAUSE_MODE_ABORT,
  wait: v1.PauseMode.PAUSE_MODE_WAIT,
  keep: v1.PauseMode.PAUSE_MODE_KEEP,
  in_place: v1.PauseMode.PAUSE_MODE_KEEP,
  recompute: v1.PauseMode.PAUSE_MODE_RECOMPUTE,
  retract: v1.PauseMode.PAUSE_MODE_RECOMPUTE,
};
const mode = z.enum(Object.keys(pauseModes) as (keyof typeof pauseModes)[]).optional();
const message = z.string();
const yesOrNo = z.union([z.boolean(), z.stringbool()]).optional();

const SGLANG_UPDATE = [
  ...['load_format', 'is_async', 'torch_empty_cache', 'keep_pause', 'recapture_cuda_graph', 'token_step'],
  ...['flush_cache', 'manifest', ...SGLANG],
];
const SGLANG_ABORT = [
  'finished_reason',
  'abort_message',
  'weight_versions',
  'prefill_weight_versions',
  'from_non_owner',
];

/** A reply shows its request's ID behind a prefix, and a client may quote either. */
const spellingsOf = (id: string) => [id, id.replace(/^(chatcmpl-|cmpl-|resp_)/, '')];

export function addControlRoutes(server: HttpServer, models: ServedModels): void {
  addWeightRoutes(server);
  addPauseRoutes(server);
  addSleepRoutes(server);
  addRequestRoutes(server, models);
  addBroadcastRoutes(server);
  addDeltaRoutes(server);
  addTransportRoutes(server);
  addAdapterRoutes(server, models);
  addSnapshotRoutes(server, models);
  addUploadRoutes(server, models);
}

function addWeightRoutes(server: HttpServer): void {
  const settings = { weight_version: label.optional(), abort_all_requests: z.boolean().optional(), probe: probeField };
  const updated = z.object({
    success: z.literal(true),
    status: z.literal('ok'),
    message,
    weight_version: z.string().optional(),
    num_paused_requests: z.int().optional(),
    probe: probeResult,
  });
  const update = async ({ fleet, model }: ServedModel, folder: string, body: z.infer<z.ZodObject<typeof settings>>) => {
    const { weight_version, abort_all_requests: abort } = body;
    const probe = await readProbe(body.probe, model);
    const given = { label: weight_version?.toString(), abort, probe };
    const version = (await fleet.deltas.loadPulled(folder, given)) ?? (await fleet.updateWeights({ folder, ...given }));
    const message = `Every serving worker has version ${version}.`;
    return {
      success: true,
      status: 'ok',
      message,
      weight_version: version,
      num_paused_requests: 0,
      probe: probe?.result,
    } as const;
  };
  const common = {
    summary: 'Switch the whole pool to the weights in a folder',
    querystring: noQuery,
    response: { 200: updated },
  };

  for (const path of ['/update_weights_from_disk', '/areal_update_weights']) {
    const body = only({ model_path: folder, ...settings }, ...SGLANG_UPDATE);
    server.post(path, { config, errorHandler, schema: { ...common, body } }, ({ body, served }) =>
      update(served, body.model_path, body),
    );
  }

  const body = only({ weight_dir: folder.optional(), update_info: z.unknown().optional(), ...settings });
  server.post('/update_weights', { config, errorHandler, schema: { ...common, body } }, async ({ body, served }) => {
    if (body.update_info !== undefined) {
      if (body.probe)
        throw invalid(
          'probe',
          'cannot go with update_info, which may be only a part of the weights. Send it to /finish_weight_update',
        );
      if (await receiveDelta(served.fleet, body.update_info))
        return { success: true, status: 'ok', message: 'The version is ready for /finish_weight_update.' } as const;
      await receiveUpdateInfo(served.fleet, body.update_info);
      return { success: true, status: 'ok', message: 'Every engine has received the tensors.' } as const;
    }
    if (!body.weight_dir) throw invalid('weight_dir', 'name the folder that holds the weights');
    return update(served, body.weight_dir, body);
  });

  server.post(
    '/update_weight_version',
    {
      config,
      errorHandler,
      schema: {
        summary: 'Give the serving weights a new label',
        querystring: noQuery,
        // The two engines take one body here. SGLang aborts by default and vLLM does not, which loses nothing.
        body: only({ new_version: label, abort_all_requests: z.boolean().default(false) }, ...SGLANG),
        response: { 200: z.object({ success: z.literal(true), message, new_version: z.string() }) },
      },
    },
    async ({ body, served }) => {
      const version = String(body.new_version);
      await served.fleet.relabel(version, body.abort_all_requests);
      return { success: true, message: `The weights are now version ${version}.`, new_version: version } as const;
    },
  );
}

function addPauseRoutes(server: HttpServer): void {
  const response = { 200: z.object({ status: z.string(), message }) };

  // Either route reads the mode from either place, because falling back to `abort` would cut every request short.
  const fields = { mode, clear_cache: yesOrNo };
  const schema = {
    summary: 'Pause the whole pool',
    querystring: only(fields),
    body: only(fields, ...SGLANG),
    response,
  };
  for (const path of ['/pause', '/pause_generation', '/areal_pause_generation']) {
    const vllm = path === '/pause';
    server.post(path, { config, schema }, async ({ query, body, served: { fleet } }) => {
      const chosen = query.mode ?? body.mode ?? 'abort';
      // Each engine's word for a freeze has that engine's default: vLLM's `keep` clears, and SGLang's `in_place` does not.
      const clears = query.clear_cache ?? body.clear_cache ?? (chosen === 'keep' || (vllm && chosen !== 'in_place'));
      const freezes = pauseModes[chosen] === pauseModes.keep;
      await fleet.setPause(freezes && clears ? pauseModes.recompute : pauseModes[chosen]);
      if (clears) await fleet.flushCache();
      return { status: vllm ? 'paused' : 'ok', message: 'Generation is paused.' };
    });
  }

  for (const path of ['/resume', '/continue_generation', '/areal_continue_generation']) {
    const schema = {
      summary: 'End a pause',
      querystring: noQuery,
      body: only({}, 'torch_empty_cache', ...SGLANG),
      response,
    };
    server.post(path, { config, schema }, async ({ served }) => {
      await served.fleet.setPause(v1.PauseMode.PAUSE_MODE_UNSPECIFIED);
      return { status: path === '/resume' ? 'resumed' : 'ok', message: 'Generation goes on.' };
    });
  }
}

function addRequestRoutes(server: HttpServer, models: ServedModels): void {
  /** An ID is looked for in every model's pool, unless the call names one. */
  const abort = ({ served, modelName }: FastifyRequest, ids: string[]) =>
    (modelName ? served.fleet : models).abort(ids.flatMap(spellingsOf));

  server.post(
    '/abort_request',
    {
      config,
      schema: {
        summary: 'End one request, or all, with the tokens so far',
        querystring: noQuery,
        body: only({ rid: z.string().optional(), abort_all: z.boolean().optional() }, ...SGLANG_ABORT, ...SGLANG),
      },
    },
    async (request, reply) => {
      const { body, served } = request;
      if (body.abort_all) await served.fleet.abort('all');
      else if (body.rid) await abort(request, [body.rid]);
      return reply.send();
    },
  );

  server.post(
    '/abort_requests',
    {
      config,
      schema: {
        summary: 'End the named requests, or all if none is named, with the tokens so far',
        querystring: noQuery,
        body: only({ request_ids: z.array(z.string()).default([]) }),
        response: { 200: z.object({ status: z.literal('aborted'), aborted: z.int() }) },
      },
    },
    async (request) => {
      const { request_ids } = request.body;
      const aborted = await (request_ids.length > 0 ? abort(request, request_ids) : request.served.fleet.abort('all'));
      return { status: 'aborted', aborted } as const;
    },
  );

  const summary = 'Forget every cached prefix';
  const querystring = only({}, 'timeout');
  const flush = ({ served }: FastifyRequest) => served.fleet.flushCache().then(() => 'Cache flushed.\n');
  server.get('/flush_cache', { config, schema: { summary, querystring } }, flush);
  server.post('/flush_cache', { config, schema: { summary, querystring, body: z.looseObject({}) } }, flush);

  // vLLM reads the query, and SkyRL sends a body.
  const reset = only({ reset_running_requests: yesOrNo }, 'reset_external');
  const response = { 200: z.object({ success: z.boolean() }) };
  server.post(
    '/reset_prefix_cache',
    { config, schema: { summary, querystring: reset, body: reset, response } },
    async ({ query, body, served: { fleet } }) => {
      await fleet.flushCache(query.reset_running_requests ?? body.reset_running_requests);
      return { success: true };
    },
  );
}
