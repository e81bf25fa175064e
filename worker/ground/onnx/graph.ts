// Writes ONNX models node by node.
import protobuf from 'protobufjs';
import { type ElementType, elementTypes, type HostArray, hostTensor, int64s, type Tensor } from './tensor.js';

// The part of ONNX's schema that is written here, with its field numbers.
const Model = protobuf
  .parse(`syntax = "proto2";
    message Model { optional int64 irVersion = 1; optional Graph graph = 7; repeated Opset opsets = 8; }
    message Opset { optional string domain = 1; optional int64 version = 2; }
    message Graph { repeated Node nodes = 1; optional string name = 2; repeated Tensor initializers = 5;
      repeated Value inputs = 11; repeated Value outputs = 12; }
    message Node { repeated string inputs = 1; repeated string outputs = 2; optional string operator = 4;
      repeated Attribute attributes = 5; optional string domain = 7; }
    message Attribute { optional string name = 1; optional float real = 2; optional int64 integer = 3;
      optional string text = 4; optional int32 type = 20; }
    message Tensor { repeated int64 shape = 1; optional int32 type = 2; optional string name = 8;
      optional bytes data = 9; }
    message Value { optional string name = 1; optional Type type = 2; }
    message Type { optional TensorType tensor = 1; }
    message TensorType { optional int32 element = 1; optional Shape shape = 2; }
    message Shape { repeated Dimension dimensions = 1; }
    message Dimension { optional int64 length = 1; optional string name = 2; }`)
  .root.lookupType('Model');

/** A number is an integer, unless it is marked as real. */
export type Attributes = Record<string, number | string | { real: number }>;

/** A length that changes from run to run has a name. */
export type Shape = (number | string)[];

/** The domain of our own operators. */
export const customDomain = 'tokenwire';

/** A graph under construction. Values are known by their names. */
export class Graph {
  private readonly nodes: object[] = [];
  private readonly initializers: object[] = [];
  private readonly inputs: object[] = [];
  private readonly outputs: object[] = [];
  private names = 0;

  input(name: string, type: ElementType, shape?: Shape): string {
    this.inputs.push(declaration(name, type, shape));
    return name;
  }

  /** Declares the value that a node writes under this name as an output. */
  declareOutput(name: string, type: ElementType): string {
    this.outputs.push(declaration(name, type));
    return name;
  }

  output(name: string, type: ElementType, value: string): void {
    this.node('Identity', [value], [this.declareOutput(name, type)]);
  }

  constant({ type, shape, data }: Tensor<HostArray>): string {
    const name = this.name();
    const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    this.initializers.push({ name, shape, type: elementTypes[type].code, data: bytes });
    return name;
  }

  scalar(value: number): string {
    return this.constant(hostTensor(Float32Array.of(value), []));
  }

  /** A shape or a list of axes. */
  integers(...values: number[]): string {
    return this.constant(int64s(values));
  }

  /** Adds a node with one output, and returns that. */
  op(operator: string, inputs: string[], attributes: Attributes = {}): string {
    const output = this.name();
    this.node(operator, inputs, [output], attributes);
    return output;
  }

  /** An operator outside the standard set is written with its domain, as in `com.microsoft.QuickGelu`. */
  node(operator: string, inputs: string[], outputs: string[], attributes: Attributes = {}): void {
    const dot = operator.lastIndexOf('.');
    this.nodes.push({
      domain: operator.slice(0, Math.max(dot, 0)),
      operator: operator.slice(dot + 1),
      inputs,
      outputs,
      attributes: Object.entries(attributes).map(([name, value]) => ({ name, ...typed(value) })),
    });
  }

  cast(value: string, type: ElementType): string {
    return this.op('Cast', [value], { to: elementTypes[type].code });
  }

  reshape(value: string, ...shape: number[]): string {
    return this.op('Reshape', [value, this.integers(...shape)]);
  }

  /** A name that no value has yet. */
  name(): string {
    return `v${this.names++}`;
  }

  encode(): Uint8Array {
    return Model.encode({
      irVersion: 10,
      opsets: [
        { domain: '', version: 21 },
        { domain: 'com.microsoft', version: 1 },
        { domain: customDomain, version: 1 },
      ],
      graph: {
        name: 'tokenwire',
        nodes: this.nodes,
        initializers: this.initializers,
        inputs: this.inputs,
        outputs: this.outputs,
      },
    }).finish();
  }
}

function typed(value: Attributes[string]) {
  if (typeof value === 'object') return { type: 1, ...value };
  return typeof value === 'number' ? { type: 2, integer: value } : { type: 3, text: value };
}

function declaration(name: string, type: ElementType, shape?: Shape) {
  const dimensions = shape?.map((length) => (typeof length === 'string' ? { name: length } : { length }));
  return { name, type: { tensor: { element: elementTypes[type].code, shape: dimensions && { dimensions } } } };
}
