// The three formats of a delta. A folder's files tell which it is in.
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { BadDelta, ByteReader, partsOf, type Span } from './bytes.js';
import { overwrite, type Patcher, scatter, unchanged, xor } from './encodings.js';
import { SKYRL_MANIFEST, SLIME_INDEX } from './kept-deltas.js';
import { type OpenFiles, parseJson, size, type Tensor } from './tensor-files.js';

const algorithm = z.enum(['xxh3-128', 'blake3', 'adler32', 'sha256']);
export type Algorithm = z.infer<typeof algorithm>;

export interface Change {
  /** Of the new tensor. */
  checksum?: { algorithm: Algorithm; hex: string };
  begin(base: Tensor): Patcher;
}

export interface Delta {
  /** What it says of its place in a run, if anything. */
  version?: string | number;
  baseVersion?: string | number;
  changes: [name: string, Change][];
}

export function readDelta(files: OpenFiles): Delta {
  if (files.spans.has(SLIME_INDEX)) return readSlime(files);
  if (files.spans.has(SKYRL_MANIFEST)) return readSkyrl(files);
  return readSparse(files);
}

const texts = z.record(z.string(), z.string());
const version = z.union([z.string(), z.int()]).optional();
const slimeIndex = z.object({
  metadata: z.object({
    version,
    base_version: version,
    delta_encoding: z.enum(['xor', 'overwrite']),
    compression_format: z.literal('zstd'),
    checksum_format: algorithm,
  }),
  weight_map: texts,
  /** Ours: the checksums of the other tensors, which prove the rest of the base. */
  unchanged: texts.default({}),
});

function readSlime(files: OpenFiles): Delta {
  const { metadata, weight_map, unchanged: others } = files.json(SLIME_INDEX, slimeIndex);
  const algorithm = metadata.checksum_format;
  const changes: Delta['changes'] = Object.entries(weight_map).map(([name, file]) => {
    const blob = files.tensor(file, name);
    const hex = files.tensorFile(file).metadata[name];
    if (typeof hex !== 'string') throw new BadDelta(`${file} has no checksum of ${name}.`);
    const begin = (base: Tensor) => (metadata.delta_encoding === 'xor' ? xor(blob) : overwrite(blob, base.bytes));
    return [name, { checksum: { algorithm, hex }, begin }];
  });
  // A rank's changes that the index leaves out would be lost without a word.
  for (const file of [...files.spans.keys()].filter((name) => name !== SLIME_INDEX)) {
    const unlisted = [...files.tensorFile(file).tensors.keys()].find((name) => !Object.hasOwn(weight_map, name));
    if (unlisted) throw new BadDelta(`${file} has ${unlisted}, which ${SLIME_INDEX} does not list.`);
  }
  for (const [name, hex] of Object.entries(others))
    changes.push([name, { checksum: { algorithm, hex }, begin: unchanged }]);
  return { version: metadata.version, baseVersion: metadata.base_version, changes };
}

const skyrlManifest = z.object({
  version: z.int(),
  base_version: z.int(),
  tensors: z.array(
    z.object({
      name: z.string(),
      payload_file: z.string(),
      payload_key: z.string(),
      checksum: z.string(),
      checksum_algorithm: algorithm.default('xxh3-128'),
    }),
  ),
});

function readSkyrl(files: OpenFiles): Delta {
  const { version, base_version, tensors } = files.json(SKYRL_MANIFEST, skyrlManifest);
  const changes: Delta['changes'] = tensors.map(({ name, payload_file, payload_key, checksum, checksum_algorithm }) => {
    const blob = files.tensor(payload_file, payload_key);
    return [name, { checksum: { algorithm: checksum_algorithm, hex: checksum }, begin: () => xor(blob) }];
  });
  return { version, baseVersion: base_version, changes };
}

const SPARSE_FORMAT = 'sparse_disk/1';
const sparsePatches = z.array(z.object({ name: z.string(), shape: z.array(size), group: size, count: size }));
const widthOf = ({ bytes, shape }: Tensor) =>
  bytes /
  Math.max(
    1,
    shape.reduce((product, length) => product * length, 1),
  );

function readSparse(files: OpenFiles): Delta {
  const [file = SLIME_INDEX] = files.spans.keys();
  const { format, patches = '' } = files.tensorFile(file).metadata;
  if (format !== SPARSE_FORMAT) throw new BadDelta(`${file} is not a ${SPARSE_FORMAT} patch file.`);
  const entries = parseJson(`The list of patches in ${file}`, patches, sparsePatches);
  const taken = new Map<number, number>();
  const groupOf = (group: number) =>
    [files.tensor(file, `${group}.indices`), files.tensor(file, `${group}.values`)] as const;

  const changes: Delta['changes'] = entries.map(({ name, shape, group, count }) => {
    const [indices, values] = groupOf(group);
    const first = taken.get(group) ?? 0;
    taken.set(group, first + count);
    const readerOf = (list: Span, width: number) =>
      new ByteReader(partsOf({ ...list, offset: list.offset + first * width, bytes: count * width }));
    const begin = (base: Tensor) => {
      if (base.dtype !== values.dtype || !isDeepStrictEqual(base.shape, shape))
        throw new BadDelta(`it is for ${values.dtype} [${shape}], and the base has ${base.dtype} [${base.shape}]`);
      const [positionBytes, valueBytes] = [widthOf(indices), widthOf(base)];
      if (count > 0 && (widthOf(values) !== valueBytes || 8 % valueBytes !== 0))
        throw new BadDelta('its values have the wrong size');
      const [positions, news] = [readerOf(indices, positionBytes), readerOf(values, valueBytes)];
      return scatter({ count, positions, positionBytes, values: news, valueBytes });
    };
    return [name, { begin }];
  });
  for (const [group, count] of taken) {
    const [indices, values] = groupOf(group);
    const bytes = { I32: 4 * count, I64: 8 * count }[indices.dtype];
    if (indices.bytes !== bytes || !isDeepStrictEqual([indices.shape, values.shape], [[count], [count]]))
      throw new BadDelta(`Group ${group} of ${file} must have ${count} values, and as many int32 or int64 indices.`);
  }
  return { changes };
}
