/** Writes deltas by hand, after the descriptions of their formats and of zstd (RFC 8878). */
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { sha256 } from './uploads.js';

export const INDEX = 'model.safetensors.index.json';
const BLOCK_BYTES = 1 << 17;

/** Each tensor of a folder by name, as `{ dtype, shape, bytes }`. */
export function tensorsIn(folder) {
  const files = readdirSync(folder).filter((name) => name.endsWith('.safetensors'));
  const entriesOf = (file) => {
    const data = file.subarray(8 + Number(file.readBigUInt64LE()));
    const { __metadata__, ...header } = JSON.parse(file.subarray(8, file.length - data.length));
    return Object.entries(header).map(([name, { dtype, shape, data_offsets }]) => [
      name,
      { dtype, shape, bytes: data.subarray(...data_offsets) },
    ]);
  };
  return Object.fromEntries(files.flatMap((name) => entriesOf(readFileSync(join(folder, name)))));
}

export function tensorFile(tensors, metadata) {
  let offset = 0;
  const entries = Object.entries(tensors).map(([name, { dtype = 'U8', bytes, shape = [bytes.length] }]) => {
    offset += bytes.length;
    return [name, { dtype, shape, data_offsets: [offset - bytes.length, offset] }];
  });
  const header = Buffer.from(JSON.stringify({ __metadata__: metadata, ...Object.fromEntries(entries) }));
  const length = Buffer.from(BigUint64Array.of(BigInt(header.length)).buffer);
  return Buffer.concat([length, header, ...Object.values(tensors).map(({ bytes }) => bytes)]);
}

const frameHeader = (windowLog) => Buffer.from([0x28, 0xb5, 0x2f, 0xfd, 0, (windowLog - 10) << 3]);
const blockHeader = (length, type, last) =>
  Buffer.from(Uint32Array.of((length << 3) | (type << 1) | last).buffer, 0, 3);

/** A frame of blocks that are stored as they are. */
export function zstd(bytes, windowLog = 17) {
  const parts = [frameHeader(windowLog)];
  for (let at = 0; at < bytes.length; at += BLOCK_BYTES) {
    const block = bytes.subarray(at, at + BLOCK_BYTES);
    parts.push(blockHeader(block.length, 0, 0), block);
  }
  return Buffer.concat([...parts, blockHeader(0, 0, 1)]);
}

/** A frame of 4 bytes for each 128 KiB of zeros. */
export function zstdOfZeros(blocks) {
  const block = Buffer.concat([blockHeader(BLOCK_BYTES, 1, 0), Buffer.alloc(1)]);
  return Buffer.concat([frameHeader(17), Buffer.alloc(4 * blocks, block), blockHeader(0, 0, 1)]);
}

function changedElements(old, fresh, width) {
  const changed = new Set();
  for (let at = 0; at < old.length; at++) if (old[at] !== fresh[at]) changed.add(Math.floor(at / width));
  return [...changed];
}

const encodings = {
  xor: (old, fresh) => fresh.map((byte, at) => byte ^ old[at]),
  overwrite(old, fresh) {
    const positions = changedElements(old, fresh, 1);
    const head = Buffer.from(Uint32Array.from([positions.length].concat(positions)).buffer);
    return Buffer.concat([head, Buffer.from(positions.map((at) => fresh[at]))]);
  },
};

const changedNames = (old, fresh) => Object.keys(fresh).filter((name) => !old[name].bytes.equals(fresh[name].bytes));

/** The files of slime's delta, by name. `pack` makes a tensor's blob. */
export function slimeDelta(old, fresh, { encoding = 'xor', version = 1, pack = zstd, index } = {}) {
  const each = (valueFor) => Object.fromEntries(changedNames(old, fresh).map((name) => [name, valueFor(name)]));
  const blobs = each((name) => ({ bytes: pack(encodings[encoding](old[name].bytes, fresh[name].bytes)) }));
  const metadata = {
    version: `${version}`.padStart(6, '0'),
    base_version: `${version - 1}`.padStart(6, '0'),
    delta_encoding: encoding,
    compression_format: 'zstd',
    checksum_format: 'sha256',
  };
  return {
    'delta.safetensors': tensorFile(
      blobs,
      each((name) => sha256(fresh[name].bytes)),
    ),
    [INDEX]: JSON.stringify({ metadata, weight_map: each(() => 'delta.safetensors'), ...index }),
  };
}

/** vLLM's patch file, for tensors of one type. `edit` may change each patch. */
export function sparsePatch(old, fresh, { wide = false, edit = (patch) => patch } = {}) {
  const { dtype } = Object.values(fresh)[0];
  const width = Number(/\d+/.exec(dtype)) / 8;
  const patches = changedNames(old, fresh).map((name) => {
    const { shape, bytes } = fresh[name];
    const positions = changedElements(old[name].bytes, bytes, width);
    return edit({
      name,
      shape,
      positions,
      values: positions.map((at) => bytes.subarray(at * width, (at + 1) * width)),
    });
  });
  const positions = patches.flatMap((patch) => patch.positions);
  const indices = wide ? BigInt64Array.from(positions, BigInt) : Int32Array.from(positions);
  const shape = [positions.length];
  const tensors = {
    '0.indices': { dtype: wide ? 'I64' : 'I32', shape, bytes: Buffer.from(indices.buffer) },
    '0.values': { dtype, shape, bytes: Buffer.concat(patches.flatMap(({ values }) => values)) },
  };
  const listed = patches.map(({ name, shape, positions }) => ({ name, shape, group: 0, count: positions.length }));
  return tensorFile(tensors, { format: 'sparse_disk/1', patches: JSON.stringify(listed) });
}

export function writeFiles(folder, files) {
  mkdirSync(folder, { recursive: true });
  for (const [name, content] of Object.entries(files)) writeFileSync(join(folder, name), content);
  return folder;
}
