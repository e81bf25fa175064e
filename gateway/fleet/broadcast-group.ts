// Which engines take part in a broadcast, and at which ranks. The workers' statuses are the only record of it.
import { v1 } from '../../proto/contract.js';
import { ApiError, invalid } from '../ground/errors.js';
import type { Worker } from '../resources/pool/roster.js';

export const FROM_DISK = 'Save the weights as safetensors and call /update_weights_from_disk.';

export type Receiver = Worker & { broadcast: v1.BroadcastStatus };

/** Trainers repeat a call after a 5xx, and a broadcast must never be repeated. */
export const broadcastError = (message: string) => new ApiError('conflict', message, null, 'broadcast_failed');

/** A worker that lacks the weights counts, since the next broadcast is what it waits for. */
const staying = (workers: Worker[]) => workers.filter(({ condition }) => condition !== 'draining');

export const receiversAmong = (workers: Worker[]): Receiver[] =>
  workers.flatMap((worker) => (worker.status.broadcast ? { ...worker, broadcast: worker.status.broadcast } : []));

/** The ranks that the pool takes in a trainer's group, or undefined unless all workers are of other engines. */
export function poolRanks(workers: Worker[]): number | undefined {
  const all = staying(workers);
  const receivers = receiversAmong(all);
  if (receivers.length === 0 || receivers.length < all.length) return undefined;
  return receivers.reduce((sum, { broadcast }) => sum + broadcast.ranks, 0);
}

/** Refuses a call unless every worker's engine has its route. */
export function expectProtocol(workers: Worker[], protocol: v1.BroadcastProtocol): void {
  const engine = protocol === v1.BroadcastProtocol.BROADCAST_PROTOCOL_SGLANG ? 'sglang' : 'vllm';
  if (workers.length === 0) throw new ApiError('unavailable', 'No worker is available.');
  for (const { address, status } of staying(workers)) {
    const { broadcast, device } = status;
    const lacking =
      (!broadcast && `runs Tokenwire's own engine, which takes no weights over NCCL. ${FROM_DISK}`) ||
      (device !== engine && `runs ${device}, and this route is ${engine}'s. Use its own routes. Or: ${FROM_DISK}`) ||
      (broadcast?.obstacle && `cannot receive: ${broadcast.obstacle} Or: ${FROM_DISK}`) ||
      (protocol === v1.BroadcastProtocol.BROADCAST_PROTOCOL_VLLM &&
        !broadcast?.backend &&
        `needs vLLM to be started with --weight-transfer-config '{"backend":"nccl"}'. Or: ${FROM_DISK}`);
    if (lacking) throw new ApiError('unsupported', `Worker ${address} ${lacking}`);
  }
}

export interface Placement {
  /** Empty where the engine has one group only. */
  name: string;
  rankOffset: number;
  /** The trainer's ranks included. */
  worldSize: number;
}

/** A new group of all engines, and each one's first rank. With any rank unfilled or taken twice, all would wait for ever. */
export function formGroup(workers: Worker[], { name, rankOffset, worldSize }: Placement) {
  const members = receiversAmong(staying(workers)).sort((a, b) => a.address.localeCompare(b.address));
  const stuck = members.find(({ broadcast }) => broadcast.stuck);
  if (stuck) throw broadcastError(`Worker ${stuck.address}: ${stuck.broadcast.problem}`);
  const offsets = new Map<Receiver, number>();
  let next = rankOffset;
  for (const member of members) {
    offsets.set(member, next);
    next += member.broadcast.ranks;
  }
  if (next !== worldSize) {
    throw invalid(
      'world_size',
      `${worldSize} with a rank_offset of ${rankOffset} leaves ${worldSize - rankOffset} ranks for this pool, but its ` +
        `${members.length} engines have ${next - rankOffset}. Give the trainer one gateway as its only engine, of the ` +
        'size that /get_world_size reports, once /workers shows every worker.',
    );
  }
  const serial = 1 + Math.max(0, ...groupsOf(workers).map((group) => group.serial));
  return { members, offsets, group: { name, serial, engines: members.length } };
}

const groupsOf = (workers: Worker[]) => receiversAmong(workers).flatMap(({ broadcast }) => broadcast.groups);

/** The engines of the newest group, or of the newest with this name. It is of no use unless all are still there. */
export function membersOf(workers: Worker[], name?: string): Receiver[] {
  const [group] = groupsOf(workers)
    .filter((each) => name === undefined || each.name === name)
    .sort((a, b) => b.serial - a.serial);
  const anew = 'Have the trainer form its group anew, as it does when it starts.';
  if (!group) throw broadcastError(`No engine is in a group${name ? ` named "${name}"` : ''}. ${anew}`);
  const isIt = (each: v1.BroadcastGroup) => each.name === group.name && each.serial === group.serial;
  const members = receiversAmong(workers).filter(({ broadcast }) => broadcast.groups.some(isIt));
  if (members.length === group.engines) return members;
  throw broadcastError(`Only ${members.length} of the group's ${group.engines} engines are still in it. ${anew}`);
}
