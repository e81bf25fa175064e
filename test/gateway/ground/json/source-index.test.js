import assert from 'node:assert/strict';
import fc from 'fast-check';
import { findNodeAtLocation, parseTree } from 'jsonc-parser';
import t from 'tap';
import { SourceIndex } from '#gateway/ground/json/source-index.js';

const paths = (value) =>
  [[]].concat(
    Object.entries(typeof value === 'object' ? (value ?? {}) : {}).flatMap(([key, item]) =>
      paths(item).map((path) => [Array.isArray(value) ? Number(key) : key, ...path]),
    ),
  );

t.test('every part is found where a full parser finds it', async (t) => {
  const stringUnit = fc.constantFrom(...'"\\[]{},: a\n🦊');
  const property = fc.property(
    fc.jsonValue({ stringUnit, maxDepth: 4 }),
    fc.constantFrom('', ' ', '\r\n\t'),
    (value, indent) => {
      const text = indent + JSON.stringify(value, null, indent);
      const [index, tree] = [new SourceIndex(text), parseTree(text)];
      for (const path of paths(value)) {
        const { offset, length } = findNodeAtLocation(tree, path);
        assert.equal(index.find(path), text.slice(offset, offset + length));
        assert.equal(index.find([...path, 'absent']), undefined);
      }
    },
  );
  t.doesNotThrow(() => fc.assert(property, { seed: 1, numRuns: 500 }));
});
