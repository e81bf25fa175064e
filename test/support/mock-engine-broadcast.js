/** The routes by which vLLM and SGLang receive a trainer's broadcast, with SkyRL's and AReaL's additions to vLLM. */
import { Refused } from './mock-engine-control.js';

/**
 * The tensors come over `engine.wire`, whose `join(body)` and `receive({ names, dtypes, shapes })` block as collectives
 * do. The latter resolves to a Map like that of `readTensors`. `engine.refuses` is a path that it answers with an error,
 * and `engine.calls` has each path and body. An SGLang that is `unpaired` is from before /begin_weight_update.
 */
export function broadcastRoutes(engine, { sglang, ranks, unpaired }) {
  engine.calls = [];
  const refuse = (message) => {
    throw sglang ? new Refused(400, { success: false, message }) : new Refused(500, { error: { message } });
  };
  async function join(body) {
    const name = body.group_name ?? '';
    if (sglang && engine.groups.has(name)) refuse('The specified group name has already been created.');
    await engine.wire.join(body).catch((error) => refuse(error.message));
    engine.groups.add(name);
  }
  function leave({ group_name = '' }) {
    if (!engine.groups.delete(group_name) && sglang) refuse('The group to be destroyed does not exist.');
  }
  function begin() {
    if (engine.updating) refuse(`A weight update is already ${sglang ? 'open' : 'active'}.`);
    engine.updating = true;
  }
  function end() {
    if (!engine.updating) refuse('No weight update has begun.');
    engine.updating = false;
  }
  async function receive({ group_name = '', names, dtype_names, dtypes = dtype_names, shapes, ...rest }, paired) {
    if (paired && !engine.updating) refuse('No weight update has begun.');
    if (!engine.groups.has(group_name)) refuse(`Group ${group_name} is not known.`);
    if (!engine.paused && engine.running.size > 0) engine.abuses.push('a broadcast under running requests');
    if (engine.asleep.has('weights')) engine.abuses.push('a broadcast while asleep');
    const tensors = await engine.wire.receive({ names, dtypes, shapes }).catch((error) => refuse(error.message));
    tensors.delete(engine.skipped);
    engine.setTensors(tensors);
    engine.label = rest.weight_version ?? engine.label;
  }

  let announced;
  const vllm = {
    '/get_world_size': () => ({ world_size: ranks }),
    '/init_weight_transfer_engine': ({ init_info }) => join(init_info),
    '/shutdown_weight_transfer_engine': leave,
    '/start_weight_update': begin,
    '/update_weights': ({ update_info }) => receive(update_info, true),
    '/finish_weight_update': end,
    skyrl_start_weight_update: begin,
    update_weights_nccl: ({ kwargs }) => receive(kwargs.update_info, true),
    skyrl_finish_weight_update: end,
    '/areal_init_weights_update_group': join,
    '/areal_set_update_weight_meta': (body) => {
      announced = body;
    },
    '/areal_update_weights_xccl': async () => {
      await receive(announced, false);
      engine.paused = false;
    },
  };
  const sglangRoutes = {
    '/init_weights_update_group': join,
    '/destroy_weights_update_group': leave,
    '/update_weights_from_distributed': (body) => receive(body, !unpaired),
    ...(unpaired
      ? { '/post_process_weights': () => {} }
      : { '/begin_weight_update': begin, '/end_weight_update': end }),
  };
  const recorded = (path, route) => async (body) => {
    engine.calls.push({ path, body });
    if (engine.refuses === path) refuse('CUDA out of memory');
    return (await route(body)) ?? { success: true };
  };
  const routes = Object.entries(sglang ? sglangRoutes : vllm);
  return Object.fromEntries(routes.map(([path, route]) => [path, recorded(path, route)]));
}
