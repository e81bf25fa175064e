import { Graph, type Shape } from '../ground/onnx/graph.js';
import type { ElementType, FloatType, Tensor } from '../ground/onnx/tensor.js';

/** A tensor that a checkpoint must have. */
export interface DeclaredTensor {
  shape: number[];
  /** Other ways in which a checkpoint may hold it, each as some tensors that are laid end to end. */
  spellings?: { name: string; shape: number[] }[][];
  /** Is added to each value as it is read. The sum needs float32. */
  offset?: number;
  /** It is the weight of a linear module that an adapter may change. */
  adaptable?: boolean;
  /** A model that is whole may have only zeros in it. */
  mayBeZero?: boolean;
}

/** An input that holds weights: these tensors of the checkpoint, one after the other. */
export interface Parameter {
  tensors: string[];
  /** A type for the tensors as they lie, or else they become a matrix of the CPU's kernels. */
  form: FloatType | { gated: boolean; quantized: boolean };
  /** In each matrix of this stack, the rows of the first half take turns with those of the second. */
  interleaved?: boolean;
}

export interface AdapterLimits {
  count: number;
  rank: number;
}

/** The names of an adapter's two matrices for the layer `name`. */
export const adapterTensors = (name: string): [a: string, b: string] => [`${name}.lora_A`, `${name}.lora_B`];

/** A graph whose weights are inputs, so that it outlasts them. */
export class ModelGraph extends Graph {
  readonly tensors = new Map<string, DeclaredTensor>();
  readonly parameters = new Map<string, Parameter>();
  /** The layers that take adapters, each with its modules as `tensors`, and the inputs that hold all slots' worth. */
  readonly adapted = new Map<string, Parameter>();
  readonly adapterInputs = new Map<string, Omit<Tensor, 'data'>>();
  /** The output through which an operator writes into a state, by the state's input. Both get the same memory. */
  readonly updates = new Map<string, string>();
  /** The longest span for which its operators are right. Longer ones must be cut. */
  longestSpan = Infinity;

  constructor(readonly adapterLimits?: AdapterLimits) {
    super();
  }

  shapeOf(tensor: string): number[] {
    return (this.tensors.get(tensor) as DeclaredTensor).shape;
  }

  /** Returns the output for an operator to write the new values of this state to. */
  update(state: string, type: ElementType): string {
    const output = this.declareOutput(`${state}.updated`, type);
    this.updates.set(state, output);
    return output;
  }

  adapterInput(name: string, type: ElementType, shape: number[]): string {
    this.adapterInputs.set(name, { type, shape });
    return this.input(name, type, shape);
  }

  /** Asking twice for the same gives the same input. */
  parameter(tensors: string[], form: Parameter['form'], order?: Pick<Parameter, 'interleaved'>): string {
    const packed = typeof form === 'object';
    const name = tensors.join('+') + (packed && form.quantized ? '.int8' : '');
    if (this.parameters.has(name)) return name;
    this.parameters.set(name, { tensors, form, ...order });
    const [type, shape]: [ElementType, Shape?] = packed ? ['uint8'] : [form, this.stackedShape(tensors)];
    return this.input(name, type, shape);
  }

  /** The modules' biases as one input, or the empty name if they have none. */
  bias(modules: string[], type: FloatType): string {
    const names = modules.map((module) => `${module}.bias`);
    return this.tensors.has(names[0] as string) ? this.parameter(names, type) : '';
  }

  private stackedShape(tensors: string[]): number[] {
    return stackedShape(tensors.map((tensor) => this.shapeOf(tensor)));
  }
}

export function stackedShape(shapes: number[][]): number[] {
  return [shapes.reduce((rows, [own = 0]) => rows + own, 0), ...(shapes[0] as number[]).slice(1)];
}
