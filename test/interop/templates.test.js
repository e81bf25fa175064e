// Prompt IDs against transformers' apply_chat_template, on real templates.
import { readFileSync } from 'node:fs';
import t from 'tap';
import { httpClient } from '../support/http-client.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { bodyOf, CONVERSATIONS, PARALLEL_CALLS, RESPONSES_TOOLS, TOOL_LOOP_ITEMS } from './conversations.js';
import { pythonModule, templateFile } from './python.js';
import { serveFromHere } from './server.js';

const OUR_TEMPLATE = new URL('../../gateway/resources/text/tools.jinja', import.meta.url);
const tokenizer = pythonModule(t, 'reference_tokenizer');

for (const template of ['qwen2_5', 'qwen3', 'llama3_1', 'tools']) {
  t.test(template, async (t) => {
    const model = tinyCheckpoint({
      chatTemplate: readFileSync(template === 'tools' ? OUR_TEMPLATE : templateFile(template), 'utf8'),
      tokenizer: { addBos: template === 'llama3_1' },
      config: { max_position_embeddings: 4096 },
    });
    const { url } = await serveFromHere(t, model);
    const post = async (path, request) => (await httpClient(url).call(path, bodyOf(request))).body;
    const samePrompt = async (found, request, message) => {
      const wanted = await tokenizer('chat_prompt', { model, body: bodyOf(request) });
      // The text is compared first because its diff can be read.
      const text = (ids) => tokenizer('decode', { model, ids });
      if (t.equal(await text(found), await text(wanted), message)) t.strictSame(found, wanted, message);
    };

    const parallel = template === 'llama3_1' ? {} : { 'parallel calls': PARALLEL_CALLS };
    for (const [name, request] of Object.entries({ ...CONVERSATIONS, ...parallel })) {
      const chat = await post('/v1/chat/completions', { ...request, max_tokens: 1 });
      t.equal(chat.error, undefined);
      await samePrompt(chat.prompt_token_ids, request, `${name}, on chat`);
      await samePrompt((await post('/tokenize', request)).tokens, request, `${name}, on /tokenize`);
    }

    const response = await post('/v1/responses', {
      input: TOOL_LOOP_ITEMS,
      tools: RESPONSES_TOOLS,
      max_output_tokens: 16,
    });
    await samePrompt(response.sglext.prompt_token_ids, CONVERSATIONS['a tool result'], 'a tool result, on responses');

    if (template === 'llama3_1') {
      const { error } = await post('/v1/chat/completions', PARALLEL_CALLS);
      t.match(error.message, /single tool-call/, "the template's own refusal reaches the client");
    }
  });
}
