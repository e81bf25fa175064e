// The tensors of a file that torch.save wrote: a zip of one pickle, and of the storages that its tensors are views of.
import { closeSync, openSync, readSync, statSync } from 'node:fs';
import { DTYPES, readStateDict, type View } from './state-dict.js';
import { type ZipRecord, zipRecords } from './zip-records.js';

export const TORCH_WEIGHTS = 'pytorch_model.bin';
export const TORCH_INDEX = `${TORCH_WEIGHTS}.index.json`;
export const TORCH_ADAPTER = 'adapter_model.bin';
export const isTorchShard = (name: string) => /^pytorch_model([-_]\d+(-of-\d+)?)?\.bin$/.test(name);

const LARGEST_PICKLE = 100_000_000;
/** Tensors may share their values, but a small file must not stand for a huge one. */
const MOST_REPEATS = 8;

/** Its message is for the user, and follows the file's name. */
export class BadTorchFile extends Error {}

export interface TorchTensor {
  dtype: View['dtype'];
  shape: number[];
  bytes: number;
  /** Where its bytes lie in the file, if they lie in order. */
  offset?: number;
  /** Fills `target` from the tensor's byte `start` on. */
  read(target: Uint8Array, start: number): void;
}

export function torchTensors(file: string): Map<string, TorchTensor> {
  try {
    const records = new Map([...zipRecords(file)].map(([name, record]) => [name.replace(/^[^/]*\//, ''), record]));
    const [pickle, order] = [records.get('data.pkl'), records.get('byteorder')];
    if (!pickle || pickle.bytes > LARGEST_PICKLE) throw new Error('it has no data.pkl of a usual size');
    if (order && order.bytes !== 'little'.length) throw new Error('it is big-endian');
    const tensors = new Map<string, TorchTensor>();
    let room = MOST_REPEATS * statSync(file).size;
    for (const [name, view] of readStateDict(contents(file, pickle))) {
      const tensor = tensorOf(file, view, records.get(`data/${view.storage}`));
      if (!tensor) throw new Error(`${name} reaches past its storage`);
      room -= tensor.bytes;
      if (room < 0) throw new Error(`with ${name}, its tensors are over ${MOST_REPEATS} times its size`);
      tensors.set(name, tensor);
    }
    return tensors;
  } catch (error) {
    if ((error as NodeJS.ErrnoException).syscall) throw error;
    const cause = (error as Error).message.replace(/\.$/, '');
    throw new BadTorchFile(`cannot be read as a state dict in the zip format of torch.save: ${cause}.`);
  }
}

function tensorOf(file: string, view: View, storage: ZipRecord | undefined): TorchTensor | undefined {
  const { dtype, shape, strides, first } = view;
  const [size] = DTYPES[dtype];
  const bytes = shape.reduce((product, length) => product * length, size as number);
  const reach = bytes && size * shape.reduce((last, length, at) => last + (length - 1) * (strides[at] as number), 1);
  if (!storage || (bytes > 0 && first * size + reach > storage.bytes)) return undefined;
  const offset = storage.offset + first * size;

  // The last axes lie in order, in runs of this many bytes.
  let [run, axes] = [size as number, shape.length];
  while (axes > 0 && (shape[axes - 1] === 1 || (strides[axes - 1] as number) * size === run)) {
    run *= shape[--axes] as number;
  }
  if (axes === 0) return { dtype, shape, bytes, offset, read: (target, start) => fill(file, offset + start, target) };

  let held: WeakRef<Uint8Array> | undefined;
  const read = (target: Uint8Array, start: number) => {
    const values = held?.deref() ?? contents(file, { offset, bytes: reach });
    held = new WeakRef(values);
    for (let done = 0; done < target.length; ) {
      const within = (start + done) % run;
      let from = within;
      for (let axis = axes - 1, rest = (start + done - within) / run; axis >= 0; axis--) {
        from += (rest % (shape[axis] as number)) * (strides[axis] as number) * size;
        rest = Math.floor(rest / (shape[axis] as number));
      }
      const end = Math.min(done + run - within, target.length);
      while (done < end) target[done++] = values[from++] as number;
    }
  };
  return { dtype, shape, bytes, read };
}

function contents(file: string, { offset, bytes }: ZipRecord): Uint8Array {
  const result = new Uint8Array(bytes);
  fill(file, offset, result);
  return result;
}

function fill(file: string, offset: number, target: Uint8Array): void {
  if (!readFully(file, offset, target)) throw new BadTorchFile('is truncated.');
}

/** Fills `target` with the bytes of `file` from `offset` on, or returns false if it ends before. */
export function readFully(file: string, offset: number, target: Uint8Array): boolean {
  const descriptor = openSync(file, 'r');
  try {
    for (let done = 0; done < target.length; ) {
      const read = readSync(descriptor, target.subarray(done, done + 2 ** 30), { position: offset + done });
      if (read === 0) return false;
      done += read;
    }
    return true;
  } finally {
    closeSync(descriptor);
  }
}
