// The engine's route for each step of a broadcast. A gateway chooses among these, and cannot name another.
import { v1 } from '../../../proto/contract.js';
import { type EngineClient, EngineError } from './engine-client.js';

export type EngineStep = 'join' | 'begin' | 'prepare' | 'receive' | 'end' | 'leave';

interface Route {
  path: string;
  /** What /collective_rpc is to call. */
  method?: string;
  /** Some releases of the engine lack the route, and do its work elsewhere. */
  optional?: boolean;
}

const rpc = (method: string): Route => ({ path: '/collective_rpc', method });

const ROUTES: Partial<Record<v1.BroadcastProtocol, Partial<Record<EngineStep, Route>>>> = {
  [v1.BroadcastProtocol.BROADCAST_PROTOCOL_VLLM]: {
    join: { path: '/init_weight_transfer_engine' },
    begin: { path: '/start_weight_update' },
    receive: { path: '/update_weights' },
    end: { path: '/finish_weight_update' },
    leave: { path: '/shutdown_weight_transfer_engine', optional: true },
  },
  [v1.BroadcastProtocol.BROADCAST_PROTOCOL_SKYRL]: {
    begin: rpc('skyrl_start_weight_update'),
    receive: rpc('update_weights_nccl'),
    end: rpc('skyrl_finish_weight_update'),
  },
  [v1.BroadcastProtocol.BROADCAST_PROTOCOL_AREAL]: {
    join: { path: '/areal_init_weights_update_group' },
    prepare: { path: '/areal_set_update_weight_meta' },
    receive: { path: '/areal_update_weights_xccl' },
  },
  [v1.BroadcastProtocol.BROADCAST_PROTOCOL_SGLANG]: {
    join: { path: '/init_weights_update_group' },
    begin: { path: '/begin_weight_update', optional: true },
    prepare: { path: '/post_process_weights', optional: true },
    receive: { path: '/update_weights_from_distributed' },
    end: { path: '/end_weight_update', optional: true },
    leave: { path: '/destroy_weights_update_group' },
  },
};

/** Makes the call once, with no time limit. `body` is JSON. A step that the protocol lacks does nothing. */
export type CallEngine = (protocol: v1.BroadcastProtocol, step: EngineStep, body?: string) => Promise<void>;

export function broadcastCalls(client: EngineClient): CallEngine {
  return async (protocol, step, body) => {
    const route = ROUTES[protocol]?.[step];
    if (!route) return;
    const fields = { ...JSON.parse(body || '{}'), method: route.method };
    try {
      const admin = protocol === v1.BroadcastProtocol.BROADCAST_PROTOCOL_SGLANG;
      const answer = await client.json<{ success?: boolean; message?: string } | null>(route.path, fields, { admin });
      if (answer?.success === false) throw new EngineError(400, answer.message ?? route.path);
    } catch (error) {
      if (!(error instanceof EngineError && error.status === 404)) throw error;
      if (!route.optional) throw new EngineError(404, `it has no route ${route.path}`);
    }
  };
}
