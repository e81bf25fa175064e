import { randomUUID } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { parse } from '../../../jinja/parser.js';
import { pythonStrip } from '../../../jinja/python-strip.js';
import { tryRender } from '../../../jinja/render.js';
import { ApiError, invalid } from '../../ground/errors.js';
import { stringifyJson } from '../../ground/json/stringify.js';
import { callsStub, findEndOfCalls } from './call-stubs.js';
import type { ControlTokens } from './control-tokens.js';
import { type Conversation, type Message, parsedArguments } from './conversation.js';
import { joinsArguments, mendMessage } from './mends.js';
import type { TextThreads } from './threads.js';
import { expectLength } from './tokenizer.js';

/** Up to this many characters of variables render in a millisecond or two, and cost less here than on a thread. */
const largestInline = 2048;

const readsTools = new LRUCache<string, boolean>({ max: 4, memoMethod: (source) => parse(source).reads.has('tools') });

/** Some processors' templates loop over a message's parts, and print nothing for content that is a string. */
const needsParts = new LRUCache<string, boolean>({
  max: 4,
  memoMethod(source) {
    const marker = randomUUID();
    const shows = (content: unknown) =>
      String(tryRender({ source, variables: [JSON.stringify({ messages: [{ role: 'user', content }] })] })).includes(
        marker,
      );
    return !shows(marker) && shows([{ type: 'text', text: marker }]);
  },
});

/** Jinja sources by name. transformers uses `tool_use`, where there is one, for a conversation with tools. */
export interface TemplateSources {
  default?: string;
  tool_use?: string;
}

/** Renders a conversation as transformers' `apply_chat_template` does. */
export class ChatTemplate {
  private readonly onThread;
  private endOfCalls: Promise<string | undefined> | undefined;

  /** `specialTokens` are the variables such as `bos_token`. */
  constructor(
    private readonly sources: TemplateSources,
    private readonly specialTokens: Record<string, string>,
    threads: TextThreads,
    private readonly controlTokens?: ControlTokens,
    private readonly takesImages = false,
  ) {
    this.onThread = threads.tasksOf<{ tryRender: typeof tryRender }>(
      new URL('../../../jinja/render.js', import.meta.url),
    );
  }

  /** Throws if `source` is no template. */
  static check(source: string): void {
    parse(source);
  }

  source(withTools: boolean): string {
    return (withTools ? this.sources.tool_use : undefined) ?? this.sources.default ?? '';
  }

  async render(conversation: Conversation): Promise<string> {
    const last = conversation.messages.at(-1);
    if (conversation.ending !== 'continue' || !last) return this.run(conversation);

    // The space shows whether the template trims a message's end, in which case the prompt's end is trimmed too.
    const marker = randomUUID();
    const messages = conversation.messages.with(-1, {
      ...last,
      content: `${last.content}${marker} `,
      parts: last.parts?.concat(`${marker} `),
    });
    const [before, after] = splitAt(await this.run({ ...conversation, messages }), marker);
    return after.startsWith(' ') ? before : pythonStrip(before, 'rstrip');
  }

  /**
   * What the template puts after the content of the assistant message at `index`: the close of that turn, and the
   * later messages. A stub stands in for that message, since templates rewrite a turn once another follows it.
   * `tail` is the end of its content that is wanted too. `ends` are the tokens with which the model ends its output.
   */
  async renderAfter(conversation: Conversation, index: number, tail = '', ends: string[] = []): Promise<string> {
    const marker = randomUUID();
    const called = conversation.messages.some(({ toolCalls }) => toolCalls?.length);
    if (called) this.endOfCalls ??= findEndOfCalls((probe) => this.run(probe), ends);
    const end = await this.endOfCalls;
    const answered = (position: number) => end !== undefined && conversation.messages[position + 1]?.role === 'tool';
    const messages = conversation.messages.map((message, position) => {
      if (position > index || message.role !== 'assistant') return message;
      if (answered(position) && message.toolCalls?.length) {
        return callsStub(message.toolCalls, position === index ? marker : '');
      }
      // Earlier turns are there only for the conversation's shape, and may hold a call that was cut short.
      return { role: 'assistant', content: position === index ? marker + tail : message.content };
    });
    const [, after] = splitAt(await this.render({ ...conversation, messages }), marker);
    if (!end || !messages[index]?.toolCalls) return after;
    if (!after.includes(end)) throw invalid('messages', `the chat template does not end the calls with ${end}`);
    return tail + after.slice(after.indexOf(end));
  }

  /** Calls that a template refuses are mended. One that takes arguments apart cannot show those that are text. */
  private run(conversation: Conversation): Promise<string> {
    return this.runOnce(conversation, false).catch((error) => {
      if (!conversation.messages.some(({ toolCalls }) => toolCalls?.length)) throw error;
      return this.runOnce(conversation, true);
    });
  }

  private async runOnce(
    { messages, tools, variables, reasoningEffort, ending }: Conversation,
    mend: boolean,
  ): Promise<string> {
    const source = this.source(tools.length > 0);
    if (!source) throw invalid('messages', 'this model has no chat template; start the gateway with --chat-template');
    expectLength(
      messages.reduce((sum, { content }) => sum + content.length, 0),
      'messages',
    );
    const knowsDeveloper = /["']developer["']/.test(source);
    const inParts = this.takesImages && needsParts.memo(source);
    const asText = mend && joinsArguments(source);
    const defaults = {
      ...this.specialTokens,
      tools: null,
      documents: null,
      reasoning_effort: reasoningEffort,
      enable_thinking: reasoningEffort && reasoningEffort !== 'none',
    };
    const prompt = {
      messages: messages.map((message) =>
        templateMessage(mend ? mendMessage(message, source) : message, { knowsDeveloper, inParts, mend, asText }),
      ),
      tools: tools.length > 0 ? tools.map((tool) => tool.definition) : undefined,
      add_generation_prompt: ending === 'generate',
    };
    const given = [variables ?? {}, prompt].map(stringifyJson);
    const marked = given.map((json) => this.controlTokens?.mark(json, source) ?? json);
    const input = { source, variables: [stringifyJson(defaults), ...marked] };
    const size = input.variables.reduce((total, json) => total + json.length, 0);
    const text = size > largestInline ? await this.onThread('tryRender', input) : tryRender(input);
    if (typeof text !== 'string') {
      throw new ApiError('invalid', `The chat template refused the messages: ${text.refusal}`, 'messages');
    }
    if (tools.length === 0 || readsTools.memo(source)) return text;
    throw invalid(
      'tools',
      "this model's chat template ignores tools; start the gateway with `--chat-template tools`, or another that shows them",
    );
  }
}

function splitAt(text: string, marker: string): [string, string] {
  const position = text.lastIndexOf(marker);
  if (position < 0) throw invalid('messages', 'the chat template drops the message that the prompt should go on from');
  return [text.slice(0, position), text.slice(position + marker.length)];
}

function templateMessage(
  message: Message,
  { knowsDeveloper, inParts, mend, asText }: Record<'knowsDeveloper' | 'inParts' | 'mend' | 'asText', boolean>,
) {
  const parts = message.parts ?? (inParts ? [message.content] : undefined);
  const calls = message.toolCalls?.map((call) => ({
    id: call.id || undefined,
    type: 'function',
    function: { name: call.name, arguments: asText ? call.arguments : parsedArguments(call, mend) },
  }));
  return {
    role: message.role === 'developer' && !knowsDeveloper ? 'system' : message.role,
    content:
      parts?.map((text) => (typeof text === 'string' ? { type: 'text', text } : { type: 'image' })) ?? message.content,
    name: message.name,
    reasoning_content: message.reasoning,
    reasoning: message.reasoning,
    thinking: message.reasoning,
    tool_calls: calls?.length ? calls : undefined,
    tool_call_id: message.toolCallId,
  };
}
