// Custom tools, namespaces and tool search against the types of OpenAI's Python SDK.
import t from 'tap';
import { byteIds, EOS, scriptedGateway } from '../support/scripted-gateway.js';
import { HERMES_TEMPLATE, hermesCall } from '../support/templates.js';
import { pythonModule } from './python.js';

const sdk = pythonModule(t, 'openai_sdk');
const gateway = await scriptedGateway(t, { chatTemplate: HERMES_TEMPLATE, describe: { maxModelLen: 2048 } });
const tools = [
  { type: 'custom', name: 'patch', format: { type: 'text' } },
  { type: 'namespace', name: 'docs', description: 'The manual', tools: [{ type: 'function', name: 'find' }] },
  { type: 'tool_search', execution: 'client' },
];
const calls = [hermesCall('patch', '{"input": "a"}'), hermesCall('docs__find'), hermesCall('tool_search')];
gateway.say([...byteIds(calls.join('\n')), EOS]);
t.match(await sdk('response_items', { url: gateway.url, model: 'default', input: 'Hi', tools }), [
  { class: 'ResponseCustomToolCall', name: 'patch', input: 'a' },
  { class: 'ResponseFunctionToolCall', namespace: 'docs', name: 'find' },
  { class: 'ResponseToolSearchCall', execution: 'client' },
]);
