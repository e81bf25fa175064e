// Saving into a used folder leaves the last step's files if they have another format, and nothing tells which are new.
import { readdir } from 'node:fs/promises';
import type { Finder } from './intake.js';
import { isTorchFile } from './torch-conversion.js';
import { badCheckpoint, unreadable } from './weight-files.js';

/** One commit of a repository in the Hub's cache. Many ship both formats, and no trainer saves there. */
const HUB_COMMIT = /[\\/]models--[^\\/]+[\\/]snapshots[\\/][\da-f]{40}$/;

/** The same finder, for an update: it refuses a folder where it would pass over PyTorch's files for safetensors. */
export const inOneFormat =
  (find: Finder): Finder =>
  async (folder, roots) => {
    const found = await find(folder, roots);
    const chosen = [...found.files.keys()].find((name) => name.endsWith('.safetensors'));
    if (!chosen || HUB_COMMIT.test(found.folder)) return found;
    const names = await readdir(found.folder).catch((error) => Promise.reject(unreadable(folder, error)));
    const rival = names.find(isTorchFile);
    if (rival) throw badCheckpoint(`${folder} holds two checkpoints: ${chosen} and ${rival}. Remove the stale one.`);
    return found;
  };
