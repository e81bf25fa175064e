/** Request bodies for /v1/completions. Prompts are fresh each time, so nothing comes from an earlier round's cache. */
import { randomInt } from 'node:crypto';
import { tokens } from '../support/engine-client.js';

export const WORKLOADS = {
  single: { prompts: 1 },
  batch: { prompts: 32 },
  rollout: { prompts: 4, promptTokens: 512, n: 8, logprobs: 1 },
  'rollout-requests': { prompts: 4, promptTokens: 512, copies: 8, logprobs: 1 },
  agent: { prompts: 2, promptTokens: 1792, n: 16, logprobs: 1 },
  'multi-turn': { episodes: raggedEpisodes(24, 6), logprobs: 1 },
};

/** For each turn, how many tokens the environment adds and how many the model answers. They are the same in every run. */
function raggedEpisodes(episodes, turns) {
  return Array.from({ length: episodes }, (_, episode) => {
    const draws = tokens(episode, 2 * turns, 2 ** 16);
    const between = (least, most) => least + (draws.pop() % (most - least + 1));
    return Array.from({ length: turns }, (_, turn) => ({
      added: turn === 0 ? between(64, 320) : between(16, 128),
      answered: between(16, 96),
    }));
  });
}

export const randomIds = (length) => Array.from({ length }, () => randomInt(1000, 30_000));

/** Small, but it takes a server through batched prefill and decode once before anything is timed. */
export const WARM_UP = { prompts: 4, promptTokens: 32, max_tokens: 8, n: 2, logprobs: 1 };

/** The filters are switched off by name, since some servers have them on by default. */
const UNFILTERED = { temperature: 1, top_p: 1, top_k: 0, min_p: 0 };

/** Each of the prompts is sent `copies` times. Other settings are fields of the request. */
export function completionBodies({ prompts, promptTokens = 128, copies = 1, ...fields }) {
  return Array.from({ length: prompts }).flatMap(() => {
    const prompt = randomIds(promptTokens);
    return Array(copies).fill({
      prompt,
      max_tokens: 128,
      ignore_eos: true,
      return_token_ids: true,
      ...UNFILTERED,
      ...fields,
    });
  });
}
