import { parse } from 'node:path';
import { pathToFileURL } from 'node:url';
import type { v1 } from '../../../proto/contract.js';
import { Refusal } from '../../ground/refusal.js';
import type { Constraint, Restriction } from './constraint.js';
import type { Model, Plugin, Processor, Request, Scalar, Steering, Step } from './plugin.js';
import thinkingBudget from './thinking-budget.js';
import { THINK } from './thinking-span.js';
import { allow, intersect } from './token-mask.js';
import { readTokenTable } from './token-table.js';

const SHIPPED = new Map([['thinking-budget', thinkingBudget]]);

/** The name by which requests know the plug-in that `--logits-processor` names: its file's, without the extension. */
export function pluginName(specifier: string): string {
  return parse(specifier).name;
}

/** Loads the plug-ins that the operator named. The result starts a submission's plug-ins for each of its sequences. */
export async function loadPlugins(specifiers: string[], folder: string, vocabSize: number) {
  const processors = new Map<string, Processor>();
  let model: Model | undefined;
  for (const specifier of new Set(specifiers)) {
    const name = pluginName(specifier);
    if (processors.has(name)) throw new Error(`Two logits processors have the name "${name}".`);
    model ??= await readModel(folder, vocabSize);
    try {
      const plugin: Plugin = SHIPPED.get(specifier) ?? (await import(pathToFileURL(specifier).href)).default;
      const processor = typeof plugin === 'function' && (await plugin(model));
      if (typeof processor !== 'function') throw new Error('Its default export must be a function that returns one.');
      processors.set(name, processor);
    } catch (error) {
      throw new Error(`Cannot load the logits processor ${specifier}: ${reasonOf(error)}`);
    }
  }

  async function start(name: string, request: Request): Promise<Constraint> {
    const processor = processors.get(name);
    if (!processor) throw new Refusal(`No logits processor "${name}" is loaded.`, 'logits_processors');
    try {
      return constraintOf(name, await processor(request), vocabSize);
    } catch (error) {
      throw new Refusal(`The logits processor "${name}" refused the request: ${reasonOf(error)}`, 'vllm_xargs');
    }
  }

  return async (submission: v1.Submission): Promise<Constraint[][]> => {
    const { sequences, logitsProcessors: names } = submission;
    if (names.length === 0) return sequences.map(() => []);
    const request = requestOf(submission);
    return Promise.all(sequences.map(() => Promise.all(names.map((name) => start(name, request)))));
  };
}

async function readModel(folder: string, vocabSize: number): Promise<Model> {
  const { bytes, special } = await readTokenTable(folder, vocabSize);
  return { folder, special, tokens: bytes.map((token) => Buffer.from(token).toString()) };
}

function requestOf(submission: v1.Submission): Request {
  const scalar = ({ text, number, flag }: v1.Argument) => (text ?? number ?? flag) as Scalar;
  const entries = Object.entries(submission.arguments);
  const values = entries.map(([name, value]) => [name, value.list?.items.map(scalar) ?? scalar(value)]);
  const { open, close } = submission.sampling?.reasoning ?? THINK;
  return {
    reasoning: { open, close },
    promptIds: Object.freeze([...submission.promptIds]),
    arguments: Object.fromEntries(values),
  };
}

function constraintOf(name: string, step: Step, vocabSize: number): Constraint {
  const fail = (error: unknown): never => {
    throw new Error(`The logits processor "${name}" failed: ${reasonOf(error)}`);
  };
  const restrict = (steering?: Steering) => (steering ? restrictionOf(steering, vocabSize) : {});
  // The plug-in gets a copy, so that a careless `reverse()` cannot change what the model reads.
  const copy: number[] = [];
  return {
    next(outputIds) {
      while (copy.length < outputIds.length) copy.push(outputIds[copy.length] as number);
      try {
        const steering = step(copy);
        return steering instanceof Promise ? steering.then(restrict).catch(fail) : restrict(steering);
      } catch (error) {
        return fail(error);
      }
    },
    dispose() {},
  };
}

/** Checks everything that a plug-in returned, since the sampler's rows are shared with other requests. */
function restrictionOf(steering: Steering, vocabSize: number): Restriction {
  const checked = (id: number) => {
    if (Number.isInteger(id) && id >= 0 && id < vocabSize) return id;
    throw new Error(`${id} is not a token ID.`);
  };
  const maskOf = (ids: Iterable<number>) => allow(new Uint32Array(Math.ceil(vocabSize / 32)), Array.from(ids, checked));
  // The last word has bits beyond the vocabulary, which stay clear.
  const others = (word: number, at: number) => ~word & (-1 >>> Math.max(32 * (at + 1) - vocabSize, 0));
  const masks = [steering.allow && maskOf(steering.allow), steering.ban && maskOf(steering.ban).map(others)];
  const [mask, other] = masks.filter((each) => each !== undefined);
  const bias = steering.bias && new Map(steering.bias);
  for (const [id, value] of bias ?? []) {
    if (!Number.isFinite(Math.fround(value))) throw new Error(`The bias of token ${id} is not finite.`);
    checked(id);
  }
  return { mask: mask && other ? intersect(mask, other) : mask, bias };
}

function reasonOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
