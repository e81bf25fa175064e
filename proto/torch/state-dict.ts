// Reads the pickle of a state dict as data. Each name that it may use stands for a function here that only notes its
// arguments, so nothing of a file is ever run.
import { BufferReader, Parser } from 'pickleparser';
import { z } from 'zod';

/** By safetensors' names, in the order in which it writes them: the bytes of a value, and torch's names. */
export const DTYPES = {
  I64: [8, 'int64', 'LongStorage'],
  F64: [8, 'float64', 'DoubleStorage'],
  F32: [4, 'float32', 'FloatStorage'],
  I32: [4, 'int32', 'IntStorage'],
  BF16: [2, 'bfloat16', 'BFloat16Storage'],
  F16: [2, 'float16', 'HalfStorage'],
  I16: [2, 'int16', 'ShortStorage'],
  F8_E4M3: [1, 'float8_e4m3fn'],
  F8_E5M2: [1, 'float8_e5m2'],
  I8: [1, 'int8', 'CharStorage'],
  U8: [1, 'uint8', 'ByteStorage', 'storage.UntypedStorage'],
  BOOL: [1, 'bool', 'BoolStorage'],
} as const;

const count = z.int().nonnegative();
const view = z
  .object({
    dtype: z.enum(Object.keys(DTYPES) as (keyof typeof DTYPES)[]),
    storage: z.string(),
    /** In values, as are the strides. */
    first: count,
    shape: z.array(count),
    strides: z.array(count),
    /** Says that the values are to be negated or conjugated. */
    flags: z.undefined().optional(),
  })
  .refine(({ shape, strides }) => shape.length === strides.length);

/** A tensor, as some of a storage's values. */
export type View = z.infer<typeof view>;

type Maker = (...parts: unknown[]) => unknown;
type Storage = { dtype?: unknown; storage?: unknown };

const dtypeOf = (type: unknown) => (type as Storage | undefined)?.dtype;
const tensor = ([storage, first, shape, strides]: unknown[], flags: unknown, type?: unknown) => ({
  storage: (storage as Storage).storage,
  dtype: dtypeOf(type ?? storage),
  ...{ first, shape, strides, flags },
});

const MAKERS = new Map<string, Maker>([
  ['collections.OrderedDict', () => new Map()],
  ['torch._utils._rebuild_tensor_v2', (...parts) => tensor(parts, parts[6])],
  ['torch._utils._rebuild_tensor_v3', (...parts) => tensor(parts, parts[7], parts[6])],
  ['torch._utils._rebuild_parameter', (data) => data],
  ['torch._utils._rebuild_parameter_with_state', (data) => data],
  // A tensor with attributes, such as Megatron's.
  ['torch._tensor._rebuild_from_type_v2', (make, _type, parts) => (make as Maker)(...(parts as unknown[]))],
  ['torch.Tensor', () => undefined],
  ['torch.nn.parameter.Parameter', () => undefined],
]);

function resolve(module: string, name: string): Maker {
  const full = `${module}.${name}`;
  const make = MAKERS.get(full);
  // A pickle can set attributes on what it is given, so it gets a copy.
  if (make) return (...parts) => make(...parts);
  const [dtype] = Object.entries(DTYPES).find(([, [, ...names]]) => names.some((own) => `torch.${own}` === full)) ?? [];
  if (dtype) return Object.assign(() => undefined, { dtype });
  throw new Error(`its pickle names ${full}, and only tensors are read`);
}

/** A negative length would send the parser back, and round for ever. */
class ForwardReader extends BufferReader {
  override skip(bytes: number): void {
    super.skip(bytes < 0 ? Infinity : bytes);
  }
}

export function readStateDict(pickle: Uint8Array): Map<string, View> {
  const parser = new Parser({
    unpicklingTypeOfDictionary: 'Map',
    nameResolver: { resolve },
    persistentResolver: { resolve: ([, type, storage]) => ({ dtype: dtypeOf(type), storage }) },
  });
  const saved = parser.read(new ForwardReader(pickle));
  if (!(saved instanceof Map)) throw new Error('it is no dictionary');
  const views = new Map<string, View>();
  for (const [name, value] of saved) {
    // Megatron's layers save an empty `_extra_state`.
    if (value === null) continue;
    const { data } = view.safeParse(value);
    if (!data || typeof name !== 'string') throw new Error(`its entry ${name} is no plain tensor`);
    views.set(name, data);
  }
  return views;
}
