import { loadLibrary } from '../../ground/onnx/c-api.js';
import type { OperatorChoice, OperatorOptions } from '../device.js';
import { buildKernels, CompilerFailure, usableBuilds } from './build.js';
import { CpuOperators } from './cpu-operators.js';

const advice =
  'The operators in TypeScript serve instead, and are over twenty times slower. For the fast ones, install GCC or ' +
  'Clang (`apt-get install gcc libc6-dev`, or `xcode-select --install`) or name one in CC, and start again.';

/** Only `auto` does without a compiler, or passes over a build that fails. */
export function chooseOperators(options: OperatorOptions): OperatorChoice {
  const { operators: choice = 'auto', quantize } = options;
  const inTypescript = () => new CpuOperators('typescript', undefined, Boolean(quantize));
  const inC = (build: string) => new CpuOperators(build, checkedLibrary(build, options), Boolean(quantize));
  if (choice === 'typescript') return { operators: inTypescript() };
  try {
    const usable = usableBuilds(options);
    if (choice === 'auto') return fastest(usable, inC);
    if (!usable.includes(choice))
      throw new Error(`--operators is ${choice}, but this processor runs ${usable.join(', ')}.`);
    return { operators: inC(choice) };
  } catch (error) {
    if (choice !== 'auto' || !(error instanceof CompilerFailure)) throw error;
    return { operators: inTypescript(), warning: `${error.message}. ${advice}` };
  }
}

/** AMX may also be too new for the assembler. */
function fastest([first, next]: string[], inC: (build: string) => CpuOperators): OperatorChoice {
  try {
    return { operators: inC(first as string) };
  } catch (error) {
    if (first !== 'amx') throw error;
    return {
      operators: inC(next as string),
      warning: `${(error as Error).message}. The ${next} build serves instead.`,
    };
  }
}

function checkedLibrary(build: string, options: OperatorOptions): string {
  const library = buildKernels(build, options);
  if (build === 'amx' && !loadLibrary(library).func('bool amx_agrees()')())
    throw new Error('The amx build failed its self-check on this processor');
  return library;
}
