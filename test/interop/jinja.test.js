// The template engine against jinja2. TEMPLATE_FOLDER names another folder of real templates to try as well.
import { readdirSync, readFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import t from 'tap';
import { JsonDocument } from '#gateway/ground/json/document.js';
import { ChatTemplate } from '#gateway/resources/text/chat-template.js';
import { conversationRequest, toConversation } from '#gateway/routes/dialects/chat/request.js';
import { render, tryRender } from '#jinja/render.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { bodyOf, CONVERSATIONS, MORE_CONVERSATIONS } from './conversations.js';
import { pythonModule, templateFile } from './python.js';
import { randomTemplates, VARIABLES } from './random-templates.js';

const reference = pythonModule(t, 'reference_templates');

t.test("every one of trl's templates gives transformers' prompt, or fails where that does", async (t) => {
  const model = tinyCheckpoint({ shards: 0 });
  const requests = Object.entries({ ...CONVERSATIONS, ...MORE_CONVERSATIONS });
  const bodies = requests.map(([, request]) => bodyOf(request));
  const folders = [dirname(templateFile('qwen3')), process.env.TEMPLATE_FOLDER ?? []].flat();
  const files = folders.flatMap((folder) =>
    readdirSync(folder).flatMap((name) => (name.endsWith('.jinja') ? join(folder, name) : [])),
  );
  const inline = { tasksOf: () => async (_, input) => tryRender(input) };
  let equal = 0;
  for (const file of files) {
    const template = new ChatTemplate(
      { default: readFileSync(file, 'utf8') },
      { bos_token: '<|endoftext|>', eos_token: '<|im_end|>' },
      inline,
    );
    const wanted = await reference('render_chats', { model, file, bodies });
    for (const [at, body] of bodies.entries()) {
      const document = new JsonDocument(body, 'The body');
      const found = await template
        .render(toConversation(conversationRequest.parse(document.value), document))
        .catch((error) => error);
      const ignoresTools = found.param === 'tools' && !/Météo|Looks it up/.test(wanted[at]);
      if (found === wanted[at]) equal++;
      else if (!(found instanceof Error && (wanted[at] === null || ignoresTools))) {
        t.equal(String(found), wanted[at], `${basename(file)}: ${requests[at][0]}`);
      }
    }
  }
  t.ok(equal > 12 * files.length, `${equal} equal prompts from ${files.length} templates`);
});

for (const [kind, count] of [
  ['expression', 12_000],
  ['statements', 1500],
]) {
  t.test(`random ${kind}`, async (t) => {
    const sources = Array.from({ length: count }, randomTemplates(Number(process.env.SEED ?? 1))[kind]);
    const wanted = await reference('render_sources', { sources, variables: VARIABLES });
    const counts = { equal: 0, refused: 0 };
    const wrong = sources.flatMap((source, at) => {
      let found = null;
      try {
        found = render({ source, variables: [VARIABLES] });
      } catch ({ message }) {
        if (wanted[at] !== null && /is not supported/.test(message) && ++counts.refused) return [];
      }
      if (found !== null && found === wanted[at]) counts.equal++;
      return found === wanted[at] ? [] : { source, found, wanted: wanted[at] };
    });
    t.strictSame(wrong.slice(0, 5), []);
    t.ok(counts.equal > count / 3 && counts.refused < count / 30, JSON.stringify(counts));
  });
}
