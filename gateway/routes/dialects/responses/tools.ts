// A model knows only functions with plain names. So a custom tool is a function of one string, and a namespace a prefix.

import { z } from 'zod';
import { nameField } from '../../../generation/settings/fields.js';
import { schemaField } from '../../../generation/settings/structured-output.js';
import { invalid } from '../../../ground/errors.js';
import type { JsonDocument } from '../../../ground/json/document.js';
import type { JsonPath } from '../../../ground/json/source-index.js';
import { toRawJson } from '../../../ground/json/stringify.js';
import { limits } from '../../../ground/limits.js';
import type { Tool } from '../../../resources/text/conversation.js';
import { functionTool } from '../../formats/message-fields.js';

const described = { name: nameField.min(1), description: z.string().nullish() };

const inputFormat = z.discriminatedUnion('type', [
  z.object({ type: z.literal('text') }),
  z.object({ type: z.literal('grammar'), syntax: z.enum(['lark', 'regex']), definition: z.string() }),
]);

const callable = [
  z.object({
    type: z.literal('function'),
    ...described,
    parameters: schemaField.nullish(),
    strict: z.boolean().nullish(),
  }),
  z.object({ type: z.literal('custom'), ...described, format: inputFormat.nullish() }),
] as const;

const member = z.discriminatedUnion('type', callable, 'only function tools and custom tools can be in a namespace');

/** A search that the client runs. Its result brings further tools. */
const toolSearch = z.object({
  type: z.literal('tool_search'),
  execution: z.literal('client', 'only a search that the client runs is supported'),
  description: described.description,
  parameters: schemaField.nullish(),
});

export const toolsField = z
  .array(
    z.discriminatedUnion(
      'type',
      [
        ...callable,
        z.object({ type: z.literal('namespace'), ...described, tools: z.array(member).max(limits.tools) }),
        toolSearch,
      ],
      'only function tools, custom tools, namespaces and tool_search are supported',
    ),
  )
  .max(limits.tools);

type Tools = z.infer<typeof toolsField>;
type Member = z.infer<typeof member | typeof toolSearch>;

/** A tool as the client names it. */
export interface ToolName {
  name: string;
  namespace?: string | null;
}

/** A tool as the client knows it, and as the model is `shown` it. */
export interface Callable extends ToolName {
  type: Member['type'];
  shown: Tool;
}

export const flatName = ({ name, namespace }: ToolName) => (namespace ? `${namespace}__${name}` : name);

/** `root` is where `tools` lie in the document. */
export function toCallables(tools: Tools, document: JsonDocument, root: JsonPath): Callable[] {
  const toCallable = (tool: Member, path: JsonPath, namespace?: string, preface?: string | null): Callable => {
    const { type } = tool;
    const name = type === 'tool_search' ? type : tool.name;
    const description = preface ? `${preface}\n\n${tool.description ?? ''}`.trimEnd() : tool.description;
    const parameters = type === 'custom' ? inputSchema(tool.format) : document.source([...root, ...path, 'parameters']);
    const shown = functionTool({ name: flatName({ name, namespace }), description, parameters });
    return { type, name, namespace, shown };
  };
  return tools.flatMap((tool, index) => {
    if (tool.type !== 'namespace') return toCallable(tool, [index]);
    // The namespace's own description is shown once, with its first tool.
    return tool.tools.map((each, at) =>
      toCallable(each, [index, 'tools', at], tool.name, at === 0 ? tool.description : undefined),
    );
  });
}

/** One tool for each name. Searches may find a tool again, but a name must tell which kind of call the client gets. */
export function distinct(callables: Callable[]): Callable[] {
  const byName = new Map<string, Callable>();
  for (const tool of callables) {
    const { name } = tool.shown;
    const first = byName.get(name) ?? tool;
    if (first.type !== tool.type || first.namespace !== tool.namespace) {
      throw invalid('tools', `two tools would both be called "${name}"`);
    }
    byName.set(name, first);
  }
  if (byName.size > limits.tools) throw invalid('tools', `${byName.size} tools exceed the limit of ${limits.tools}`);
  return [...byName.values()];
}

function inputSchema(format: z.infer<typeof inputFormat> | null | undefined) {
  const description =
    format?.type === 'grammar' ? `Text that fits this ${format.syntax} grammar:\n${format.definition}` : undefined;
  const properties = { input: { type: 'string', description } };
  return toRawJson({ type: 'object', properties, required: ['input'], additionalProperties: false });
}

/** The names under which the model knows what `tool_choice` names. A namespace may be left out, or named as a whole. */
export function chosenNames(choice: ToolName & { type: string }, callables: Callable[]): string[] {
  const exact = callables.filter(({ shown }) => shown.name === flatName(choice));
  const inside = callables.filter(
    ({ name, namespace }) => (choice.type === 'namespace' ? namespace : name) === choice.name,
  );
  const found = choice.type !== 'namespace' && (exact.length > 0 || choice.namespace) ? exact : inside;
  return found.length > 0 ? found.map(({ shown }) => shown.name) : [flatName(choice)];
}

/** The tools as a response repeats them. */
export function echoedTools(tools: Tools, document: JsonDocument) {
  return tools.map((tool, index) => {
    if (tool.type !== 'function') return document.source(['tools', index]);
    const { type, name, description = null, strict = null } = tool;
    return { type, name, description, parameters: document.source(['tools', index, 'parameters']) ?? null, strict };
  });
}
