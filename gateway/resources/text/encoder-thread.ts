// The entry point of the thread that encodes long texts.

import { workerData } from 'piscina';
import { encodeNative, loadTokenizer } from '../../../tokenizer/native.js';

const { encoder } = loadTokenizer(workerData);

/** A typed array crosses between threads as one block, where a list is rebuilt item by item. */
export default async ([text, addSpecialTokens]: [string, boolean]) =>
  Uint32Array.from(await encodeNative(encoder, text, addSpecialTokens));
