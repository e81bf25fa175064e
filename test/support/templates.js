/** Small chat templates that show tools and past calls in the two formats. The real ones are in the interop tests. */

/** ChatML with Hermes calls. As Qwen3's does, it drops reasoning once a user has spoken again. */
export const HERMES_TEMPLATE = String.raw`
{%- if tools %}{{- '<|im_start|>system\n' + (tools | tojson) + '<|im_end|>\n' }}{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' }}
{%- if message.reasoning_content and messages[-1].role != 'user' %}
{{- '<think>' + message.reasoning_content + '</think>' }}
{%- endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' + (call.function.arguments | tojson) + '}\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}{%- endif %}`;

export const LLAMA_TEMPLATE = String.raw`
{%- if tools %}{{- '<|im_start|>system\n' + (tools | tojson) + '<|im_end|>' }}{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' + (message.content | trim) }}
{%- for call in message.tool_calls or [] %}
{{- '{"name": "' + call.function.name + '", "parameters": ' + (call.function.arguments | tojson) + '}' }}
{%- endfor %}
{{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}{%- endif %}`;

const parameters = {
  type: 'object',
  properties: { city: { enum: ['Oslo', 'Lima'] } },
  required: ['city'],
  additionalProperties: false,
};

/** The same two tools as chat spells them, and as responses does. */
export const CHAT_TOOLS = [{ name: 'ping' }, { name: 'weather', parameters }].map((tool) => ({
  type: 'function',
  function: tool,
}));
export const RESPONSE_TOOLS = CHAT_TOOLS.map((tool) => ({ type: 'function', ...tool.function }));

export const hermesCall = (name, args = '{}') => `<tool_call>\n{"name": "${name}", "arguments": ${args}}\n</tool_call>`;
