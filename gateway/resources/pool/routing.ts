// Chooses a worker for a prompt. The order of preference is a rendezvous hash, so gateways agree on it without sharing
// anything, and a worker that comes or goes moves only its own share of the prompts.
import { crc32 } from 'node:zlib';
import { LRUCache } from 'lru-cache';
import type { v1 } from '../../../proto/contract.js';

/** How many tokens after an end-of-turn token it takes to name the next speaker: "\n", "<|im_start|>", "assistant". */
const ROLE_TOKENS = 3;
/** A worker is passed over once it has this many times the load of the idlest one, and some slack on top. */
const IMBALANCE = 1.5;
const MAX_SLACK = 32;
/** More slack for a prompt that was just sent there, so that a group which began below the limit ends there too. */
const GROUP_SLACK = 16;

export interface Candidate {
  status: { instance: string; slots: number };
  connection: { load: number };
}

export interface RoutingKeys {
  /** The same for every turn of a conversation. */
  conversation: number;
  /** The same for every sample of a prompt. */
  prompt: number;
}

/**
 * The length of a chat prompt's opening: everything before the first assistant turn. That is more than the system
 * prompt, which all conversations share, and it does not grow with the turns. The last end-of-turn token is followed
 * by the assistant's header, so the opening ends at the first one that is followed by the same tokens.
 */
function openingLength(ids: readonly number[], endOfTurnIds: readonly number[]): number {
  const last = ids.findLastIndex((id) => endOfTurnIds.includes(id));
  if (last < 0) return ids.length;
  const header = ids.slice(last + 1, last + 1 + ROLE_TOKENS);
  return (
    1 + ids.findIndex((id, at) => endOfTurnIds.includes(id) && header.every((next, i) => ids[at + 1 + i] === next))
  );
}

export function routingKeys(
  ids: readonly number[],
  endOfTurnIds: readonly number[],
  affinity?: string,
  images: v1.PromptImage.$Properties[] = [],
): RoutingKeys {
  const tokens = Uint32Array.from(ids);
  // Images of one size have the same tokens, and share no prefix.
  const keyOf = (length: number) =>
    images.reduce(
      (key, { id, start }) => ((start ?? 0) < length ? crc32(id ?? '', key) : key),
      crc32(tokens.subarray(0, length)),
    );
  return {
    conversation: affinity ? crc32(affinity) : keyOf(openingLength(ids, endOfTurnIds)),
    prompt: keyOf(ids.length),
  };
}

/** A CRC is linear, so it is mixed (by MurmurHash3's finalizer) before scores are compared. */
function score(key: number, instance: string): number {
  let hash = crc32(instance, key);
  hash = Math.imul(hash ^ (hash >>> 16), 0x85ebca6b);
  hash = Math.imul(hash ^ (hash >>> 13), 0xc2b2ae35);
  return hash ^ (hash >>> 16);
}

function preferred<Worker extends Candidate>(workers: Worker[], key: number): Worker {
  return workers.reduce((a, b) => (score(key, b.status.instance) > score(key, a.status.instance) ? b : a));
}

export class Router {
  /** Where recent prompts went. Losing it costs at most a prefill. */
  private readonly recent = new LRUCache<number, string>({ max: 8192 });

  /** `workers` is not empty. */
  choose<Worker extends Candidate>(workers: Worker[], keys: RoutingKeys): Worker {
    const slots = (worker: Worker) => Math.max(1, worker.status.slots);
    const idlest = Math.min(...workers.map((worker) => worker.connection.load / slots(worker)));
    const excess = (worker: Worker) =>
      worker.connection.load - IMBALANCE * idlest * slots(worker) - Math.min(slots(worker), MAX_SLACK);

    const last = this.recent.get(keys.prompt);
    const sibling = workers.find((worker) => worker.status.instance === last);
    if (sibling && excess(sibling) < GROUP_SLACK) return sibling;

    // What spills over goes by the whole prompt, since many prompts may have one opening, as with few-shot examples.
    const home = preferred(workers, keys.conversation);
    const roomy = workers.filter((worker) => excess(worker) < 0);
    const chosen = roomy.includes(home) ? home : preferred(roomy, keys.prompt);
    this.recent.set(keys.prompt, chosen.status.instance);
    return chosen;
  }
}
