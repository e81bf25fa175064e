// A real hybrid's states, through all that happens to a worker's weights.
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { readModelConfig } from '#worker/architectures/config.js';
import { ABORTED, localEngine, orders, tokens } from '../../../support/engine-client.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const config = { max_position_embeddings: 8192 };

t.test('a sequence keeps its bits through a probe, a pause, sleep and an update', async (t) => {
  const client = await localEngine(tinyCheckpoint({ architecture: 'qwen3_5_moe', fused: true, config }));
  const backend = client.target;
  t.teardown(() => backend.close());
  const promptIds = tokens(1, 70);
  const [record, sibling] = client.submit({ promptIds, maxTokens: 8000, choices: 2 });
  const sampleMore = (length = record.tokenIds.length + 3) => client.until(() => record.tokenIds.length > length);
  const score = async (tokenIds, cacheSalt) => {
    const scoring = { promptIds: [...promptIds, ...tokenIds], scoreFrom: promptIds.length, maxTokens: 0, cacheSalt };
    return (await client.generate(scoring)).scores;
  };

  await sampleMore();
  await backend.stage('next', tinyCheckpoint({ architecture: 'qwen3_5_moe_text', dtype: 'BF16', seed: 2, config }));
  const probed = await backend.score({ kind: 'weights', digest: 'next' }, promptIds);
  for (const halt of [{ pause: v1.PauseMode.PAUSE_MODE_KEEP }, { asleep: true }]) {
    await sampleMore();
    await backend.apply(orders(halt));
    await backend.apply(orders());
  }
  await sampleMore();
  const before = record.logprobs.slice();
  t.same(before, await score(record.tokenIds.slice(), 'old'));
  t.equal(sibling.cachedTokens, promptIds.length - 1);

  await backend.apply(orders({ weightVersion: 'next', checkpointDigest: 'next' }));
  await sampleMore();
  await backend.end([record.attempt, sibling.attempt], ABORTED);
  const switched = record.versions.indexOf('next');
  t.same(record.logprobs.slice(switched), (await score(record.tokenIds, 'new')).slice(switched));
  t.same(probed.map(Math.fround), (await client.generate({ promptIds, scoreFrom: 1, maxTokens: 0 })).scores);
});

t.test('a config that the operators cannot compute is refused by its key', async (t) => {
  for (const [key, value] of Object.entries({
    linear_key_head_dim: 24,
    linear_value_head_dim: 8,
    linear_num_key_heads: 3,
    linear_conv_kernel_dim: 1,
    layer_types: ['linear_attention', 'linear_attention'],
    num_experts_per_tok: 8,
    partial_rotary_factor: 0.1,
  })) {
    const folder = tinyCheckpoint({ architecture: 'qwen3_5_moe', config: { [key]: value }, shards: 0 });
    t.throws(() => readModelConfig(folder), new RegExp(`config.json: ${key}: `));
  }
});
