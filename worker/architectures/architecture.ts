// A family of models is one file. It reads its own keys of config.json, and builds its layers from blocks/.
import type { z } from 'zod';
import type { ModelConfig } from './model-config.js';
import type { Program } from './program.js';

export interface Architecture<Own extends object = object> {
  modelTypes: string[];
  /** transformers' values for the keys that config.json leaves out. A null there does not count as left out. */
  defaults: Record<string, unknown>;
  /** Brings keys that mean something else in this family to their usual meaning, before any is read. */
  respell?(keys: Record<string, unknown>): Record<string, unknown>;
  /** Reads this family's own keys as plain data, which becomes part of its `ModelConfig`. */
  settings(layers: number): z.ZodType<Own>;
  /** The name that `build` knows a checkpoint's tensor by, or undefined for one that no text depends on. */
  tensorName?(stored: string): string | undefined;
  /** What to change for a model of two small layers that has each kind of operator. A device is checked on that. */
  miniature(config: ModelConfig<Own>): Partial<Own>;
  /** Returns the logits. */
  build(program: Program, config: ModelConfig<Own>): string;
}

/** A `tensorName` for the language model within a model that also reads images, or drafts. */
export function languageModelName(stored: string): string | undefined {
  if (/^(model\.)?(visual|vision_tower|multi_modal_projector|mtp)\./.test(stored)) return undefined;
  return stored.replace(/^model\.language_model\./, 'model.').replace(/^language_model\./, '');
}

/** For a `miniature`: it spans several of a kernel's tiles, and is still so narrow that one position more or less shows. */
export const smallWindow = 19;
/** For a `miniature`. */
export const smallMixture = { experts: 8, expertsPerToken: 3 };
