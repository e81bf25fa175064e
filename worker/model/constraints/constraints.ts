import type { v1 } from '../../../proto/contract.js';
import type { Constraint, Constraints, Restriction } from './constraint.js';
import { GrammarCache, type GrammarOptions } from './grammar/grammar-cache.js';
import { GrammarConstraint } from './grammar/grammar-constraint.js';
import { unpackVocabulary } from './grammar/packed-vocabulary.js';
import { loadPlugins } from './plugins.js';
import { type Closer, type ThinkingSpans, thinkingSpansOf } from './thinking-span.js';
import { allow, intersect } from './token-mask.js';

export interface ConstraintsOptions extends GrammarOptions {
  /** As given to `--logits-processor`. */
  logitsProcessors: string[];
}

/** Loads the plug-ins. XGrammar is not loaded until a request has a grammar. */
export async function createConstraints(options: ConstraintsOptions): Promise<Constraints> {
  const startPlugins = await loadPlugins(options.logitsProcessors, options.folder, options.vocabSize);
  const cache = new GrammarCache(options);

  let spans: ThinkingSpans | undefined;

  async function prepare(submission: v1.Submission): Promise<Constraint[]> {
    const { grammar, sampling, promptIds } = submission;
    const budget = sampling.thinkingBudget ?? undefined;
    if (budget === undefined) return prepareMasks(submission);
    const vocabulary = await cache.readVocabulary();
    spans ??= thinkingSpansOf(unpackVocabulary(vocabulary));
    const closer = spans.closer.bind(spans, budget, promptIds, grammar?.afterTokenIds, sampling.reasoning);
    // A refusal must come before any grammar is acquired.
    const closers = submission.sequences.map(() => closer());
    const masks = await prepareMasks(submission);
    return masks.map((each, index) => withCloser(each, closers[index] as Closer, options.vocabSize));
  }

  async function prepareMasks(submission: v1.Submission): Promise<Constraint[]> {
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
    prepare(submission) {
      const { grammar, logitsProcessors, sampling } = submission;
      const constrained = grammar || logitsProcessors.length > 0 || typeof sampling.thinkingBudget === 'number';
      return constrained ? prepare(submission) : undefined;
    },
    close: () => cache.close(),
  };
}

/** The close waits where the constraint forbids it, as a grammar does in the middle of a character. */
function withCloser(constraint: Constraint, closer: Closer, vocabSize: number): Constraint {
  return {
    next(outputIds) {
      const id = closer(outputIds);
      const result = constraint.next(outputIds);
      if (id === undefined) return result;
      const force = (restriction: Restriction): Restriction => {
        const only = allow(new Uint32Array(Math.ceil(vocabSize / 32)), [id]);
        const allowed = !restriction.mask || intersect(only, restriction.mask).some(Boolean);
        return allowed && !restriction.complete ? { mask: only } : restriction;
      };
      return result instanceof Promise ? result.then(force) : force(result);
    },
    dispose: () => constraint.dispose(),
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
