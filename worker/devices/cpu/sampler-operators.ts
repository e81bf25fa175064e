import { loadLibrary } from '../../ground/onnx/c-api.js';
import type { CustomOperator } from '../../ground/onnx/custom-operators.js';

/** The runtime registers each list once, so a library always gets the same one. */
const byLibrary = new Map<string, CustomOperator[]>();

/** The operators of c/best.c and c/masses.c, from a library that build.ts has made. */
export function samplerOperatorsIn(library: string): CustomOperator[] {
  const operators = byLibrary.get(library) ?? [
    {
      name: 'Best',
      inputs: ['float32', 'int64', 'int32', 'int32'],
      outputs: ['float32', 'int32', 'float32'],
      compute: loadLibrary(library).symbol('best'),
    },
    {
      name: 'Masses',
      inputs: ['float32', 'float32', 'int32', 'float32'],
      outputs: ['float32', 'float32'],
      compute: loadLibrary(library).symbol('masses'),
    },
  ];
  byLibrary.set(library, operators);
  return operators;
}
