// What decides a label's logprobs, and so must be the same on all workers of a pool.
import { type Probe, probeMismatch, type v1 } from '../../../proto/contract.js';

export type Identity = Pick<v1.DescribeResponse, 'arithmetic' | 'precision' | 'startingWeights'> & {
  startingProbe?: Probe;
};

/** With the last label that it has served under. */
export type PoolIdentity = Identity & { label: string };

/** Why a worker would give other logprobs than the pool even from the same weights, if it would. */
export function otherArithmetic(own: Identity, pools: Identity): string | undefined {
  if (own.arithmetic !== pools.arithmetic) return "its config.json describes another model than the pool's";
  if (own.precision === pools.precision) return undefined;
  const [its, theirs] = [own, pools].map(({ precision }) => precision || 'a precision that its engine does not show');
  return `it computes in ${its}, and the pool in ${theirs}`;
}

/** A worker of another engine does not see its weights, and has a probe in place of their digest. */
function startedApart(own: Identity, pools: Identity): boolean {
  if (own.startingProbe && pools.startingProbe)
    return Boolean(probeMismatch(own.startingProbe.logprobs, pools.startingProbe));
  return Boolean(own.startingWeights && pools.startingWeights && own.startingWeights !== pools.startingWeights);
}

/** Why a worker cannot have the pool's weights, if it cannot. */
export function otherWeights(
  own: Identity & { hasCheckpointDir: boolean },
  pools: Identity,
  state: v1.FleetState,
): string | undefined {
  if (!startedApart(own, pools)) return undefined;
  if (!state.checkpointDigest) return "it started with other weights than the pool's";
  const snapshot = state.snapshots.find(({ checkpointDigest }) => !checkpointDigest);
  if (snapshot) return `it started with other weights than those of the snapshot "${snapshot.name}"`;
  return own.hasCheckpointDir ? undefined : "it started with other weights, and has no --checkpoint-dir for the pool's";
}

export const HOW_TO_TAKE_OVER =
  'One label must mean one set of logprobs. Start it as the others were started. Or, to let it take over, stop the ' +
  'others, delete any snapshots, and give the pool a new label with /update_weight_version.';
