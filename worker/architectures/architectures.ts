import type { Architecture } from './architecture.js';
import { llama } from './llama.js';
import { mistral } from './mistral.js';
import { qwen2 } from './qwen2.js';
import { qwen3 } from './qwen3.js';
import { qwen35 } from './qwen3-5.js';
import { smollm3 } from './smollm3.js';

const architectures: Architecture[] = [llama, mistral, qwen2, qwen3, qwen35, smollm3];

export const modelTypes = architectures.flatMap((architecture) => architecture.modelTypes);

/** `modelType` is one of `modelTypes`. */
export function architectureOf(modelType: string): Architecture {
  return architectures.find((architecture) => architecture.modelTypes.includes(modelType)) as Architecture;
}
