import type { OperatorChoice, OperatorOptions } from '../device.js';
import { buildKernels, CompilerFailure, usableBuilds } from './build.js';
import { CpuOperators } from './cpu-operators.js';

const advice =
  'The operators in TypeScript serve instead, and are over twenty times slower. For the fast ones, install GCC or ' +
  'Clang (`apt-get install gcc libc6-dev`, or `xcode-select --install`) or name one in CC, and start again.';

/** Only `auto` does without a compiler. */
export function chooseOperators(options: OperatorOptions): OperatorChoice {
  const { operators: choice = 'auto', quantize } = options;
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
