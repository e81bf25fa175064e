// Unmodified Python clients on chat and completions.
import t from 'tap';
import { pythonModule } from './python.js';
import { SMOLLM2 as model, sameLogprobs, serve } from './server.js';

const { url, client } = await serve(t, model);
const messages = [{ role: 'user', content: 'Name a fruit.' }];

t.test('the official Python client', async (t) => {
  const sdk = pythonModule(t, 'openai_sdk');
  t.strictSame(await sdk('models', { url }), [model]);

  const sampling = { model, seed: 3, temperature: 1, max_tokens: 12, n: 2 };
  const routes = [
    ['chat', client.chat.completions, { ...sampling, messages, logprobs: true, top_logprobs: 2 }],
    ['completion', client.completions, { ...sampling, prompt: 'Once upon a', logprobs: 2 }],
  ];
  for (const [name, route, request] of routes) {
    const { sglext } = await route.create({ ...request, return_token_ids: true });
    const { reply, chunks } = await sdk(name, { url, ...request });
    t.equal(reply.choices.length, 2);
    for (const { index, prompt_token_ids, token_ids } of reply.choices) {
      const deltas = chunks.flatMap((chunk) => chunk.choices).filter((choice) => choice.index === index);
      t.strictSame(prompt_token_ids, sglext.prompt_token_ids, `${name}: prompt IDs`);
      t.strictSame(token_ids, sglext.completion_token_ids[index], `${name}: output IDs`);
      t.strictSame(
        deltas.flatMap((choice) => choice.token_ids ?? []),
        token_ids,
        `${name}: streamed IDs`,
      );
    }
  }

  const plain = await sdk('strict_chat', { url, ...sampling, messages, logprobs: true });
  t.equal(plain.object, 'chat.completion', 'without the flag, a reply passes strict validation');

  const overflow = await sdk('refusal', { url, model, messages, max_tokens: 9000 });
  t.match(overflow, { exception: 'BadRequestError', message: /context length/ });
  t.match(await sdk('refusal', { url, model: 'other', messages }), { exception: 'NotFoundError' });
});

t.test('lm-eval', async (t) => {
  const harness = pythonModule(t, 'evaluation_harness');
  const tokenizer = pythonModule(t, 'reference_tokenizer');
  const reference = pythonModule(t, 'reference_model');
  const documents = [
    { text: 'The capital of France is', options: ['Paris', 'a large green cheese'], label: 0 },
    { text: 'Monday, Tuesday,', options: ['Zürich', 'Wednesday'], label: 1 },
  ];
  const task = { url, model, documents, doc_to_text: 'text', doc_to_target: 'label', doc_to_choice: 'options' };
  const scored = await harness('evaluate', { ...task, output_type: 'multiple_choice' });
  const generation_kwargs = { until: ['.', ','], max_gen_toks: 8 };
  const generated = await harness('evaluate', { ...task, output_type: 'generate_until', generation_kwargs });

  for (const [index, { text, options }] of documents.entries()) {
    const promptIds = await tokenizer('encode', { model, text });
    const wanted = [];
    for (const option of options) {
      const ids = await tokenizer('encode', { model, text: `${text} ${option}` });
      const scores = await reference('score', { model, ids, start: promptIds.length });
      wanted.push(scores.reduce((sum, { logprob }) => sum + logprob, 0));
    }
    sameLogprobs(
      t,
      scored[index].map(([loglikelihood]) => loglikelihood),
      wanted,
      "loglikelihoods are transformers'",
    );

    const ids = await reference('greedy', { model, prompt_ids: promptIds, max_tokens: 8 });
    const greedy = await tokenizer('decode', { model, ids });
    t.strictSame(generated[index], [greedy.split(/[.,]/)[0]], "the generation is transformers'");
  }
});
