import { jsonFile, type ModelFiles } from '../../../tokenizer/model-files.js';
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
      chatTemplate === undefined
        ? templateSources(files, this.tokenizerConfig.chat_template)
        : { default: chatTemplate },
      this.tokenizer.namedTokens,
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

/** Files outrank all that tokenizer_config.json has, which is one template or several with names. */
function templateSources(files: ModelFiles, configured: unknown): TemplateSources {
  const named = (name: string) => files[`additional_chat_templates/${name}.jinja`];
  const saved = { default: named('default') ?? files['chat_template.jinja'], tool_use: named('tool_use') };
  if (saved.default !== undefined || saved.tool_use !== undefined) return saved;
  if (Array.isArray(configured)) return Object.fromEntries(configured.map(({ name, template }) => [name, template]));
  return typeof configured === 'string' ? { default: configured } : { ...(configured as TemplateSources) };
}
