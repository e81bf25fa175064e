// Opens the files of a base or of a delta, and says where each tensor of a safetensors file lies.
import { closeSync, fstatSync, openSync } from 'node:fs';
import { z } from 'zod';
import { BadDelta, readAt, type Span } from './bytes.js';

export type Tensor = Span & { dtype: string; shape: number[] };

export interface TensorFile {
  /** In the file's order. */
  tensors: Map<string, Tensor>;
  metadata: Record<string, string>;
}

/** The limit that safetensors sets for its header. */
const LARGEST_JSON = 100_000_000;

export const size = z.int().nonnegative();
const entry = z.object({ dtype: z.string(), shape: z.array(size), data_offsets: z.tuple([size, size]) });
const header = z.object({ __metadata__: z.record(z.string(), z.string()).nullish() }).catchall(entry);

export function parseJson<Schema extends z.ZodType>(name: string, text: string, schema: Schema): z.infer<Schema> {
  try {
    return schema.parse(JSON.parse(text));
  } catch (error) {
    const [issue] = error instanceof z.ZodError ? error.issues : [];
    if (!issue) throw new BadDelta(`${name} is cut off, or is not JSON.`);
    throw new BadDelta(`${name} has a bad ${issue.path.join('.').slice(0, 200) || 'form'}: ${issue.message}.`);
  }
}

/** All are opened at once, so that a prune cannot take some away half way. */
export class OpenFiles {
  readonly spans = new Map<string, Span>();
  private readonly read = new Map<string, TensorFile>();

  constructor(paths: Map<string, string>) {
    try {
      for (const [name, path] of paths) {
        const descriptor = openSync(path, 'r');
        this.spans.set(name, { descriptor, offset: 0, bytes: fstatSync(descriptor).size });
      }
    } catch (error) {
      this.close();
      throw error;
    }
  }

  json<Schema extends z.ZodType>(name: string, schema: Schema): z.infer<Schema> {
    return parseJson(name, textOf(name, this.spanOf(name)), schema);
  }

  tensorFile(name: string): TensorFile {
    const file = this.read.get(name) ?? readTensorFile(name, this.spanOf(name));
    this.read.set(name, file);
    return file;
  }

  tensor(file: string, name: string): Tensor {
    const tensor = this.tensorFile(file).tensors.get(name);
    if (!tensor) throw new BadDelta(`${file} lacks ${name}.`);
    return tensor;
  }

  close(): void {
    for (const { descriptor } of this.spans.values()) closeSync(descriptor);
  }

  private spanOf(name: string): Span {
    const span = this.spans.get(name);
    if (!span) throw new BadDelta(`${name} is missing.`);
    return span;
  }
}

function textOf(name: string, { descriptor, offset, bytes }: Span): string {
  if (bytes > LARGEST_JSON) throw new BadDelta(`${name} has more than ${LARGEST_JSON} bytes of JSON.`);
  const content = new Uint8Array(bytes);
  readAt(descriptor, offset, content);
  return new TextDecoder().decode(content);
}

function readTensorFile(name: string, { descriptor, bytes }: Span): TensorFile {
  const prefix = Buffer.alloc(8);
  if (bytes >= 8) readAt(descriptor, 0, prefix);
  const start = 8 + Number(prefix.readBigUInt64LE());
  if (start > bytes) throw new BadDelta(`${name} is cut off, or is not a safetensors file.`);
  const text = textOf(name, { descriptor, offset: 8, bytes: start - 8 });
  const { __metadata__: metadata, ...entries } = parseJson(`The header of ${name}`, text, header);

  const tensors = new Map<string, Tensor>();
  const inOrder = Object.entries(entries).sort(
    ([, { data_offsets: a }], [, { data_offsets: b }]) => a[0] - b[0] || a[1] - b[1],
  );
  let reached = 0;
  for (const [tensor, { dtype, shape, data_offsets }] of inOrder) {
    const [from, to] = data_offsets;
    if (from < reached || to < from) throw new BadDelta(`${name} gives ${tensor} the bytes of another tensor.`);
    if (start + to > bytes)
      throw new BadDelta(`${name} is cut off: it has ${bytes} bytes, and ${tensor} ends at ${start + to}.`);
    tensors.set(tensor, { descriptor, offset: start + from, bytes: to - from, dtype, shape });
    reached = to;
  }
  return { tensors, metadata: metadata ?? {} };
}
