import { jsonFile, type ModelFiles } from '../../../tokenizer/model-files.js';
import { isObject } from '../../ground/json/document.js';
import { ChatTemplate, type TemplateSources } from './chat-template.js';
import type { Conversation } from './conversation.js';
import type { TextThreads } from './threads.js';
import { Tokenizer } from './tokenizer.js';

/** How a model's text becomes token IDs: its tokenizer and its chat template. */
export class ModelText {
  readonly tokenizer: Tokenizer;
  readonly tokenizerConfig: Record<string, unknown>;
  readonly template: ChatTemplate;

  /** `chatTemplate` is Jinja source that replaces the model's own. */
  constructor(files: ModelFiles, vocabSize: number, chatTemplate: string | undefined, threads: TextThreads) {
    this.tokenizer = new Tokenizer(files, vocabSize);
    this.tokenizerConfig = jsonFile(files, 'tokenizer_config.json');
    this.template = new ChatTemplate(
      templateSources(chatTemplate ?? files['chat_template.jinja'] ?? this.tokenizerConfig.chat_template),
      { ...specialTokens(jsonFile(files, 'special_tokens_map.json')), ...specialTokens(this.tokenizerConfig) },
      threads,
    );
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
