import type { v1 } from '../../proto/contract.js';
import { jsonFile } from '../../tokenizer/model-files.js';
import { ApiError } from '../ground/errors.js';
import { ModelText } from '../resources/text/model-text.js';
import type { TextThreads } from '../resources/text/threads.js';
import { type ModelDefaults, readModelDefaults } from './settings/defaults.js';

export interface ModelOptions {
  servedModelName: string[];
  /** Jinja source that replaces the model's own. */
  chatTemplate?: string;
  generationConfig: 'auto' | 'none';
}

/** The pool's model as a worker describes it, with the names and defaults that it is served under. */
export class Model extends ModelText {
  readonly names: [string, ...string[]];
  readonly defaults: ModelDefaults;

  constructor(
    readonly description: v1.DescribeResponse,
    options: ModelOptions,
    threads: TextThreads,
  ) {
    const { files, vocabSize } = description;
    super(files, vocabSize, options.chatTemplate, threads);
    const [name = description.model, ...aliases] = options.servedModelName;
    this.names = [name, ...aliases];
    this.defaults = readModelDefaults(
      options.generationConfig === 'auto' ? jsonFile(files, 'generation_config.json') : {},
    );
  }

  /** The name that a reply gives, for the one that its request gave. */
  resolveName(requested: string | undefined): string {
    if (!requested || requested === 'default') return this.names[0];
    if (this.names.includes(requested)) return requested;
    const message = `The model "${requested}" does not exist. This server has: ${this.names.join(', ')}`;
    throw new ApiError('notFound', message, 'model', 'model_not_found');
  }
}
