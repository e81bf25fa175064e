import { LRUCache } from 'lru-cache';
import type { v1 } from '../../proto/contract.js';
import { jsonFile } from '../../tokenizer/model-files.js';
import { ApiError, invalid } from '../ground/errors.js';
import { ModelText } from '../resources/text/model-text.js';
import { chooseFormat, type ReasoningFormat, reasoningFormats, think } from '../resources/text/reasoning-formats.js';
import type { TextThreads } from '../resources/text/threads.js';
import { type ModelDefaults, readModelDefaults } from './settings/defaults.js';

/** The server-wide flags for sampling masks and routed experts. */
export interface ReplayOptions {
  returnSamplingMask?: boolean;
  maxSamplingMask: number;
  enableReturnRoutedExperts?: boolean;
}

/**
 * When an unknown name gets the first model. `always` is for a caller that has it refused later, unless a session's pin
 * takes its place. With `if sole`, it must not be able to have meant another.
 */
export type Leniency = 'always' | 'if sole';

/** The model that a request names, once a worker has described it. */
export type ModelNamed = (name: string | undefined, lenient?: Leniency) => Promise<Model>;

export interface ModelOptions extends ReplayOptions {
  servedModelName: string[];
  /** Its name, unless it is the gateway's first. */
  pool?: string;
  /** Jinja source that replaces the model's own. */
  chatTemplate?: string;
  /** Whether generation_config.json gives defaults to all requests or to none. Left out, to all but rollouts. */
  generationConfig?: 'auto' | 'none';
  maxLogprobs: number;
  /** The names of the formats of its tool calls and its reasoning, or `auto` or `none`. */
  toolCallParser: string;
  reasoningParser: string;
  /** The hosts that images may be fetched from. */
  allowedMediaDomains?: string[];
}

/** The pool's model as a worker describes it, with the names and defaults that it is served under. */
export class Model extends ModelText {
  readonly names: [string, ...string[]];
  /** Empty for the gateway's first model. */
  readonly pool: string;
  /** Set if it stands for frozen weights. */
  readonly snapshot: v1.Snapshot | undefined;
  readonly parsers: Pick<ModelOptions, 'toolCallParser' | 'reasoningParser'>;
  readonly maxLogprobs: number;
  readonly replay: ReplayOptions;
  /** Its markers, which a thinking budget needs even where nothing is parsed. */
  readonly reasoning: ReasoningFormat;
  private readonly specialTokens = new LRUCache<string, string[]>({
    max: 16,
    memoMethod: (text) => this.spelledBy(text),
  });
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
    this.pool = options.pool ?? '';
    this.parsers = options;
    this.replay = options;
    const chosen = options.reasoningParser === 'none' ? 'auto' : options.reasoningParser;
    this.reasoning = chooseFormat(reasoningFormats, this.template.source(false), chosen) ?? think;
    this.names = [name, ...aliases];
    this.defaults = readModelDefaults(
      options.generationConfig === 'none' ? {} : jsonFile(files, 'generation_config.json'),
    );
    this.rolloutDefaults = options.generationConfig === 'auto' ? this.defaults : {};
  }

  /** The same text and limits, over a snapshot's weights and under its name. It takes no adapters. */
  frozenAs(snapshot: v1.Snapshot): Model {
    return Object.assign(Object.create(this), { snapshot, names: [snapshot.name], adapters: () => [] });
  }

  /** The name that its tokens are marked with. Those of the first model and its adapters have none. */
  get sampler(): string | undefined {
    return this.snapshot?.name ?? (this.pool || undefined);
  }

  /** A turn continues only turns with the same. It is empty for the first model. */
  get lineage(): string {
    return this.snapshot?.id ?? (this.pool && `${this.pool} ${this.description.fingerprint}`);
  }

  /** The special tokens that occur in a format's `markers`. */
  specialTokensIn(markers: string[]): string[] {
    return this.specialTokens.memo(markers.join(' '));
  }

  private spelledBy(text: string): string[] {
    const { vocabulary } = this.tokenizer;
    return Array.from(vocabulary.special, (id) => vocabulary.token(id).text).filter((token) => text.includes(token));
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
    throw modelNotFound('model', requested, names);
  }

  /** The adapter that a request chooses by either field, or undefined for the base model. */
  resolveAdapter(model: string | undefined, loraPath: string | undefined): string | undefined {
    const chosen = model && model !== 'default' && !this.names.includes(model) ? this.resolveName(model) : undefined;
    if (!loraPath) return chosen;
    if (this.snapshot) throw invalid('lora_path', 'cannot go with a snapshot');
    if (!this.adapters().includes(loraPath)) throw modelNotFound('lora_path', loraPath, this.adapters());
    if (chosen && chosen !== loraPath) throw invalid('lora_path', `names another adapter than model, "${chosen}"`);
    return loraPath;
  }
}

export function modelNotFound(param: string, requested: string, names: string[]): ApiError {
  const message = `The model "${requested}" does not exist. This server has: ${names.join(', ') || 'no adapter'}`;
  return new ApiError('notFound', message, param, 'model_not_found');
}
