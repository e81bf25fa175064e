import { createHash } from 'node:crypto';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { ModelFiles } from '../../tokenizer/model-files.js';
import { ApiError } from '../ground/errors.js';
import type { Roster } from '../resources/pool/roster.js';
import type { textDifference } from '../resources/text/text-difference.js';
import { TextThreads } from '../resources/text/threads.js';
import { badCheckpoint, type Found, unreadable } from './weight-files.js';

const TASKS = new URL('../resources/text/text-difference.js', import.meta.url);

export interface TextCheckOptions {
  ignoreUpdatedTokenizer?: boolean;
  chatTemplate?: string;
}

/** The pool keeps its tokenizer, template and EOS tokens, so weights that were trained with others are refused. */
export class TextCheck {
  /** A trainer saves the same files at every step, and comparing them takes seconds. */
  private passed: string | undefined;

  constructor(
    private readonly options: TextCheckOptions,
    private readonly roster: Pick<Roster, 'described'>,
  ) {}

  async expectSame(folder: string, found: Found): Promise<void> {
    const { described } = this.roster;
    if (this.options.ignoreUpdatedTokenizer) return;
    const paths = await found.texts();
    if (paths.size === 0) return;
    if (!described) throw new ApiError('unavailable', 'No worker was available to check the weights. Try again.');
    const updated: ModelFiles = {};
    for (const [name, path] of paths) {
      const bytes = await readFile(path).catch((error) => Promise.reject(unreadable(join(folder, name), error)));
      updated[name] = new TextDecoder().decode(bytes);
    }
    const digest = createHash('sha256').update(Object.entries(updated).flat().join('\0')).digest('hex');
    if (digest === this.passed) return;

    const { files, eosTokenIds, vocabSize, modelType } = described;
    const comparison = {
      served: { files, eosTokenIds, vocabSize, modelType },
      updated,
      template: this.options.chatTemplate === undefined,
    };
    // A thread of its own gives the tokenizers' memory back as it ends.
    const threads = new TextThreads();
    const difference = await threads
      .tasksOf<{ textDifference: typeof textDifference }>(TASKS)('textDifference', comparison)
      .catch((error: Error) => `its files cannot be compared (${error.message})`)
      .finally(() => threads.close());
    if (difference) {
      throw badCheckpoint(
        `${folder} does not match the pool's text handling, which an update cannot change: ${difference}. Start a pool ` +
          'with this folder as --model, or give the gateway --ignore-updated-tokenizer to take the weights alone.',
      );
    }
    this.passed = digest;
  }
}
