// What trainers ask an engine, or SGLang's router, about itself. To them the whole pool is one engine at our address.
import { hostname, networkInterfaces } from 'node:os';
import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import { isBroadcast, v1 } from '../../../proto/contract.js';
import { poolRanks } from '../../fleet/broadcast-group.js';
import type { Survey } from '../../fleet/fleet.js';
import type { ServedModels } from '../../fleet/served-models.js';
import type { Model } from '../../generation/model.js';
import { invalid } from '../../ground/errors.js';
import { AWAITS_BROADCAST, type Worker } from '../../resources/pool/roster.js';
import type { HttpServer } from '../http/server.js';
import { routingInfo, sglangPlacement, sglangSizes, vllmConfig } from './server-info.js';

const total = (workers: Worker[], field: 'running' | 'queued' | 'slots') =>
  workers.reduce((sum, { status }) => sum + status[field], 0);

/** Under SGLang's names, where it has them. Workers that cannot see their engine's cache add nothing. */
function cacheLoad(statuses: (v1.WorkerStatus | undefined)[]) {
  const sum = (field: 'usedTokens' | 'capacityTokens' | 'preemptions') =>
    statuses.reduce((count, status) => count + (status?.cache?.[field] ?? 0), 0);
  return {
    num_used_tokens: sum('usedTokens'),
    max_total_num_tokens: sum('capacityTokens'),
    token_usage: sum('usedTokens') / (sum('capacityTokens') || 1),
    num_preemptions: sum('preemptions'),
  };
}

const labelOf = ({ snapshot }: Model, { weightVersion }: v1.FleetState) => snapshot?.version ?? weightVersion;

const identity = (model: Model, state: v1.FleetState) => ({
  model_path: model.description.model,
  tokenizer_path: model.description.model,
  served_model_name: model.names[0],
  weight_version: labelOf(model, state),
});

const pauseName = ({ pause }: v1.FleetState) =>
  pause ? (v1.PauseMode[pause] ?? 'unknown').replace('PAUSE_MODE_', '').toLowerCase() : null;

function broadcastProblem(status: v1.WorkerStatus | undefined): string {
  if (!status?.lacksWeights) return '';
  const waits = isBroadcast(status.state?.checkpointDigest ?? '');
  return `${status.broadcast?.problem ?? ''} ${waits ? AWAITS_BROADCAST : ''}`.trim();
}

/** This gateway as the caller reaches it. It is only ever told to that same caller, so its headers can be believed. */
function ownUrl({ headers, protocol, host }: FastifyRequest): string {
  const forwarded = (name: string) => headers[`x-forwarded-${name}`]?.toString().split(',')[0];
  return `${forwarded('proto') ?? protocol}://${forwarded('host') ?? host}`;
}

function isOwnUrl(text: string, request: FastifyRequest): boolean {
  const url = URL.parse(text.includes('://') ? text : `http://${text}`);
  if (!url) return false;
  if (url.host === URL.parse(ownUrl(request))?.host) return true;
  const addresses = Object.values(networkInterfaces()).flatMap((list = []) => list.map(({ address }) => address));
  const isLocal = ['localhost', hostname().toLowerCase(), ...addresses].includes(url.hostname.replace(/^\[|\]$/g, ''));
  return isLocal && Number(url.port || 80) === request.socket.localPort;
}

export function addFleetRoutes(server: HttpServer, models: ServedModels): void {
  /** Waits for the first worker, since until then the gateway may not know the fleet's state. */
  const report = (
    paths: string[],
    summary: string,
    answer: (survey: Survey, model: Model, request: FastifyRequest) => object,
  ) => {
    const handler = async (request: FastifyRequest) => {
      const loaded = await models.model(request.modelName);
      return answer(await request.served.fleet.survey(), loaded, request);
    };
    for (const path of paths) server.get(path, { schema: { summary } }, handler);
  };

  report(['/is_paused'], 'Whether the pool is paused', ({ state }) => ({ is_paused: Boolean(state.pause) }));

  report(['/is_sleeping'], 'Whether the pool is asleep', ({ state }) => ({ is_sleeping: state.asleep }));

  report(['/get_weight_version', '/weight_info'], 'The label of the serving weights', ({ state }, model) => ({
    weight_version: labelOf(model, state),
  }));

  report(
    ['/get_world_size'],
    "The ranks of all engines, or the number of workers on Tokenwire's own",
    ({ workers }) => ({ world_size: poolRanks(workers) ?? workers.length }),
  );

  report(['/model_info', '/get_model_info'], 'The model and its weight version', ({ state, workers }, model) => ({
    ...identity(model, state),
    model_type: model.description.modelType,
    architectures: model.description.architectures,
    is_generation: true,
    load_format: 'safetensors',
    preferred_sampling_params: null,
    has_image_understanding: Boolean(model.images.reserved) && workers.some(({ status }) => status.readsImages),
    has_audio_understanding: false,
  }));

  report(
    ['/server_info', '/get_server_info'],
    "The pool as SGLang's launch arguments and vLLM's configuration",
    ({ state, workers }, model, request) => ({
      ...identity(model, state),
      ...sglangPlacement(ownUrl(request), workers),
      context_length: model.description.maxModelLen,
      max_running_requests: total(workers, 'slots'),
      ...sglangSizes(workers),
      disaggregation_mode: 'null',
      enable_memory_saver: false,
      routing: routingInfo(model),
      vllm_config: vllmConfig(model, workers),
    }),
  );

  report(['/v1/loads'], "The whole pool's sequences and KV cache", ({ workers }, _model, { served: { pool } }) => ({
    loads: [
      {
        dp_rank: 0,
        num_running_reqs: total(workers, 'running'),
        num_waiting_reqs: total(workers, 'queued') + pool.heldSequences,
        max_running_requests: total(workers, 'slots'),
        ...cacheLoad(workers.map(({ status }) => status)),
      },
    ],
  }));

  server.get('/workers', { schema: { summary: "Each worker's condition, load and version" } }, async (request) => {
    const { fleet, pool, model } = request.served;
    const { state, workers } = await fleet.survey();
    const modelName = workers.length > 0 ? (await model()).names[0] : null;
    const listed = [...pool.roster.members.values()].map((member) => {
      const status = workers.find(({ address }) => address === member.address)?.status;
      const condition = pool.roster.conditionOf(member);
      const { running = 0, queued = 0, slots = 0 } = status ?? {};
      return {
        id: status?.instance ?? member.address,
        // Trainers send their abort call to this URL.
        url: ownUrl(request),
        address: member.address,
        model_id: modelName,
        worker_type: 'regular',
        is_healthy: condition === 'serving',
        condition,
        problem: member.problem ?? (broadcastProblem(status) || null),
        lacked_snapshots: state.snapshots
          .filter(({ id }) => status?.lackedSnapshots.includes(id))
          .map(({ name }) => name),
        device: status?.device ?? null,
        weight_version: status?.state?.weightVersion ?? null,
        slots,
        running,
        queued,
        load: running + queued,
        ...cacheLoad([status]),
      };
    });
    const stats = { prefill_count: 0, decode_count: 0, regular_count: listed.length };
    return {
      workers: listed,
      total: listed.length,
      stats,
      weight_version: state.weightVersion,
      pause: pauseName(state),
      asleep: state.asleep,
      held: pool.heldSequences,
      adapters: state.adapters.map(({ name, version }) => ({ name, version })),
      snapshots: state.snapshots.map(({ name, version }) => ({ name, version })),
      models: models.all.map(({ name }) => name || 'default'),
    };
  });

  const summary = "Accept a trainer's registration of this gateway as its own worker";
  server.post('/workers', { schema: { summary, body: z.object({ url: z.string() }) } }, async (request, reply) => {
    const { url } = request.body;
    if (!isOwnUrl(url, request)) {
      throw invalid(
        'url',
        `only this gateway's own address, ${ownUrl(request)}, is accepted. Workers join by --worker`,
      );
    }
    return reply.code(202).send({ status: 'accepted', worker_id: 'tokenwire', url, location: '/workers' });
  });
}
