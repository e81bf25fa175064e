import { createHash } from 'node:crypto';
import { CONTRACT_VERSION, v1 } from '../../proto/contract.js';
import type { Backend } from '../backends/backend.js';
import type { ModelFacts } from '../ground/hub/model-facts.js';

/**
 * The answer to Describe. The model's name is no part of the fingerprint, since hosts may mount it in other places. Nor
 * is the context, which depends on the worker's memory: the gateway serves the shortest in its pool.
 */
export function describeModel(
  model: string,
  facts: ModelFacts,
  backend: Pick<Backend, 'maxModelLen' | 'adapterLimits' | 'precision'>,
  logitsProcessors: string[],
  weights: Pick<v1.DescribeResponse, 'arithmetic' | 'startingWeights' | 'hasCheckpointDir' | 'pool'>,
): v1.DescribeResponse {
  const { maxModelLen, adapterLimits, precision } = backend;
  const meaning = [facts.vocabSize, facts.eosTokenIds, facts.files, logitsProcessors.toSorted()];
  const fingerprint = createHash('sha256').update(JSON.stringify(meaning)).digest('hex');
  return new v1.DescribeResponse({
    ...facts,
    contractVersion: CONTRACT_VERSION,
    model,
    maxModelLen,
    logitsProcessors,
    fingerprint,
    ...weights,
    precision,
    adapterLimits,
  });
}
