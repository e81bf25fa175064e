/** How far the logprobs that a server samples with are from those of transformers in float32. */
import { pythonModule } from '../interop/python.js';
import { tokens } from '../support/engine-client.js';
import { httpClient } from '../support/http-client.js';
import { completionBodies } from './workloads.js';

/** Every server gets the same prompts, all at once, and samples its own tokens. */
export function sampleRollouts({ url, model }) {
  const bodies = completionBodies({ prompts: 8, max_tokens: 64, logprobs: 1 });
  return Promise.all(
    bodies.map(async (body, seed) => {
      const prompt = tokens(seed, 32, 29_000).map((id) => id + 1000);
      const [choice] = (await httpClient(url).ok('/v1/completions', { ...body, model, prompt, seed })).choices;
      return { ids: [...prompt, ...choice.token_ids], start: prompt.length, logprobs: choice.logprobs.token_logprobs };
    }),
  );
}

/** The largest gap in each list of rollouts. It needs the Python of `npm run test:interop`. */
export async function largestGaps(folder, lists) {
  let stop;
  const python = pythonModule({ teardown: (callback) => (stop = callback) }, 'reference_model');
  const largest = [];
  for (const rollouts of lists) {
    const gaps = [];
    for (const { ids, start, logprobs } of rollouts) {
      const expected = await python('score', { model: folder, ids, start });
      gaps.push(...expected.map(({ logprob }, at) => Math.abs(logprob - logprobs[at])));
    }
    largest.push(Math.max(...gaps));
  }
  await stop();
  return largest;
}
