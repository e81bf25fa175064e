import { createHash } from 'node:crypto';
import { v1 } from '../../proto/contract.js';
import type { Backend } from '../backend.js';
import type { ModelFacts } from '../hub/model-facts.js';

/** Where release 0.1.0 capped the default context. */
const fingerprintedDefault = 8192;

/**
 * The answer to Describe. The model's name is no part of the fingerprint, since hosts may mount it in other places. Nor
 * is a default context, which depends on the worker's memory and release: the gateway serves the shortest in its pool.
 */
export function describeModel(
  model: string,
  facts: ModelFacts,
  backend: Pick<Backend, 'maxModelLen' | 'modelPositions' | 'statedContext' | 'adapterLimits'>,
  logitsProcessors: string[],
  startingWeights: string,
): v1.DescribeResponse {
  const { maxModelLen, modelPositions, statedContext = maxModelLen, adapterLimits } = backend;
  const context = modelPositions ? Math.min(modelPositions, fingerprintedDefault) : statedContext;
  const meaning = [facts.vocabSize, facts.eosTokenIds, facts.files, context, logitsProcessors.toSorted()];
  const fingerprint = createHash('sha256').update(JSON.stringify(meaning)).digest('hex');
  return new v1.DescribeResponse({
    ...facts,
    model,
    maxModelLen,
    logitsProcessors,
    fingerprint,
    startingWeights,
    adapterLimits,
  });
}
