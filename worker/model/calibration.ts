// Runs the model once on made-up text, to learn what quantizing must know about its activations.
import { type Weights, weightNamed } from '../checkpoint/weights.js';
import { Cpu } from '../onnx/cpu.js';
import type { Runtime } from '../onnx/runtime.js';
import { hostTensor, type Tensor } from '../onnx/tensor.js';
import { FloatLayers } from './layers.js';
import { type ModelSpec, modelGraph } from './model-graph.js';
import { maxScoredRows, Runner } from './runner.js';

/** One value for each input channel of a projection. */
export interface ChannelSizes {
  /** The root mean square of the activations, without those of the first token, which are unlike all others. */
  typical: Float32Array;
  /** The largest magnitude of any activation. */
  peak: Float32Array;
  /** The sum of the squared weights. */
  weight: Float32Array;
}

/** By the name of a projection's first module. */
export type Calibration = ReadonlyMap<string, ChannelSizes>;

const tokenCount = 128;

export function calibrate(runtime: Runtime, { config }: ModelSpec, weights: Weights): Calibration {
  const layers = new MeasuredLayers({ config, precision: 'float32', capacity: tokenCount }, weights);
  const session = runtime.createSession(modelGraph(layers), undefined);
  const cpu = new Cpu();
  const runner = new Runner(runtime, cpu, layers.spec, 1, {
    run: (inputs, outputs) => session.run(inputs, { ...outputs, ...layers.outputs }),
    close: () => session.close(),
  });
  // Frequent tokens have low IDs, so these are spread evenly in their logarithm, in steps of the golden ratio.
  const exponent = (at: number) => 0.5 + ((((at + 1) * (Math.sqrt(5) - 1)) / 2) % 1) / 2;
  const tokenIds = Array.from({ length: tokenCount }, (_, at) => Math.floor(config.vocabSize ** exponent(at)));
  const targets = tokenIds.slice(0, maxScoredRows(config.vocabSize));
  runner.prefill({ slot: 0, start: 0, tokenIds, targets, alternatives: 0 });
  runner.close();
  cpu.close();
  return layers.calibration;
}

/** Gives the graph outputs that, once it has run, fill the arrays in `calibration`. */
class MeasuredLayers extends FloatLayers {
  readonly calibration = new Map<string, ChannelSizes>();
  readonly outputs: Record<string, Tensor> = {};

  override project(x: string, modules: string[]): string {
    const { graph } = this;
    const [module] = modules as [string];
    const [, channels] = weightNamed(this.weights, `${module}.weight`).shape as [number, number];
    const perChannel = (kind: string, of: string) =>
      graph.op(`Reduce${kind}`, [of, graph.integers(0)], { keepdims: 0 });
    const measure = (value: string) => {
      const [name, result] = [graph.name(), new Float32Array(channels)];
      graph.output(name, 'float32', value);
      this.outputs[name] = hostTensor(result);
      return result;
    };
    const later = graph.op('Slice', [x, graph.integers(1), graph.integers(tokenCount)]);
    this.calibration.set(module, {
      typical: measure(graph.op('Sqrt', [perChannel('Mean', graph.op('Mul', [later, later]))])),
      peak: measure(perChannel('Max', graph.op('Abs', [x]))),
      weight: measure(perChannel('SumSquare', this.parameter(modules, 'weight'))),
    });
    return super.project(x, modules);
  }
}
