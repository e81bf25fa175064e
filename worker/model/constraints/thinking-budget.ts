// The plug-in that comes with Tokenwire. It does what `thinking_token_budget` does.
import type { Plugin } from './plugin.js';
import { ThinkingSpans } from './thinking-span.js';

const thinkingBudget: Plugin = (model) => {
  const spans = new ThinkingSpans(model);
  return ({ promptIds, reasoning, arguments: { thinking_budget: budget } }) => {
    if (typeof budget !== 'number' || !Number.isInteger(budget) || budget < 0) {
      throw new Error('vllm_xargs.thinking_budget must be an integer of at least 0.');
    }
    const closer = spans.closer(budget, promptIds, [], reasoning);
    return (outputIds) => {
      const id = closer(outputIds);
      return id === undefined ? undefined : { allow: [id] };
    };
  };
};

export default thinkingBudget;
