import { createHash } from 'node:crypto';
import { v1 } from '../../proto/contract.js';
import type { ModelFacts } from '../hub/model-facts.js';

/** The answer to Describe. The model's name is no part of the fingerprint, since hosts may mount it in other places. */
export function describeModel(
  model: string,
  facts: ModelFacts,
  maxModelLen: number,
  logitsProcessors: string[],
  startingWeights: string,
): v1.DescribeResponse {
  const meaning = [facts.vocabSize, facts.eosTokenIds, facts.files, maxModelLen, logitsProcessors.toSorted()];
  const fingerprint = createHash('sha256').update(JSON.stringify(meaning)).digest('hex');
  return new v1.DescribeResponse({ ...facts, model, maxModelLen, logitsProcessors, fingerprint, startingWeights });
}
