/** The sampling rules as plain loops in double precision, to hold the in-graph sampler against. */

export function logSoftmax(logits) {
  const peak = logits.reduce((best, logit) => Math.max(best, logit));
  const logTotal = Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit - peak), 0));
  return logits.map((logit) => logit - peak - logTotal);
}

/**
 * The logprob of every token as the next one, -Infinity for those that cannot be drawn. `sampling` has the fields of
 * the gRPC message. `margin` is how near the closest filter came to keeping one token more or fewer.
 */
export function referenceDistribution(modelLogits, sampling, { promptIds = [], outputIds = [], restriction } = {}) {
  const { temperature = 1, topK = 0, topP = 1, minP = 0, minTokens = 0, repetitionPenalty = 1 } = sampling;
  const { allowedTokenIds = [], stopTokenIds = [], logitBias = [] } = sampling;
  const { frequencyPenalty = 0, presencePenalty = 0 } = sampling;

  const logits = Array.from(modelLogits, (modelLogit, id) => {
    if (allowedTokenIds.length > 0 && !allowedTokenIds.includes(id)) return -Infinity;
    if (outputIds.length < minTokens && stopTokenIds.includes(id)) return -Infinity;
    if (restriction?.mask && !(restriction.mask[id >> 5] & (1 << (id % 32)))) return -Infinity;
    let logit = modelLogit + (logitBias.find(({ tokenId }) => tokenId === id)?.bias ?? 0);
    logit += restriction?.bias?.get(id) ?? 0;
    const count = outputIds.filter((other) => other === id).length;
    if (count > 0 || promptIds.includes(id)) logit = logit > 0 ? logit / repetitionPenalty : logit * repetitionPenalty;
    return logit - count * frequencyPenalty - (count > 0 ? presencePenalty : 0);
  });
  if (temperature === 0) return { logprobs: logSoftmax(logits), margin: Infinity };

  let logprobs = logSoftmax(logits.map((logit) => logit / temperature));
  let margin = Infinity;
  const keepFrom = (least) => logSoftmax(logprobs.map((logprob) => (logprob >= least ? logprob : -Infinity)));
  const sorted = () => logprobs.filter(Number.isFinite).sort((a, b) => b - a);

  if (minP > 0) {
    const [best, ...others] = sorted();
    for (const logprob of others) margin = Math.min(margin, Math.abs(logprob - best - Math.log(minP)));
    logprobs = keepFrom(best + Math.log(minP));
  }
  if (topK > 0 && topK < sorted().length) {
    const [last, next] = sorted().slice(topK - 1);
    margin = Math.min(margin, last - next);
    logprobs = keepFrom(last);
  }
  if (topP < 1) {
    let mass = 0;
    const order = sorted();
    const last = order.findIndex((logprob) => {
      mass += Math.exp(logprob);
      margin = Math.min(margin, Math.abs(mass - topP));
      return mass >= topP;
    });
    margin = Math.min(margin, order.at(last) - (order[last + 1] ?? -Infinity));
    logprobs = keepFrom(order.at(last));
  }
  return { logprobs, margin };
}
