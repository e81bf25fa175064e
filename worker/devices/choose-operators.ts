import type { FloatType } from '../ground/onnx/tensor.js';
import { type BuildOptions, buildKernels, CompilerFailure, usableBuilds } from './cpu/build.js';
import { CpuOperators } from './cpu/cpu-operators.js';
import type { Device } from './device.js';
import { GpuOperators } from './gpu-operators.js';
import type { Operators } from './operators.js';

export interface OperatorOptions extends BuildOptions {
  /** auto, typescript, or one of the builds. */
  operators?: string;
  quantize?: 'int8';
}

const advice =
  'The operators in TypeScript serve instead, and are over twenty times slower. For the fast ones, install GCC or ' +
  'Clang (`apt-get install gcc libc6-dev`, or `xcode-select --install`) or name one in CC, and start again.';

/** The operators of a device, for weights that are `stored` in this type. Only `auto` does without a compiler. */
export function chooseOperators(
  device: Device,
  stored: FloatType,
  options: OperatorOptions,
): { operators: Operators; warning?: string } {
  const { operators: choice = 'auto', quantize } = options;
  if (device.gpu !== undefined) {
    if (quantize) throw new Error(`--quantize ${quantize} works only with --device cpu.`);
    return { operators: new GpuOperators(device.precision(stored), device.gpu) };
  }
  const inTypescript = () => new CpuOperators('typescript', undefined, Boolean(quantize));
  if (choice === 'typescript') return { operators: inTypescript() };
  try {
    const usable = usableBuilds(options);
    const build = choice === 'auto' ? (usable[0] as string) : choice;
    if (!usable.includes(build))
      throw new Error(`--operators is ${build}, but this processor runs ${usable.join(', ')}.`);
    return { operators: new CpuOperators(build, buildKernels(build, options), Boolean(quantize)) };
  } catch (error) {
    if (choice !== 'auto' || !(error instanceof CompilerFailure)) throw error;
    return { operators: inTypescript(), warning: `${error.message}. ${advice}` };
  }
}
