import type { v1 } from '../../proto/contract.js';
import { ApiError } from '../errors.js';
import { isObject } from '../json/document.js';
import { ChatTemplate, type TemplateSources } from '../prompt/chat-template.js';
import type { Conversation } from '../prompt/conversation.js';
import { type ModelDefaults, readModelDefaults } from '../sampling/defaults.js';
import type { TextThreads } from '../text-threads.js';
import { Tokenizer } from './tokenizer.js';

export interface ModelOptions {
  servedModelName: string[];
  /** Jinja source that replaces the model's own. */
  chatTemplate?: string;
  generationConfig: 'auto' | 'none';
  toolCallParser: 'auto' | 'hermes' | 'llama3_json' | 'none';
  reasoningParser: 'think' | 'none';
}

/** The pool's model as far as text is concerned, built from what a worker describes. */
export class Model {
  readonly names: [string, ...string[]];
  readonly tokenizer: Tokenizer;
  readonly tokenizerConfig: Record<string, unknown>;
  readonly template: ChatTemplate;
  readonly defaults: ModelDefaults;

  constructor(
    readonly description: v1.DescribeResponse,
    readonly options: ModelOptions,
    threads: TextThreads,
  ) {
    const { files } = description;
    const json = (name: string): Record<string, unknown> => JSON.parse(files[name] ?? '{}');
    const [name = description.model, ...aliases] = options.servedModelName;
    this.names = [name, ...aliases];
    this.tokenizer = new Tokenizer(files['tokenizer.json'] ?? '', description.vocabSize);
    this.tokenizerConfig = json('tokenizer_config.json');
    this.template = new ChatTemplate(
      templateSources(options.chatTemplate ?? files['chat_template.jinja'] ?? this.tokenizerConfig.chat_template),
      { ...specialTokens(json('special_tokens_map.json')), ...specialTokens(this.tokenizerConfig) },
      threads,
    );
    this.defaults = readModelDefaults(options.generationConfig === 'auto' ? json('generation_config.json') : {});
  }

  /** The name that a reply gives, for the one that its request gave. */
  resolveName(requested: string | undefined): string {
    if (!requested || requested === 'default') return this.names[0];
    if (this.names.includes(requested)) return requested;
    const message = `The model "${requested}" does not exist. This server has: ${this.names.join(', ')}`;
    throw new ApiError('notFound', message, 'model', 'model_not_found');
  }

  /** The IDs of a prompt that is text or IDs already. */
  async encodePrompt(prompt: string | number[], param: string, addSpecialTokens = true): Promise<number[]> {
    const ids = typeof prompt === 'string' ? await this.tokenizer.encode(prompt, addSpecialTokens, param) : prompt;
    return this.tokenizer.check(ids, param);
  }

  /** A template writes its own BOS, so by default the tokenizer adds none. */
  async encodeConversation(conversation: Conversation, addSpecialTokens = false): Promise<number[]> {
    return this.encodePrompt(await this.template.render(conversation), 'messages', addSpecialTokens);
  }
}

/** tokenizer_config.json holds one template, or a list of named ones. */
function templateSources(configured: unknown): TemplateSources {
  if (Array.isArray(configured)) return Object.fromEntries(configured.map(({ name, template }) => [name, template]));
  return typeof configured === 'string' ? { default: configured } : {};
}

function specialTokens(config: Record<string, unknown>): Record<string, string> {
  return Object.fromEntries(
    Object.entries(config).flatMap(([name, token]) => {
      const text = isObject(token) ? token.content : token;
      return name.endsWith('_token') && typeof text === 'string' ? [[name, text]] : [];
    }),
  );
}
