// The entry point of a thread that reads the vocabulary and ends, which frees the tokenizer.
import { parentPort, workerData } from 'node:worker_threads';
import { readTokenTable } from '../token-table.js';
import { packVocabulary } from './packed-vocabulary.js';

parentPort?.postMessage(packVocabulary(await readTokenTable(workerData.folder, workerData.vocabSize)));
