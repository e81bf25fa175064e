// Small steps that a GPU's operators share. They round where transformers does in a 16-bit type.
import type { FloatType } from '../../ground/onnx/tensor.js';
import type { ModelGraph } from '../model-graph.js';
import type { LinearLayer, Norm } from '../operators.js';

/** Values are in `precision` unless a method says otherwise. */
export class Arithmetic {
  constructor(
    readonly graph: ModelGraph,
    readonly precision: FloatType,
  ) {}

  /** The modules' weights, one after the other. */
  weight(modules: string[], type = this.precision): string {
    return this.graph.parameter(
      modules.map((module) => `${module}.weight`),
      type,
    );
  }

  /** Computes in float32, and rounds once. */
  widely(x: string, compute: (wide: string) => string): string {
    return this.graph.cast(compute(this.graph.cast(x, 'float32')), this.precision);
  }

  /** A gain of 1 + w would lose most of w in 16 bits. */
  hasWideGain(module: string): boolean {
    return Boolean(this.graph.tensors.get(`${module}.weight`)?.offset);
  }

  /** Along the last axis. */
  normalize(x: string, norm: Norm | undefined): string {
    if (!norm) return x;
    const apply = (rows: string, type: FloatType) =>
      this.graph.op('SimplifiedLayerNormalization', [rows, this.weight([norm.module], type)], {
        axis: -1,
        epsilon: { real: norm.epsilon },
      });
    return this.hasWideGain(norm.module) ? this.widely(x, (wide) => apply(wide, 'float32')) : apply(x, this.precision);
  }

  /** x times the sigmoid of `gate`. */
  behindGate(x: string, gate: string): string {
    return this.graph.op('Mul', [x, this.widely(gate, (wide) => this.graph.op('Sigmoid', [wide]))]);
  }

  /** Along the last axis. */
  split<Widths extends number[]>(x: string, ...widths: Widths): { [Index in keyof Widths]: string } {
    const parts = widths.map(() => this.graph.name());
    this.graph.node('Split', [x, this.graph.integers(...widths)], parts, { axis: -1 });
    return parts as { [Index in keyof Widths]: string };
  }

  /** What ends a layer: `residual` + `outputNorm`(`scale` × y). */
  finish(
    y: string,
    { scale = 1, outputNorm, residual }: Pick<LinearLayer, 'scale' | 'outputNorm' | 'residual'>,
  ): string {
    const { graph } = this;
    const scaled = scale === 1 ? y : this.widely(y, (wide) => graph.op('Mul', [wide, graph.scalar(scale)]));
    const branch = this.normalize(scaled, outputNorm);
    return residual ? graph.op('Add', [residual, branch]) : branch;
  }
}
