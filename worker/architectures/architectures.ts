import type { Architecture } from './architecture.js';
import { gemma3 } from './gemma3.js';
import { granitemoe } from './granitemoe.js';
import { llama } from './llama.js';
import { mistral } from './mistral.js';
import { qwen2 } from './qwen2.js';
import { qwen3 } from './qwen3.js';
import { qwen35 } from './qwen3-5.js';
import { qwen35Moe } from './qwen3-5-moe.js';
import { qwen3Moe } from './qwen3-moe.js';
import { smollm3 } from './smollm3.js';

const architectures: Architecture[] = [
  gemma3,
  granitemoe,
  llama,
  mistral,
  qwen2,
  qwen3,
  qwen3Moe,
  qwen35,
  qwen35Moe,
  smollm3,
];

export const modelTypes = architectures.flatMap((architecture) => architecture.modelTypes);

/** `modelType` is one of `modelTypes`. */
export function architectureOf(modelType: string): Architecture {
  return architectures.find((architecture) => architecture.modelTypes.includes(modelType)) as Architecture;
}
