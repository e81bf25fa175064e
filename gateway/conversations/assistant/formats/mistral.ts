import { shortCallId } from '../../../resources/text/mends.js';
import { jsonArguments, jsonCall } from '../syntax/json-pieces.js';
import { name, usually, writtenId } from '../syntax/pieces.js';
import type { ToolFormat } from '../syntax/tool-format.js';

const marker = '[TOOL_CALLS]';
const ids = '[a-zA-Z0-9]{9}';
const family: Pick<ToolFormat, 'names' | 'triggers' | 'callId'> = {
  names: ['mistral'],
  triggers: [marker],
  callId: ({ usual }) => shortCallId(usual),
};

/** Mistral Small 3.2. */
export const mistralWithIds: ToolFormat = {
  ...family,
  recognises: (template) => template.includes(marker) && template.includes('[CALL_ID]'),
  call: [marker, name, writtenId('[CALL_ID]', ids), usually('[ARGS]'), jsonArguments],
  separator: '',
};

/** Mistral 7B, Nemo, and Small up to 3.1. */
export const mistralList: ToolFormat = {
  ...family,
  recognises: (template) => template.includes(marker) && !template.includes('[ARGS]'),
  list: { open: [marker, usually('[')], close: [']'] },
  call: [jsonCall('arguments', new RegExp(`^${ids}$`))],
  separator: ', ',
};

export const mistral: ToolFormat = {
  ...family,
  recognises: (template) => template.includes(marker),
  call: [marker, name, usually('[ARGS]'), jsonArguments],
  separator: '',
};
