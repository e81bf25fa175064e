// Whether a request's turns can be stored, which is asked before anything is sampled.
import type { Prompt } from '../../generation/prompt-record.js';
import type { TokenRecord } from '../../generation/token-record.js';
import { ApiError } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import type { Store } from '../../resources/store/store.js';

/** About how much JSON each of these takes. A token has its ID, its text and its loss mask. */
const BYTES = { turn: 850, promptToken: 7, token: 12, logprob: 6, alternative: 8, position: 3, expert: 4 / 3 };

/** What a prompt has that its record lacks. */
export interface Added {
  tokens: number;
  imageBytes: number;
}

const alternativesOf = ({ alternatives = 0, given }: Prompt) => alternatives + given.length;

/** No record could hold more, and writing it out would stop the event loop for seconds. */
export function checkEntries(prompt: Prompt, tokens: number): void {
  const entries = tokens * (1 + alternativesOf(prompt));
  if (entries <= limits.turnEntries) return;
  const message =
    `A request's turns may hold at most ${limits.turnEntries} tokens and alternatives, and these come to ${entries}. ` +
    'Give a smaller n, max_tokens or top_logprobs.';
  throw new ApiError('tooLarge', message, null, 'record_too_large');
}

/** The same for sampling masks and routed experts, whose length shows only once they are there. */
export function checkReplayValues(records: TokenRecord[]): void {
  let values = 0;
  for (const { columns, ids } of records) {
    for (const name of ['sampling_mask', 'sampling_mask_logprobs'] as const) values += columns.get(name)?.size ?? 0;
    values += ids.length * (columns.get('routed_experts')?.width ?? 0);
  }
  if (values <= limits.turnReplayValues) return;
  const message =
    `A request's outputs may have at most ${limits.turnReplayValues} values in sampling masks and routed experts, and ` +
    `these have ${values}. Give a smaller n, max_tokens or top_k.`;
  throw new ApiError('tooLarge', message, null, 'record_too_large');
}

/**
 * A request that states its length is measured by it. One that does not may run to the end of the context, which few do,
 * so only its least length counts.
 */
export async function checkRoom(store: Store, key: string, prompt: Prompt, added: Added, statesLength: boolean) {
  const { n, settings, scoring, ids, modes, replay } = prompt;
  const tokens = n * (statesLength || settings.ignore_eos ? settings.max_tokens : settings.min_tokens);
  checkEntries(prompt, tokens);
  const beside = (alternatives: number) => alternatives && BYTES.position + alternatives * BYTES.alternative;
  const columns = new Set(Object.values(modes)).size;
  const outputs = n * BYTES.turn + tokens * (BYTES.token + columns * BYTES.logprob + beside(alternativesOf(prompt)));
  const scores = scoring ? ids.length * beside(1 + scoring.top + prompt.given.length) : 0;
  const [layers = 0, perToken = 0] = replay.recordsRoutesFrom === undefined ? [] : replay.routesShape;
  const routes = Math.ceil((added.tokens + tokens) * layers * perToken * BYTES.expert);
  await store.checkRoom(key, routes + added.tokens * BYTES.promptToken + added.imageBytes + outputs + scores);
}
