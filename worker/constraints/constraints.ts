import type { v1 } from '../../proto/contract.js';
import type { Constraint, Constraints, Restriction } from './constraint.js';
import { GrammarCache, type GrammarOptions } from './grammar/grammar-cache.js';
import { GrammarConstraint } from './grammar/grammar-constraint.js';
import { loadPlugins } from './plugins.js';
import { intersect } from './token-mask.js';

export interface ConstraintsOptions extends GrammarOptions {
  /** As given to `--logits-processor`. */
  logitsProcessors: string[];
}

/** Loads the plug-ins. XGrammar is not loaded until a request has a grammar. */
export async function createConstraints(options: ConstraintsOptions): Promise<Constraints> {
  const startPlugins = await loadPlugins(options.logitsProcessors, options.folder, options.vocabSize);
  const cache = new GrammarCache(options);

  async function prepare(submission: v1.Submission): Promise<Constraint[]> {
    const { grammar, sampling, sequences } = submission;
    const plugins = await startPlugins(submission);
    if (!grammar) return plugins.map(combine);
    const cached = cache.acquire(grammar, sequences.length);
    const constraints = plugins.map((others) =>
      combine([new GrammarConstraint(cache, cached, grammar.afterTokenIds, sampling), ...others]),
    );
    await cache
      .withThread(cached, async () => {})
      .catch((error) => {
        for (const constraint of constraints) constraint.dispose();
        throw error;
      });
    return constraints;
  }

  return {
    prepare: (submission) =>
      submission.grammar || submission.logitsProcessors.length > 0 ? prepare(submission) : undefined,
    close: () => cache.close(),
  };
}

/** A constraint that answers without a promise whenever all of its parts do. */
function combine(parts: Constraint[]): Constraint {
  if (parts.length === 1) return parts[0] as Constraint;
  return {
    next(outputIds) {
      const results = parts.map((part) => {
        try {
          return part.next(outputIds);
        } catch (error) {
          // As a rejection it joins the other parts' promises, so that none of them is left unhandled.
          return Promise.reject(error);
        }
      });
      const pending = results.some((result) => result instanceof Promise);
      return pending ? Promise.all(results).then(merge) : merge(results as Restriction[]);
    },
    dispose() {
      for (const part of parts) part.dispose();
    },
  };
}

function merge(restrictions: Restriction[]): Restriction {
  if (restrictions.some(({ complete }) => complete)) return { complete: true };
  const masks = restrictions.flatMap(({ mask }) => (mask ? [mask] : []));
  const bias = new Map<number, number>();
  for (const [id, value] of restrictions.flatMap((each) => [...(each.bias ?? [])])) {
    bias.set(id, (bias.get(id) ?? 0) + value);
  }
  return { mask: masks.length > 0 ? masks.reduce(intersect) : undefined, bias: bias.size > 0 ? bias : undefined };
}
