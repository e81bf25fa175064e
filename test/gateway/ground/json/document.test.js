import fc from 'fast-check';
import t from 'tap';
import { JsonDocument } from '#gateway/ground/json/document.js';
import { RawJson, stringifyJson } from '#gateway/ground/json/stringify.js';

t.test('parts come as they were written, and of two equal keys the last counts', async (t) => {
  const text = '{"seed": 9007199254740993, "a": [0, {"2": 1.0,\r\n "1": null}], "big": 1e20, "seed": 9007199254740995}';
  const document = new JsonDocument(text, 'It');
  t.strictSame([document.value.seed, document.value.big], [9007199254740995n, 1e20]);
  t.equal(document.source(['a', 1]).text, '{"2": 1.0, "1": null}');
  for (const path of [
    ['a', 1, '1'],
    ['a', 2],
    ['b', 'c'],
  ])
    t.equal(document.source(path), undefined);
});

t.test('raw text goes back into any JSON unchanged', async (t) => {
  const property = fc.property(
    fc.json(),
    fc.string({ unit: fc.constantFrom('$', '&', '"', "'", '\\', 'a') }),
    (json, text) => {
      const quoted = JSON.stringify(text);
      return stringifyJson([new RawJson(json), text, new RawJson(quoted)]) === `[${json},${quoted},${quoted}]`;
    },
  );
  t.doesNotThrow(() => fc.assert(property, { seed: 1 }));
});
