import { jsonFile, type ModelFiles } from '../../../tokenizer/model-files.js';
import { invalid } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import type { Loan } from '../../ground/loan.js';
import { nextSlice } from '../../ground/time-slices.js';
import { ChatTemplate, type TemplateSources } from './chat-template.js';
import { ControlTokens } from './control-tokens.js';
import type { Conversation } from './conversation.js';
import { type ImageOptions, ModelImages, type PlacedPrompt } from './images/model-images.js';
import type { TextThreads } from './threads.js';
import { Tokenizer } from './tokenizer.js';

const batchGroup = 4;

/** How a model's text becomes token IDs: its tokenizer and its chat template. */
export class ModelText {
  readonly tokenizer: Tokenizer;
  readonly tokenizerConfig: Record<string, unknown>;
  readonly template: ChatTemplate;
  readonly images: ModelImages;
  private readonly controlTokens: ControlTokens | undefined;

  /** `chatTemplate` is Jinja source that replaces the model's own. */
  constructor(
    files: ModelFiles,
    vocabSize: number,
    chatTemplate: string | undefined,
    threads: TextThreads,
    images: ImageOptions = { modelType: '' },
  ) {
    this.tokenizer = new Tokenizer(files, vocabSize);
    this.tokenizerConfig = jsonFile(files, 'tokenizer_config.json');
    const { sanitize_control_tokens: sanitizes, chat_control_tokens: listed } = this.tokenizerConfig;
    this.images = new ModelImages(files, this.tokenizer, images);
    // An image's token that a message spells out is text. Otherwise it would take the place of the next image.
    const only = sanitizes ? undefined : this.images.reserved;
    this.controlTokens =
      sanitizes || only ? new ControlTokens(files, Array.isArray(listed) ? listed : undefined, only) : undefined;
    this.template = new ChatTemplate(
      chatTemplate === undefined
        ? templateSources(files, this.tokenizerConfig.chat_template)
        : { default: chatTemplate },
      this.tokenizer.namedTokens,
      threads,
      this.controlTokens,
      this.images.reserved !== undefined,
    );
  }

  /**
   * The IDs of a prompt that is text or IDs already. A text that is far longer than `room` tokens is refused early.
   * The text of `messages` is the template's.
   */
  async encodePrompt(
    prompt: string | number[],
    param: string,
    addSpecialTokens = true,
    room = Infinity,
  ): Promise<number[]> {
    if (typeof prompt !== 'string') return this.tokenizer.check(prompt, param);
    await this.tokenizer.expectRoom(prompt, room, param);
    const encode = (text: string, first: boolean) => this.tokenizer.encode(text, first && addSpecialTokens, param);
    const marks = param === 'messages' ? this.controlTokens : undefined;
    return this.tokenizer.check(await (marks ? marks.encode(prompt, encode) : encode(prompt, true)), param);
  }

  /** A few at a time, so that other requests get their turn at the tokenizer. */
  async encodeBatch(
    prompts: (string | number[])[],
    param: string,
    options: { addSpecialTokens?: boolean; room?: number },
  ) {
    const batch: number[][] = [];
    let tokens = 0;
    while (batch.length < prompts.length) {
      const group = prompts.slice(batch.length, batch.length + batchGroup);
      batch.push(
        ...(await Promise.all(
          group.map((prompt) => this.encodePrompt(prompt, param, options.addSpecialTokens, options.room)),
        )),
      );
      for (const ids of batch.slice(-group.length)) tokens += ids.length;
      if (tokens > limits.choicePromptTokens)
        throw invalid(param, `has more than ${limits.choicePromptTokens} tokens in all`);
      if (prompts.length > batchGroup) await nextSlice();
    }
    return batch;
  }

  /** A conversation's whole prompt, outside a session. `input_ids` take the place of its text, but not of its images. */
  async promptOf(
    conversation: Conversation,
    { input_ids: given, add_special_tokens: addSpecial }: { input_ids?: number[]; add_special_tokens?: boolean },
    loan: Loan,
    room?: number,
  ): Promise<PlacedPrompt> {
    const images = await this.images.readIn(conversation.messages, loan);
    if (given) return this.images.placeGiven(await this.encodePrompt(given, 'input_ids'), images, 'input_ids');
    return this.images.place(await this.encodeConversation(conversation, addSpecial, room), images, 'messages');
  }

  /** An image has only its placeholder here. A template writes its own BOS, so by default the tokenizer adds none. */
  async encodeConversation(conversation: Conversation, addSpecialTokens = false, room?: number): Promise<number[]> {
    return this.encodePrompt(await this.template.render(conversation), 'messages', addSpecialTokens, room);
  }
}

/** A processor's chat_template.json outranks its tokenizer's templates, but these may be the only ones to show tools. */
export function templateSources(files: ModelFiles, configured: unknown): TemplateSources {
  const own = tokenizerTemplates(files, configured);
  const { chat_template: processors } = jsonFile<{ chat_template?: string }>(files, 'chat_template.json');
  if (processors === undefined) return own;
  const forTools = own.tool_use ?? own.default;
  return {
    default: processors,
    tool_use: !processors.includes('tools') && forTools?.includes('tools') ? forTools : undefined,
  };
}

/** Files outrank all that tokenizer_config.json has, which is one template or several with names. */
function tokenizerTemplates(files: ModelFiles, configured: unknown): TemplateSources {
  const named = (name: string) => files[`additional_chat_templates/${name}.jinja`];
  const saved = { default: named('default') ?? files['chat_template.jinja'], tool_use: named('tool_use') };
  if (saved.default !== undefined || saved.tool_use !== undefined) return saved;
  if (Array.isArray(configured)) return Object.fromEntries(configured.map(({ name, template }) => [name, template]));
  return typeof configured === 'string' ? { default: configured } : { ...(configured as TemplateSources) };
}
