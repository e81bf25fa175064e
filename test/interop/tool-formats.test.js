// Real templates say how their models write a call. That text must come back as the call, and a session must go on
// from its IDs as the template does. By default one template of each kind is tried. TEMPLATE_FOLDER names a folder of
// more, and then all are tried and counted.
import { deepStrictEqual as same } from 'node:assert';
import { readdirSync, readFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import t from 'tap';
import { Tokenizer } from 'tokenizers';
import { tryRender } from '#jinja/render.js';
import { Matchers } from '#worker/model/constraints/grammar/matchers.js';
import { CHAT, foldChunks, idsThrough, user } from '../support/http-client.js';
import { scriptedGateway } from '../support/scripted-gateway.js';
import { tinyTokenizer } from '../support/tiny-tokenizer.js';
import { PARAMETERS, VALUES } from '../support/tool-samples.js';
import { templateFile } from './python.js';

const KINDS =
  `qwen3 qwen3_coder_v2 qwen3_5_think nemotron_3_nano glm4moe glm5_3 deepseekv4_1_flash gptoss llama3_1 mistral_medium_3_5
  gemma4_v5 lfm2_2_5 olmo3_instruct`.split(/\s+/);
/** The tokens with which these families' models end their output. */
const ENDS = `<|im_end|> <|eot_id|> <|eom_id|> <|call|> <|return|> <|observation|> <｜end▁of▁sentence｜> <|end_of_text|>
  </assistant> <seed:eos> [e~[ <sep> <|tool_response> <turn|> <|eot|>`.split(/\s+/);
const CONTROL = /<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[\/?[A-Z_]{4,}]|<\/?seed:\w+>/g;

const described = Object.entries(PARAMETERS.properties).map(([key, schema]) => [key, { ...schema, description: key }]);
const parameters = { ...PARAMETERS, properties: Object.fromEntries(described.slice(0, 5)) };
parameters.properties.tags.items = { type: 'string' };
const tools = [{ type: 'function', function: { name: 'edit', description: 'Changes a file', parameters } }];
const wanted = [VALUES, { code: '' }];
const matchers = new Matchers({
  size: 256,
  bytes: Array.from({ length: 256 }, (_, byte) => Uint8Array.of(byte)),
  special: new Set(),
});
let lastId = 0;

async function allows(grammar, text) {
  const [id, matcher] = [++lastId, ++lastId];
  await matchers.compile(id, grammar);
  return (await matchers.advance(matcher, id, [...Buffer.from(text)]).catch(() => ({}))).canEnd;
}

/** What the template writes for a turn of calls, and for their results. Undefined if it writes no calls. */
function written(source, ids) {
  const render = (messages) => {
    const variables = {
      messages,
      tools,
      add_generation_prompt: true,
      bos_token: '<|endoftext|>',
      eos_token: '<|im_end|>',
    };
    return tryRender({ source, variables: [JSON.stringify(variables)] });
  };
  const prompt = render([user('Hi')]);
  if (typeof prompt !== 'string' || !prompt.includes('Changes a file')) return undefined;
  for (const count of [2, 1]) {
    const texts = [{ reasoning_content: 'Hm', thinking: 'Hm' }, {}].map((reasoning) => {
      const calls = wanted
        .slice(0, count)
        .map((values, at) => ({ id: ids[at], type: 'function', function: { name: 'edit', arguments: values } }));
      const results = calls.map(({ id }, at) => ({ role: 'tool', content: `Result ${at}`, tool_call_id: id }));
      return render([user('Hi'), { role: 'assistant', content: '', ...reasoning, tool_calls: calls }, ...results]);
    });
    const full = texts.find((text) => text.startsWith?.(prompt)) ?? texts[1];
    if (typeof full !== 'string' || !full.includes('print(')) continue;
    // Some prompts open or close reasoning in another way than a past turn does.
    let start = 0;
    while (start < prompt.length && full[start] === prompt[start]) start++;
    const differs = start < prompt.length;
    if (differs) start -= /<[^<>]*$/.exec(full.slice(0, start))?.[0].length ?? 0;
    if (differs && full.slice(start, full.indexOf('print(')).includes('</think>'))
      start = full.indexOf('</think>', start) + '</think>'.length;
    const opened = differs && prompt.trimEnd().endsWith('<think>');
    const from = full.indexOf('print(');
    const [end] = ENDS.filter((each) => full.includes(each, from)).sort(
      (a, b) => full.indexOf(a, from) - full.indexOf(b, from),
    );
    const stop = end ? full.indexOf(end, from) : full.length;
    const said = (opened ? '</think>' : '') + full.slice(start, stop);
    if (said.split('edit').length > count)
      return { count, said, end: end ?? ENDS[0], after: full.slice(stop + (end?.length ?? 0)) };
  }
}

async function roundTrip(t, source, ids, { count, said, end, after }) {
  const tokenizer = { controls: [...(source.match(CONTROL) ?? []), ...ENDS] };
  const reference = Tokenizer.fromString(JSON.stringify(tinyTokenizer(tokenizer)));
  const gateway = await scriptedGateway(t, {
    checkpoint: { chatTemplate: source, tokenizer, shards: 0 },
    describe: { maxModelLen: 16384, eosTokenIds: ENDS.map((each) => reference.tokenToId(each)) },
  });
  const sampled = await gateway.encode(said + end);
  gateway.say(sampled, { groups: [1, 2, 7] });
  const request = { messages: [user('Hi')], tools, return_token_ids: true };
  const first = await gateway.ok(`/sessions/a${CHAT}`, request);
  const [streamed] = foldChunks(await gateway.stream(CHAT, request));
  for (const { message, finish_reason } of [first.choices[0], streamed]) {
    const calls = message.tool_calls?.map(({ function: call }) => [call.name, JSON.parse(call.arguments)]);
    same(
      [finish_reason, message.content?.trim() ?? '', calls],
      ['tool_calls', '', wanted.slice(0, count).map((values) => ['edit', values])],
    );
    same(message.reasoning?.trim() || undefined, said.includes('Hm') ? 'Hm' : undefined);
  }

  const { message } = first.choices[0];
  const results = message.tool_calls.map(({ id }, at) => ({ role: 'tool', content: `Result ${at}`, tool_call_id: id }));
  const next = { ...request, messages: [user('Hi'), message, ...results] };
  const second = await gateway.ok(`/sessions/a${CHAT}`, next);
  const before = idsThrough(first);
  same(before.slice(-sampled.length), sampled);
  same(second.prompt_token_ids.slice(0, before.length), before);
  const withOurIds = results.reduce((text, result, at) => text.replaceAll(ids[at], result.tool_call_id), after);
  same(await gateway.decode(second.prompt_token_ids.slice(before.length)), withOurIds);
  await gateway.ok(CHAT, next);

  await gateway.ok(CHAT, { ...request, tool_choice: 'required' });
  return allows(gateway.lastSubmission().grammar, said);
}

const more = process.env.TEMPLATE_FOLDER;
const filesIn = (folder) => readdirSync(folder).flatMap((name) => (name.endsWith('.jinja') ? join(folder, name) : []));
const files = more ? [dirname(templateFile('qwen3')), more].flatMap(filesIn) : KINDS.map(templateFile);
const outcomes = {};
for (const file of files.filter((each) => !each.endsWith('_training.jinja'))) {
  const name = basename(file, '.jinja');
  await t.test(name, async (t) => {
    const source = readFileSync(file, 'utf8');
    const ids = /section_begin/.test(source) ? ['functions.edit:0', 'functions.edit:1'] : ['abcdefghi', 'abcdefghj'];
    const turn = written(source, ids);
    let outcome = 'shows no tools or no calls';
    if (turn) {
      outcome = await roundTrip(t, source, ids, turn).then(
        (allowed) => (allowed ? 'round trip' : 'round trip, but a required call is written otherwise'),
        (error) => (/is not known/.test(error.message) ? 'unknown format' : `fails: ${error.message}`),
      );
    }
    const [kind] = outcome.split(':');
    outcomes[kind] = [...(outcomes[kind] ?? []), name];
    t.match(outcome, more ? /^(round trip|unknown format|shows no)/ : /^round trip/);
  });
}
for (const [outcome, names] of Object.entries(outcomes)) t.comment(`${names.length}: ${outcome}: ${names.join(' ')}`);
