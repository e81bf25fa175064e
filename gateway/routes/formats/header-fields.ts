// The headers by which vLLM's and SGLang's routers set a request's fields without rewriting its body.
import type { FastifyRequest } from 'fastify';
import { isObject } from '../../ground/json/document.js';

const flag = (text: string) => (text === '1' ? true : undefined);

const headers: [header: string, field: string, read: (text: string) => unknown][] = [
  ['x-sglext-return-input-ids', 'return_input_ids_in_sglext', flag],
  ['x-sglext-return-output-ids', 'return_output_ids_in_sglext', flag],
  ['x-vllm-priority', 'priority', Number],
  ['x-override-priority', 'priority', Number],
  ['x-override-rid', 'rid', String],
];

/** Options for a generation route. A header outranks the body, and is checked with it. */
export const headerFields = {
  async preValidation({ body, headers: sent }: FastifyRequest) {
    for (const [header, field, read] of headers) {
      const value = sent[header] ? read(String(sent[header])) : undefined;
      if (value !== undefined && isObject(body)) body[field] = value;
    }
  },
};
