// The routes by which a trainer broadcasts weights to vLLM or SGLang. A body reaches each engine as the trainer sent
// it, but for the rank offset, and for the label and the cache, which are ours.
import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import { v1 } from '../../../proto/contract.js';
import { FROM_DISK } from '../../fleet/broadcast-group.js';
import type { Fleet } from '../../fleet/fleet.js';
import type { ServedModel } from '../../fleet/served-model.js';
import { ApiError } from '../../ground/errors.js';
import type { HttpServer } from '../http/server.js';
import { beginDeltas, deltaInit, isForDeltas } from './delta-routes.js';
import { errorHandler, label, noQuery, only, SGLANG } from './fields.js';
import { probeField, readProbe } from './probe-field.js';

const {
  BROADCAST_PROTOCOL_AREAL: areal,
  BROADCAST_PROTOCOL_SGLANG: sglang,
  BROADCAST_PROTOCOL_SKYRL: skyrl,
  BROADCAST_PROTOCOL_VLLM: vllm,
} = v1.BroadcastProtocol;

const names = z.array(z.string());
const ranks = { rank_offset: z.int().min(0), world_size: z.int().min(1) };
const group_name = z.string().min(1).max(256).default('weight_update_group');
const selector = z.enum(['target', 'all'], "a draft model's weights cannot be updated alone").optional();
const tensors = { names, dtypes: names, shapes: z.array(z.array(z.int().min(0))), group_name };
const rendezvous = {
  ...ranks,
  master_address: z.string(),
  // AReaL sends a string.
  master_port: z.union([z.int(), z.string()]),
  group_name,
  backend: z.string().optional(),
};

/** What is inside depends on the engine's backend, which checks it. */
export const updateInfo = z.looseObject({ names });

const reply = z.object({ success: z.literal(true), message: z.string(), weight_version: z.string().optional() });

const ending = { weight_version: label.optional(), probe: probeField };

const end = async (body: z.infer<z.ZodObject<typeof ending>>, { fleet, model }: ServedModel) =>
  fleet.broadcasts.end(body.weight_version?.toString(), await readProbe(body.probe, model));

/** `handle` resolves to the new label if it commits an update. */
type AddRoute = <Body extends z.ZodType>(
  path: string,
  summary: string,
  body: Body,
  handle: (body: z.infer<Body>, served: ServedModel) => Promise<unknown>,
) => void;

export function addBroadcastRoutes(server: HttpServer): void {
  const routesOf =
    (protocol: v1.BroadcastProtocol): AddRoute =>
    (path, summary, body, handle) => {
      const schema = { summary, querystring: noQuery, body: body as z.ZodType, response: { 200: reply } };
      const preValidation = async ({ served, body }: FastifyRequest) => {
        if (protocol !== vllm || !(await isForDeltas(served.fleet, body))) served.fleet.broadcasts.expect(protocol);
      };
      server.post(path, { config: { access: 'admin' }, errorHandler, preValidation, schema }, async (request) => {
        const version = await handle(request.body as z.infer<typeof body>, request.served);
        if (typeof version !== 'string') return { success: true, message: 'Every engine has done so.' } as const;
        const message = `Every serving worker has version ${version}.`;
        return { success: true, message, weight_version: version } as const;
      });
    };
  addVllmRoutes(routesOf(vllm));
  addSkyrlRoute(routesOf(skyrl));
  addSglangRoutes(routesOf(sglang));
  addArealRoutes(routesOf(areal));
}

const JOIN = "Have every engine join a trainer's group";
const LEAVE = "Have every engine leave a trainer's group";
const BEGIN = 'Begin an update by broadcast';
const RECEIVE = 'Have every engine receive tensors from the trainer';
const END = 'Check and commit an update by broadcast';

/** vLLM's /update_weights, whose path an update from disk has too. */
export async function receiveUpdateInfo(fleet: Fleet, given: unknown): Promise<void> {
  fleet.broadcasts.expect(vllm);
  const { data: update_info } = updateInfo.safeParse(given);
  if (!update_info) throw new ApiError('unsupported', `update_info: only NCCL's, with names, is taken. ${FROM_DISK}`);
  await fleet.broadcasts.pass(vllm, { receives: true, body: { update_info }, tensors: update_info.names });
}

/** These are also the steps of an update by delta, which reach no engine. */
function addVllmRoutes(add: AddRoute): void {
  add(
    '/init_weight_transfer_engine',
    `${JOIN}, or begin a run of deltas`,
    only({ init_info: z.looseObject({ ...ranks, ...deltaInit }).partial() }),
    async ({ init_info }, { fleet }) => {
      if (await beginDeltas(fleet, init_info)) return;
      const { rank_offset: rankOffset, world_size: worldSize } = init_info;
      if (rankOffset === undefined || worldSize === undefined) {
        throw new ApiError(
          'unsupported',
          `init_info: only NCCL's, with rank_offset and world_size, and those of deltas are taken. ${FROM_DISK}`,
        );
      }
      await fleet.deltas.end();
      const bodyAt = (rank_offset: number) => ({ init_info: { ...init_info, rank_offset } });
      return fleet.broadcasts.join(vllm, { name: '', rankOffset, worldSize }, bodyAt);
    },
  );
  add('/shutdown_weight_transfer_engine', LEAVE, only({}), async (_body, { fleet }) => {
    if (!(await fleet.deltas.takesSteps())) await fleet.broadcasts.leave(vllm, '');
  });
  const beginning = only({ is_checkpoint_format: z.boolean().optional() });
  add('/start_weight_update', `${BEGIN} or delta`, beginning, async (body, { fleet }) =>
    (await fleet.deltas.takesSteps()) ? fleet.deltas.start() : fleet.broadcasts.begin(vllm, body),
  );
  add('/finish_weight_update', `${END} or delta`, only(ending), async (body, served) => {
    const { deltas } = served.fleet;
    if (!(await deltas.takesSteps())) return end(body, served);
    return deltas.finish({ label: body.weight_version?.toString(), probe: await readProbe(body.probe, served.model) });
  });
}

/** Before 0.5, SkyRL sent vLLM's steps to its own extension of the engine. */
function addSkyrlRoute(add: AddRoute): void {
  const kwargs = z.looseObject({ update_info: updateInfo.optional() }).default({});
  const body = only({ method: z.string(), kwargs }, 'args', 'timeout');
  add('/collective_rpc', "SkyRL's steps of an update by broadcast", body, async ({ method, kwargs }, { fleet }) => {
    if (method === 'skyrl_start_weight_update') return fleet.broadcasts.begin(skyrl, { kwargs });
    if (method === 'skyrl_finish_weight_update') return fleet.broadcasts.end();
    if (method === 'update_weights_nccl')
      return fleet.broadcasts.pass(skyrl, { receives: true, body: { kwargs }, tensors: kwargs.update_info?.names });
    const advice = method.endsWith('_for_weight_sync') ? "Turn SkyRL's offload_kv_for_weight_sync off." : FROM_DISK;
    throw new ApiError('unsupported', `The method "${method.slice(0, 64)}" is not passed on to the engines. ${advice}`);
  });
}

function addJoinRoute(add: AddRoute, path: string, protocol: v1.BroadcastProtocol): void {
  add(path, JOIN, only(rendezvous), (body, { fleet }) => {
    const placement = { name: body.group_name, rankOffset: body.rank_offset, worldSize: body.world_size };
    return fleet.broadcasts.join(protocol, placement, (rank_offset) => ({ ...body, rank_offset }));
  });
}

function addSglangRoutes(add: AddRoute): void {
  addJoinRoute(add, '/init_weights_update_group', sglang);
  add('/destroy_weights_update_group', LEAVE, only({ group_name }, ...SGLANG), (body, { fleet }) =>
    fleet.broadcasts.leave(sglang, body.group_name),
  );
  add('/begin_weight_update', BEGIN, only({ selector }, ...SGLANG), ({ selector }, { fleet }) =>
    fleet.broadcasts.begin(sglang, { selector }),
  );

  const settings = {
    selector,
    load_format: z.string().optional(),
    torch_empty_cache: z.boolean().optional(),
    weight_version: label.optional(),
    abort_all_requests: z.boolean().optional(),
  };
  const bucket = only({ ...tensors, ...settings }, 'flush_cache', ...SGLANG);
  add(
    '/update_weights_from_distributed',
    RECEIVE,
    bucket,
    async ({ weight_version, abort_all_requests, ...given }, { fleet }) => {
      if (abort_all_requests) await fleet.abort('all');
      const { names, dtypes, shapes, group_name, selector, load_format, torch_empty_cache } = given;
      const body = { names, dtypes, shapes, group_name, selector, load_format, torch_empty_cache, flush_cache: false };
      const label = weight_version?.toString();
      await fleet.broadcasts.pass(sglang, { receives: true, body, tensors: names, group: group_name, label });
    },
  );

  const flag = z.boolean().optional();
  const work = only({ restore_weights_before_load: flag, post_process_quantization: flag, post_load_weights: flag });
  add('/post_process_weights', "Run slime's and Miles's steps around an update", work, (body, { fleet }) =>
    fleet.broadcasts.pass(sglang, { receives: false, body }),
  );
  add('/end_weight_update', END, only(ending, ...SGLANG), end);
}

function addArealRoutes(add: AddRoute): void {
  addJoinRoute(add, '/areal_init_weights_update_group', areal);
  add('/areal_set_update_weight_meta', 'Tell every engine of the tensors to come', only(tensors), (body, { fleet }) =>
    fleet.broadcasts.pass(areal, { receives: false, body, tensors: body.names, group: body.group_name }),
  );
  add('/areal_update_weights_xccl', RECEIVE, only({}), (_body, { fleet }) =>
    fleet.broadcasts.pass(areal, { receives: true, body: {} }),
  );
}
