// Teaches onnxruntime our own CPU operators, whether a C function computes them or a TypeScript one.
import koffi from 'koffi';
import type { CApi, Handle } from './c-api.js';
import { customDomain } from './graph.js';
import { type ElementType, elementTypes } from './tensor.js';

/** An operator's tensors, for as long as its call lasts. */
export interface KernelContext {
  /** Undefined for an input that the node leaves out. */
  input(index: number): ArrayBuffer | undefined;
  output(index: number, rows: number, width: number): Float32Array;
}

export interface CustomOperator {
  name: string;
  /** A node may leave out any of them. */
  inputs: ElementType[];
  /** Their elements have four bytes. */
  outputs: ('float32' | 'int32')[];
  /** An address is that of a C function, which gets the `Kernel` of operators/c/kernel.h and onnxruntime's context. */
  compute: bigint | ((context: KernelContext) => void);
}

/** The first version of OrtCustomOp whose functions can return an error. */
const structVersion = 16n;
const optional = 1;

/** Must outlive the sessions that use it, which must be created, run and closed on this thread. */
export class CustomDomain {
  readonly handle: Handle;
  private readonly api: CApi;
  private readonly cleanUps: (() => void)[] = [];

  constructor(api: CApi, operators: CustomOperator[], threads: number) {
    this.api = api;
    const kernel = this.struct([
      api.address('KernelContext_GetInput'),
      api.address('KernelContext_GetOutput'),
      api.address('GetTensorMutableData'),
      api.address('GetTensorSizeInBytes'),
      api.address('KernelContext_ParallelFor'),
      BigInt(threads),
    ]);
    this.handle = api.create('CreateCustomOpDomain', customDomain);
    for (const operator of operators) api.call('CustomOpDomain_Add', this.handle, this.describe(operator, kernel));
  }

  close(): void {
    this.api.release('CustomOpDomain', this.handle);
    for (const cleanUp of this.cleanUps) cleanUp();
  }

  /** An OrtCustomOp, member by member. */
  private describe({ name, inputs, outputs, compute }: CustomOperator, kernel: Handle): Handle {
    const constant = (type: string, value: unknown) => this.callback(`${type} ()`, () => value);
    const text = this.native(Buffer.from(`${name}\0`));
    const zero = constant('size_t', 0);
    const typeAt = (types: ElementType[]) =>
      this.callback(
        'int (void *, size_t)',
        (_: Handle, index: number) => elementTypes[types[index] as ElementType].code,
      );
    const createKernel = (...[, , , result]: Handle[]) => {
      koffi.encode(result, 'void *', kernel);
      return null;
    };
    const members = {
      version: structVersion,
      CreateKernel: 0n,
      GetName: constant('void *', text),
      GetExecutionProviderType: zero,
      GetInputType: typeAt(inputs),
      GetInputTypeCount: constant('size_t', inputs.length),
      GetOutputType: typeAt(outputs),
      GetOutputTypeCount: constant('size_t', outputs.length),
      KernelCompute: 0n,
      KernelDestroy: zero,
      GetInputCharacteristic: constant('int', optional),
      GetOutputCharacteristic: zero,
      GetInputMemoryType: zero,
      GetVariadicInputMinArity: zero,
      GetVariadicInputHomogeneity: zero,
      GetVariadicOutputMinArity: zero,
      GetVariadicOutputHomogeneity: zero,
      CreateKernelV2: this.callback('void *(void *, void *, void *, void *)', createKernel),
      KernelComputeV2: typeof compute === 'bigint' ? compute : this.computeWith(compute),
    };
    return this.struct(Object.values(members));
  }

  private computeWith(compute: (context: KernelContext) => void): Handle {
    const api = this.api;
    const view = (value: Handle): ArrayBuffer => {
      const bytes = Number(api.create('GetTensorSizeInBytes', value) ?? 0);
      // Node would abort.
      if (bytes >= 2 ** 32) throw new Error('The operators in TypeScript cannot read a tensor of 4 GiB or more.');
      return bytes ? koffi.view(api.create('GetTensorMutableData', value), bytes) : new ArrayBuffer(0);
    };
    return this.callback('void *(void *, void *)', (_: Handle, context: Handle) => {
      try {
        compute({
          input(index) {
            const value = api.create('KernelContext_GetInput', context, index);
            return value ? view(value) : undefined;
          },
          output: (index, rows, width) =>
            new Float32Array(view(api.create('KernelContext_GetOutput', context, index, [rows, width], 2))),
        });
        return null;
      } catch (error) {
        return api.failure(String(error));
      }
    });
  }

  private callback(prototype: string, callback: (...parameters: never[]) => unknown): Handle {
    const address = koffi.register(callback, koffi.pointer(koffi.proto(prototype)));
    this.cleanUps.push(() => koffi.unregister(address));
    return address;
  }

  private struct(members: bigint[]): Handle {
    return this.native(new Uint8Array(BigUint64Array.from(members).buffer));
  }

  private native(bytes: Uint8Array): Handle {
    const address: Handle = koffi.alloc('uint8_t', bytes.length);
    this.cleanUps.push(() => koffi.free(address));
    new Uint8Array(koffi.view(address, bytes.length)).set(bytes);
    return address;
  }
}
