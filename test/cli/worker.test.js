import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Command } from 'commander';
import Long from 'long';
import t from 'tap';
import { Tokenizer } from 'tokenizers';
import { workerFlags } from '#cli/worker-flags.js';
import { v1 } from '#proto/contract.js';
import { byteIds, grammar, validator } from '../support/grammar-walks.js';
import { mockEngine } from '../support/mock-engine.js';
import { startWorker, until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { workerClient } from '../support/worker-client.js';

const { FINISH_REASON_LENGTH, FINISH_REASON_STOP } = v1.FinishReason;
const EOS = 2;
const folder = tinyCheckpoint();
const tokenizer = Tokenizer.fromFile(join(folder, 'tokenizer.json'));

async function start(t, args, options) {
  const worker = await startWorker(['--model', folder, '--device', 'cpu', '--threads', 1, ...args], options);
  // Not awaited: Node never emits `close` for a child that its parent has disconnected from.
  t.teardown(() => void worker.stop());
  const client = workerClient(t, worker.port);
  return { worker, client, stream: client.generate() };
}

t.test('sizes, durations and addresses', async (t) => {
  const parse = (...args) => {
    const command = new Command().exitOverride().configureOutput({ writeErr() {} });
    for (const option of workerFlags) command.addOption(option);
    return command.parse(args, { from: 'user' }).opts();
  };
  for (const [text, bytes] of Object.entries({ '4GiB': 2 ** 32, '1.5 gb': 1.5e9, '512Mi': 2 ** 29, 1000: 1000 })) {
    t.equal(parse('--kv-memory', text).kvMemory, bytes);
  }
  for (const bad of ['--kv-memory=lots', '--kv-memory=0', '--step-timeout=0', '--device=gpu', '--engine-url=host:1']) {
    t.throws(() => parse(bad), /Expected/);
  }
});

t.test('grammars and plug-ins on the real engine', async (t) => {
  const faulty = join(temporaryFolder(), 'faulty.mjs');
  writeFileSync(faulty, 'export default () => () => (ids) => { if (ids.length === 2) throw new Error("oops"); }');
  const { client, stream } = await start(t, ['--logits-processor', 'thinking-budget', '--logits-processor', faulty]);
  t.match(await client.describe(), {
    model: folder,
    eosTokenIds: [EOS],
    logitsProcessors: ['thinking-budget', 'faulty'],
  });

  await t.test('200 samples at temperature 1 under a nested schema are valid', async (t) => {
    const object = (properties) => ({
      type: 'object',
      properties,
      required: Object.keys(properties),
      additionalProperties: false,
    });
    const item = object({
      kind: { enum: ['a', 'é"'] },
      share: { type: 'number', minimum: 0, maximum: 1 },
      day: { type: 'string', format: 'date' },
    });
    const schema = object({
      name: { type: 'string', minLength: 1, maxLength: 12 },
      owner: object({
        age: { type: 'integer', minimum: 1, maximum: 123 },
        code: { type: ['string', 'null'], pattern: '^[A-Z].$' },
      }),
      items: { type: 'array', items: item, minItems: 1, maxItems: 2 },
    });
    const sequences = Array.from({ length: 200 }, (_, index) => ({ attempt: index, choiceIndex: index }));
    const sampling = { seed: Long.fromNumber(1), maxTokens: 500, stopTokenIds: [EOS] };
    stream.submit({ sequences, sampling, grammar: grammar('JSON_SCHEMA', schema) });
    const texts = [];
    for (const { attempt } of sequences) {
      const { tokenIds, finishReason } = await stream.finished(attempt);
      if (finishReason === FINISH_REASON_STOP) texts.push(await tokenizer.decode(tokenIds.slice(0, -1), false));
    }
    const isValid = validator(schema);
    t.equal(new Set(texts).size, 200, 'all finish, and differ');
    t.same(
      texts.filter((text) => !isValid(JSON.parse(text))),
      [],
    );

    const { tokenIds } = stream.attempt(7);
    const rest = await stream.run({
      sampling,
      grammar: grammar('JSON_SCHEMA', schema),
      sequence: { choiceIndex: 7, outputIds: tokenIds.slice(0, 20) },
    });
    t.same(rest.tokenIds, tokenIds.slice(20), 'a sequence that moves goes on as it would have');
  });

  await t.test('a thinking budget hands over to a grammar, beside a plug-in that throws', async (t) => {
    const [open, close] = ['<think>', '</think>'].map((marker) => tokenizer.tokenToId(marker));
    const [thought, failed, refused] = await Promise.all([
      stream.run({
        promptIds: [1, open],
        sampling: { maxTokens: 20, temperature: 0 },
        grammar: grammar('REGEX', '42', { afterTokenIds: [close] }),
        logitsProcessors: ['thinking-budget'],
        arguments: { thinking_budget: { number: 3 } },
      }),
      stream.run({ logitsProcessors: ['faulty'] }),
      stream.run({ grammar: grammar('JSON_SCHEMA', { uniqueItems: true }) }),
    ]);
    t.same([thought.tokenIds.slice(3), thought.finishReason], [[close, ...byteIds('42')], FINISH_REASON_STOP]);
    t.match(failed, { tokenIds: { length: 2 }, error: { code: v1.ErrorCode.ERROR_CODE_INTERNAL, message: 'oops' } });
    t.match(refused, { accepted: undefined, error: { code: v1.ErrorCode.ERROR_CODE_INVALID, message: 'uniqueItems' } });
  });
});

t.test('SIGTERM lets a running sequence finish', async (t) => {
  const engine = Object.assign(await mockEngine(t, 'sglang', folder), { holdAt: 2 });
  const { worker, client, stream } = await start(t, ['--engine', 'sglang', '--engine-url', engine.url]);
  t.match(
    worker.logs.find(({ level }) => level === 'warn'),
    { flags: ['--device', '--threads'], msg: 'no effect' },
  );
  const result = stream.run();
  await until(() => engine.open === 1);
  const exited = worker.stop('SIGTERM');
  await until(async () => (await client.health()) === 'NOT_SERVING');
  engine.holdAt = Infinity;
  t.match(await result, { tokenIds: [13, 14, 15, 16], finishReason: FINISH_REASON_LENGTH });
  t.equal(await exited, 0);
});

t.test('a worker whose engine thread is stuck exits', async (t) => {
  const stuck = join(temporaryFolder(), 'stuck.mjs');
  writeFileSync(stuck, 'export default () => () => () => { for (;;); }');
  const { worker, stream } = await start(t, [
    '--logits-processor',
    stuck,
    '--step-timeout',
    1,
    '--heartbeat-interval',
    0.1,
  ]);
  stream.submit({ logitsProcessors: ['stuck'] });
  t.not(await worker.exited, 0);
  t.match(worker.logs.at(-1), { msg: 'worker failed', err: { message: '--step-timeout' } });
});

t.test('a forked worker does not outlive its parent', async (t) => {
  const { worker } = await start(t, [], { stdio: ['ignore', 'pipe', 'pipe', 'ipc'] });
  const exited = new Promise((resolve) => worker.child.once('exit', resolve));
  worker.child.disconnect();
  t.equal(await exited, 0);
});
