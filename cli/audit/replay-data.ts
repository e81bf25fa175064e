// Compares a turn's sampling masks and routed experts with those that the model gives for the same tokens.
import { type GatewayClient, GatewayError } from './gateway-client.js';
import type { RecordedTurn } from './trajectories.js';

export const replayNames = ['sampling_mask', 'routed_experts'] as const;
export type ReplayName = (typeof replayNames)[number];

/** How many positions were compared, and at how many of them the sets differ. */
export type Differences = Partial<Record<ReplayName, { positions: number; differing: number }>>;

const asSet = (ids: ArrayLike<number>) => Int32Array.from(ids).sort().join();

/** `checked` are the output positions that the served weights sampled. What cannot be computed again is left out. */
export async function findDifferences(
  turn: RecordedTurn,
  gateway: GatewayClient,
  checked: number[],
): Promise<Differences> {
  const differences: Differences = {};
  const { masks, routes } = turn;
  const count = (same: boolean[]) => ({ positions: same.length, differing: same.filter((each) => !each).length });
  const again = (fields: object) =>
    gateway.decode(turn, fields).then(
      // The weights may have changed since the turn was scored.
      (decoded) => (checked.every((at) => decoded.versions[at] === turn.versions[at]) ? decoded : undefined),
      (error) => {
        if (!(error instanceof GatewayError && error.status === 400)) throw error;
      },
    );

  const drawnAmong = masks && (await again({ return_sampling_mask: true }))?.masks;
  if (masks && drawnAmong) {
    const drawn = checked.filter((at) => masks[at]?.length);
    differences.sampling_mask = count(drawn.map((at) => asSet(masks[at] ?? []) === asSet(drawnAmong[at] ?? [])));
  }
  const routed =
    routes && (await again({ return_routed_experts: true, routed_experts_prompt_start: routes.start }))?.routes;
  if (routes && routed) {
    const [layers = 0, perToken = 0] = routes.shape;
    const sameRow = (row: number) =>
      Array.from({ length: layers }, (_, layer) => (row * layers + layer) * perToken).every(
        (at) => asSet(routes.values.subarray(at, at + perToken)) === asSet(routed.subarray(at, at + perToken)),
      );
    // A token vouches for the row before it, and the first for all of the prompt's.
    const promptRows = routes.values.length / layers / perToken - turn.output.length + 1;
    const rows = checked.flatMap((at) => (at === 0 ? [...Array(promptRows).keys()] : promptRows + at - 1));
    differences.routed_experts = count(rows.map(sameRow));
  }
  return differences;
}
