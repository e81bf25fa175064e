import type { GatewayClient } from './gateway-client.js';
import type { RecordedTurn } from './trajectories.js';

/** The most tokens of a difference that are reported. */
const EXCERPT_TOKENS = 6;

interface Excerpt {
  token_ids: number[];
  token_strs: string[];
}

/** The first place where a turn's text, tokenized again, gives other IDs than were sampled. */
export interface Drift {
  /** In the output. Negative where the output's start merges with the prompt's end. */
  position: number;
  sampled: Excerpt;
  retokenized: Excerpt;
}

export async function findDrift(
  turn: RecordedTurn,
  gateway: Pick<GatewayClient, 'retokenize' | 'tokenStrings'>,
): Promise<Drift | null> {
  // Both sides start with the prompt tokenized again, so an earlier turn's drift is not charged to this one.
  const prompt = await gateway.retokenize(turn.prompt());
  const sampled = prompt.concat(turn.output);
  const retokenized = await gateway.retokenize(turn.prompt().concat(turn.output));

  const shorter = Math.min(sampled.length, retokenized.length);
  let start = 0;
  while (start < shorter && sampled[start] === retokenized[start]) start++;
  if (start === sampled.length && start === retokenized.length) return null;
  let tail = 0;
  while (start + tail < shorter && sampled.at(-1 - tail) === retokenized.at(-1 - tail)) tail++;

  const excerpt = async (ids: number[]): Promise<Excerpt> => {
    const token_ids = ids.slice(start, Math.min(ids.length - tail, start + EXCERPT_TOKENS));
    return { token_ids, token_strs: await gateway.tokenStrings(token_ids) };
  };
  return { position: start - prompt.length, sampled: await excerpt(sampled), retokenized: await excerpt(retokenized) };
}
