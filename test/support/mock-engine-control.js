/** The control routes of vLLM and SGLang. As in the real engines, a load is in place, and keeps the prefix cache. */
import { readTensors, weightsId } from './mock-engine-weights.js';

/** An answer other than 200. */
export class Refused extends Error {
  constructor(status, body) {
    super('refused');
    Object.assign(this, { status, body });
  }
}

/**
 * Adds to `engine` its `label`, `paused`, `weights` (see `weightsId`), the set of parts that are `asleep`, the paths of its
 * `loads`, and `abuses`: calls that would have corrupted or killed a real engine. `overwrite(folder)` and `restart()` act
 * behind the worker's back. A load awaits `beforeLoad`, passes over the tensor `skipped` without a word, and takes the
 * first of `loadFaults`: "halfway" stops in the middle, and "reported" loads all but says that it failed.
 */
export function controlRoutes(engine, { sglang, base, model, losesWeights }) {
  const baseTensors = readTensors(base);
  let tensors;
  const setTensors = (next) => {
    tensors = next;
    engine.weights = weightsId(tensors, baseTensors);
  };
  const clearCache = () => {
    engine.prefixes.clear();
    for (const request of engine.running) request.context = undefined;
  };
  const begin = () => {
    Object.assign(engine, { label: 'default', paused: false, asleep: new Set(), prefixes: new Map() });
    Object.assign(engine, { groups: new Set(), updating: false });
    engine.adapters.clear();
    setTensors(readTensors(model));
  };
  Object.assign(engine, { loads: [], loadFaults: [], abuses: [], running: new Set() });
  engine.overwrite = (folder) => setTensors(readTensors(folder));
  engine.setTensors = (some) => setTensors(new Map([...tensors, ...some]));
  engine.restart = () => {
    engine.server.closeAllConnections();
    begin();
  };
  begin();

  /** Returns what went wrong. */
  async function load(path) {
    if (!engine.paused && engine.running.size > 0) engine.abuses.push('a load under running requests');
    if (engine.asleep.has('weights')) engine.abuses.push('a load while asleep');
    if (engine.updating) engine.abuses.push('a load within a broadcast');
    engine.loads.push(path);
    await engine.beforeLoad?.(path);
    const fault = engine.loadFaults.shift();
    const next = new Map(tensors);
    let problem = fault && `The load failed ${fault}.`;
    for (const [index, [name, tensor]] of [...readTensors(path)].entries()) {
      if (fault === 'halfway' && index > next.size / 2) break;
      if (!next.has(name) || name === engine.skipped) continue;
      if (tensor.shape !== next.get(name).shape) {
        problem = `Attempted to load weight (${tensor.shape}) into parameter (${next.get(name).shape})`;
        break;
      }
      next.set(name, tensor);
    }
    setTensors(next);
    return problem;
  }

  const resume = () => {
    if (engine.asleep.size > 0) engine.abuses.push('a resume while asleep');
    if (engine.updating) engine.abuses.push('a resume within a broadcast');
    engine.paused = false;
    return {};
  };
  const sleep = () => {
    clearCache();
    engine.asleep = new Set(['weights', 'kv_cache']);
    if (losesWeights) setTensors(new Map([...tensors].map(([name, { shape }]) => [name, { shape, hash: 1 }])));
    return null;
  };
  const wake = (tags) => {
    if (engine.wakeProblem) throw new Refused(500, { error: { message: engine.wakeProblem } });
    for (const tag of tags?.length > 0 ? tags : [...engine.asleep]) engine.asleep.delete(tag);
    return null;
  };
  const setLabel = ({ new_version }) => {
    engine.label = new_version;
    return { success: true };
  };
  const expectMode = (mode, ...keeping) => keeping.includes(mode) || engine.abuses.push('a call that ends requests');

  const vllm = {
    '/pause': (_, query) => {
      expectMode(query.get('mode'), 'keep');
      engine.paused = true;
      if (query.get('clear_cache') !== 'false') clearCache();
      return {};
    },
    '/resume': resume,
    '/collective_rpc': async ({ kwargs }) => {
      const message = await load(kwargs.weights_path);
      if (message) throw new Refused(500, { error: { message } });
      return { results: [null] };
    },
    '/update_weight_version': setLabel,
    '/weight_info': () => ({ weight_version: engine.label }),
    '/sleep': (_, query) => {
      expectMode(query.get('mode'), 'keep');
      engine.paused = true;
      return sleep();
    },
    '/wake_up': (_, query) => {
      wake(query.getAll('tags'));
      return engine.asleep.size === 0 ? resume() : {};
    },
    '/is_sleeping': () => ({ is_sleeping: engine.paused || engine.asleep.size > 0 }),
  };

  const isIdle = () => engine.running.size === 0 || engine.paused === 'retract';
  const sglangRoutes = {
    '/pause_generation': ({ mode }) => {
      expectMode(mode, 'retract', 'in_place');
      engine.paused = mode;
      if (mode === 'retract') for (const request of engine.running) request.context = undefined;
      return {};
    },
    '/continue_generation': resume,
    '/flush_cache': () => {
      if (!isIdle() || engine.busyFlushes-- > 0) throw new Refused(400, 'Flush cache failed.');
      clearCache();
      return 'Cache flushed.';
    },
    '/update_weights_from_disk': async ({ model_path, flush_cache = true }) => {
      const message = await load(model_path);
      if (message?.includes('reported')) return { success: false, message };
      if (message) throw new Refused(400, { success: false, message });
      if (flush_cache) clearCache();
      return { success: true };
    },
    '/update_weight_version': ({ abort_all_requests = true, ...body }) => {
      expectMode(abort_all_requests, false);
      return setLabel(body);
    },
    '/model_info': () => ({ weight_version: engine.label }),
    '/release_memory_occupation': () => {
      if (!isIdle()) throw new Refused(400, { error: { message: 'Requests are still running.' } });
      return sleep();
    },
    '/resume_memory_occupation': ({ tags }) => wake(tags),
  };
  return sglang ? sglangRoutes : vllm;
}
