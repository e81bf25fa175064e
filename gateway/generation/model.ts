import type { v1 } from '../../proto/contract.js';
import { jsonFile } from '../../tokenizer/model-files.js';
import { ApiError, invalid } from '../ground/errors.js';
import { ModelText } from '../resources/text/model-text.js';
import type { TextThreads } from '../resources/text/threads.js';
import { type ModelDefaults, readModelDefaults } from './settings/defaults.js';

export interface ModelOptions {
  servedModelName: string[];
  /** Jinja source that replaces the model's own. */
  chatTemplate?: string;
  /** Whether generation_config.json gives defaults to all requests or to none. Left out, to all but rollouts. */
  generationConfig?: 'auto' | 'none';
  maxLogprobs: number;
  /** The hosts that images may be fetched from. */
  allowedMediaDomains?: string[];
}

/** The pool's model as a worker describes it, with the names and defaults that it is served under. */
export class Model extends ModelText {
  readonly names: [string, ...string[]];
  readonly maxLogprobs: number;
  private readonly defaults: ModelDefaults;
  private readonly rolloutDefaults: ModelDefaults;

  constructor(
    readonly description: v1.DescribeResponse,
    options: ModelOptions,
    threads: TextThreads,
    /** The names of the fleet's adapters, as they are now. */
    readonly adapters: () => string[],
  ) {
    const { files, vocabSize, modelType } = description;
    super(files, vocabSize, options.chatTemplate, threads, { ...options, modelType });
    const [name = description.model, ...aliases] = options.servedModelName;
    this.maxLogprobs = options.maxLogprobs;
    this.names = [name, ...aliases];
    this.defaults = readModelDefaults(
      options.generationConfig === 'none' ? {} : jsonFile(files, 'generation_config.json'),
    );
    this.rolloutDefaults = options.generationConfig === 'auto' ? this.defaults : {};
  }

  /** A rollout is in a session or asks for token IDs. Its trainer knows nothing of the model's defaults. */
  defaultsFor({ rollout }: { rollout: boolean }): ModelDefaults {
    return rollout ? this.rolloutDefaults : this.defaults;
  }

  /** The most tokens that a prompt could have and not be refused. */
  roomFor({ truncate_prompt_tokens }: { truncate_prompt_tokens?: number } = {}): number {
    return truncate_prompt_tokens === undefined ? this.description.maxModelLen : Infinity;
  }

  /** The name that a reply gives, for the one that its request gave. */
  resolveName(requested: string | undefined): string {
    if (!requested || requested === 'default') return this.names[0];
    const names = [...this.names, ...this.adapters()];
    if (names.includes(requested)) return requested;
    throw missing('model', requested, names);
  }

  /** The adapter that a request chooses by either field, or undefined for the base model. */
  resolveAdapter(model: string | undefined, loraPath: string | undefined): string | undefined {
    const chosen = model && model !== 'default' && !this.names.includes(model) ? this.resolveName(model) : undefined;
    if (!loraPath) return chosen;
    if (!this.adapters().includes(loraPath)) throw missing('lora_path', loraPath, this.adapters());
    if (chosen && chosen !== loraPath) throw invalid('lora_path', `names another adapter than model, "${chosen}"`);
    return loraPath;
  }
}

function missing(param: string, requested: string, names: string[]): ApiError {
  const message = `The model "${requested}" does not exist. This server has: ${names.join(', ') || 'no adapter'}`;
  return new ApiError('notFound', message, param, 'model_not_found');
}
