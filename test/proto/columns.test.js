import assert from 'node:assert/strict';
import fc from 'fast-check';
import t from 'tap';
import { loadColumn, storeColumn } from '#gateway/conversations/sessions/turn-columns.js';
import { npyJson } from '#gateway/ground/json/packed-arrays.js';
import { stringifyJson } from '#gateway/ground/json/stringify.js';
import { COLUMNS, Column } from '#proto/columns.js';
import { v1 } from '#proto/contract.js';
import { npyOf } from '../support/packed-arrays.js';
import { inProcessEngine } from '../support/simulated-engine.js';

const ELEMENTS = {
  uint8: fc.nat(255),
  uint16: fc.nat(65_535),
  uint32: fc.oneof(fc.nat(300), fc.nat(2 ** 32 - 1)),
  float32: fc.float({ noNaN: true }),
};

t.test('every column keeps its rows through gRPC in any pieces, a cut, and the store', async (t) => {
  for (const [name, { type, width }] of Object.entries(COLUMNS)) {
    const [minLength, maxLength] = { one: [1, 1], fixed: [6, 6], ragged: [0, 9] }[width];
    const shape = width === 'fixed' ? [2, 3] : [];
    const rows = fc.array(fc.array(ELEMENTS[type], { minLength, maxLength }), { maxLength: 40, size: 'max' });
    const property = fc.property(
      rows,
      fc.nat(5),
      fc.integer({ min: 1, max: 7 }),
      fc.nat(45),
      (rows, start, step, kept) => {
        const sent = new Column(name, start, shape);
        const received = new Column(name, start, shape);
        for (const row of rows) sent.push(row);
        for (let from = start; from < sent.end; from += step) {
          const message = sent.toMessage(from, Math.min(from + step, sent.end));
          received.receive(v1.Column.decode(v1.Column.encode(message).finish()));
        }
        received.truncate(start + kept);
        const loaded = loadColumn(name, JSON.parse(JSON.stringify(storeColumn(received))));
        const found = Array.from({ length: loaded.end - start }, (_, at) => [...loaded.row(start + at)]);
        assert.deepEqual(found, rows.slice(0, kept));
      },
    );
    t.doesNotThrow(() => fc.assert(property, { seed: 1, numRuns: 30 }), name);
  }
});

t.test('rows that leave a gap, or are not whole, are refused', async (t) => {
  t.throws(() => new Column('logprobs').receive({ start: 1, values: new Uint8Array(4) }), /from 1, and not from 0/);
  t.throws(() => new Column('logprobs').receive({ values: new Uint8Array(6) }), /no whole rows/);
  t.throws(() => new Column('top_ids').receive({ values: new Uint8Array(8), lengths: [1, 2] }), /no whole rows/);
  t.throws(() => new Column('routed_experts', 0, [2, 2]).pushRows([1, 2, 3]), /no whole rows/);
});

t.test('an array of any length is written in pieces as the file that numpy would save', async (t) => {
  for (const rows of [0, 1, 12_256, 12_257, 40_000]) {
    const values = Uint16Array.from({ length: 2 * rows }, (_, at) => (at * 7) % 512);
    const file = JSON.parse(stringifyJson(npyJson(values, [rows, 1, 2], 'uint16')));
    t.ok(file === npyOf(values, '<u2', [rows, 1, 2]), `${rows} rows`);
  }
});

t.test("a step's several tokens are taken up to the sequence's end", async (t) => {
  const following = ({ position }) => [0, 1, 2].map((at) => ({ tokenId: position + at, logprob: -position - at }));
  const runner = { run: (_, tasks) => tasks.map(({ row }) => ({ tokens: row && following(row) })) };
  const client = inProcessEngine({ runner });
  const promptIds = [1, 1, 1];
  t.hasStrict(await client.generate({ promptIds, maxTokens: 5 }), {
    finishReason: v1.FinishReason.FINISH_REASON_LENGTH,
  });
  const { tokenIds, logprobs } = await client.generate({ promptIds, stopTokenIds: [7] });
  t.strictSame({ tokenIds, logprobs }, { tokenIds: [3, 4, 5, 6, 7], logprobs: [-3, -4, -5, -6, -7] });
});
