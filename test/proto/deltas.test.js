// The application of a delta, on this thread. test/interop/pip-package-deltas.js has files that trainers' code wrote.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import t from 'tap';
import { filesIn } from '#proto/deltas/kept-deltas.js';
import patch from '#proto/deltas/patch-thread.js';
import { INDEX, slimeDelta, sparsePatch, tensorFile, writeFiles, zstd, zstdOfZeros } from '../support/deltas.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { sha256 } from '../support/uploads.js';

const saved = (files) => filesIn(writeFiles(temporaryFolder(), files));

/** Resolves to the new file, or to the problem. */
async function applied(old, files, versions) {
  const into = temporaryFolder();
  const base = await saved({ 'model.safetensors': tensorFile(old) });
  const { problem } = await patch({ base, delta: await saved(files), into, ...versions });
  return problem ?? readFileSync(join(into, 'model.safetensors'));
}

/** Every `stride`th byte differs between two values of `step`. */
function tensor(length, stride, step) {
  const bytes = Buffer.alloc(2 * length, 'abcdefg');
  for (let at = stride - 1; at < bytes.length; at += stride) bytes[at] += step;
  return { dtype: 'BF16', shape: [length], bytes };
}
const model = (sizes, step) =>
  Object.fromEntries(sizes.map(([length, stride], at) => [`t${at}`, tensor(length, stride, step)]));

const FORMATS = {
  xor: (old, fresh) => slimeDelta(old, fresh),
  overwrite: (old, fresh) => slimeDelta(old, fresh, { encoding: 'overwrite' }),
  int32: (old, fresh) => ({ 'patch.safetensors': sparsePatch(old, fresh) }),
  int64: (old, fresh) => ({ 'patch.safetensors': sparsePatch(old, fresh, { wide: true }) }),
};

for (const [name, deltaOf] of Object.entries(FORMATS)) {
  t.test(`${name} gives the new file's bytes`, async (t) => {
    const holds = async (sizes) => {
      const [old, fresh] = [model(sizes, 0), model(sizes, 1)];
      return tensorFile(fresh).equals(await applied(old, deltaOf(old, fresh)));
    };
    const sizes = fc.array(fc.tuple(fc.nat(40), fc.integer({ min: 1, max: 30 })), { minLength: 1, maxLength: 5 });
    await fc.assert(fc.asyncProperty(sizes, holds), { seed: 1, numRuns: 12 });
    t.ok(await holds([[270_001, 8]]), 'over more than one part, and more than one batch of positions');
  });
}

const SIZES = [
  [10, 3],
  [7, 5],
  [2, 9],
];
const [old, fresh] = [model(SIZES, 0), model(SIZES, 1)];

t.test('a delta that is cut off anywhere, or has any byte changed, is refused or gives the right bytes', async (t) => {
  for (const encoding of ['xor', 'overwrite']) {
    const { 'delta.safetensors': file, ...rest } = slimeDelta(old, fresh, { encoding });
    const place = fc.nat(file.length - 1);
    const cut = place.map((at) => file.subarray(0, at));
    const flipped = fc.tuple(fc.nat(70), fc.integer({ min: 1, max: 255 })).map(([back, mask]) => {
      const copy = Buffer.from(file);
      copy[file.length - 1 - (back % 55)] ^= mask;
      return copy;
    });
    const isSafe = async (damaged) => {
      const outcome = await applied(old, { ...rest, 'delta.safetensors': damaged });
      return typeof outcome === 'string' || outcome.equals(tensorFile(fresh));
    };
    await t.resolves(fc.assert(fc.asyncProperty(fc.oneof(cut, flipped), isSafe), { seed: 2, numRuns: 60 }));
  }
});

t.test('checksums are those of their reference implementations', async (t) => {
  const abc = { t0: { bytes: Buffer.from('abc') } };
  const checksums = {
    'xxh3-128': '06b05ab6733a618578af5f94892f3950',
    blake3: '6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85',
    adler32: '024d0127',
  };
  for (const [checksum_format, t0] of Object.entries(checksums)) {
    const metadata = { delta_encoding: 'xor', compression_format: 'zstd', checksum_format };
    t.same(await applied(abc, slimeDelta(abc, abc, { index: { metadata, unchanged: { t0 } } })), tensorFile(abc));
  }
});

t.test('what is wrong with a delta is named', async (t) => {
  const slime = (options) => slimeDelta(old, fresh, options);
  const sparse = (edit) => ({ 'patch.safetensors': sparsePatch(old, fresh, { edit: (p) => ({ ...p, ...edit(p) }) }) });
  const words = (...values) => zstd(Buffer.from(Uint32Array.from(values).buffer));
  const cases = [
    [slimeDelta(model(SIZES, 5), fresh), /^t0 fails its checksum/],
    [slime({ index: { unchanged: { t2: sha256('other') } } }), /^t2 fails its checksum/],
    [slime({ index: { unchanged: { t1: sha256('other') } } }), /has t1 twice/],
    [slime({ index: { unchanged: { t9: sha256('other') } } }), /t9, which its base lacks/],
    [slime({ index: { weight_map: { t0: '../delta.safetensors' } } }), /^..\/delta.safetensors is missing/],
    [slime({ index: { weight_map: { t0: 'delta.safetensors' } } }), /has t1, which .* does not list/],
    [slime({ index: { metadata: { delta_encoding: 'add' } } }), /bad metadata.delta_encoding/],
    [{ ...slime(), [INDEX]: '{"metadata": {' }, /index.json is cut off/],
    [{ ...slime(), 'delta.safetensors': slime()['delta.safetensors'].subarray(0, -1) }, /cut off: .* t1 ends at/],
    [slime({ version: 3 }), /is version 3, not 1/],
    [slime({ pack: (bytes) => bytes }), /t0 \(BF16 \[10\]\) .* is not zstd/],
    [slime({ pack: (bytes) => zstd(bytes).subarray(0, -2) }), /t0 .* cut off/],
    [slime({ pack: (bytes) => zstd(bytes.subarray(1)) }), /t0 .* too short/],
    [slime({ pack: (bytes) => zstd(bytes, 30) }), /window over 128 MiB/],
    // 32 GiB.
    [slime({ pack: () => zstdOfZeros(2 ** 18) }), /t0 .* too long/],
    [slime({ encoding: 'overwrite', pack: () => words(2 ** 32 - 1) }), /changes 4294967295 of 20 bytes/],
    [slime({ encoding: 'overwrite', pack: () => words(4, 1, 2, 3, 20, 0) }), /outside the tensor/],
    [sparse(({ positions }) => ({ positions: positions.toReversed() })), /do not rise/],
    [sparse(({ positions }) => ({ positions: positions.map((at) => at - 2) })), /outside the tensor/],
    [sparse(({ values }) => ({ values: values.slice(1) })), /wrong size/],
    [sparse(() => ({ shape: [2, 5] })), /it is for BF16 \[2,5\]/],
    [{ 'patch.safetensors': tensorFile(fresh) }, /not a sparse_disk\/1 patch file/],
  ];
  for (const [files, problem] of cases) t.match(await applied(old, files, { version: 1, baseVersion: 0 }), problem);
});
