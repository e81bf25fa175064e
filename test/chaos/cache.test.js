import t from 'tap';
import { scenario, sharedCluster } from './cluster.js';
import { post, promptIds } from './traffic.js';

t.test(
  '16 groups of 8 samples, each its own request, take 80% of their prompts from the cache',
  scenario,
  async (t) => {
    const { url } = await sharedCluster();
    const requests = Array.from({ length: 16 * 8 }, (_, seed) => {
      const body = { prompt: promptIds(seed >> 3, 256), seed, max_tokens: 64, ignore_eos: true };
      return post(url, '/v1/completions', body);
    });
    const replies = await Promise.all(requests);
    const cached = replies.reduce((sum, { usage }) => sum + usage.prompt_tokens_details.cached_tokens, 0);
    const share = cached / (replies.length * 256);
    t.ok(share >= 0.8, `${(100 * share).toFixed(1)}%, where one prefill for each group would be 87.2%`);
  },
);
