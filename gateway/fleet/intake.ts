// Takes a trainer's files in as one step whole, or not at all. A trainer may be writing the next step into its folder.
import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as delay } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { ApiError } from '../ground/errors.js';
import type { Checkpoints, Source, Taken } from './checkpoints.js';
import type { TextCheck } from './text-check.js';
import { asSafetensors, isTorchFile, keptName } from './torch-conversion.js';
import type { Upload, UploadedFile } from './upload.js';
import { badCheckpoint, type Found, unreadable } from './weight-files.js';

/** How long a set of shards must have lain still, so that a copy does not fit between two renames. */
const STILL_MS = 200;

const holdsTensors = (name: string) => name.endsWith('.safetensors') || isTorchFile(name);

/** Chooses the files of a base, or of an adapter, in a folder whose links may not lead out of `roots`. */
export type Finder = (folder: string, roots: string[]) => Promise<Found>;

/** Where a base or an adapter comes from. Once it is kept, all are staged, committed and labelled alike. */
export interface WeightSource {
  /** For messages. */
  name: string;
  keep(kept: Checkpoints, find: Finder): Promise<Taken>;
}

/** A folder is a user's, and must be under a `--weights-root`. */
export type Origin = { folder: string } | { source: WeightSource };

export class Intake {
  constructor(private readonly text: TextCheck) {}

  sourceOf(origin: Origin, roots: string[]): WeightSource {
    if ('source' in origin) return origin.source;
    const { folder } = origin;
    if (roots.length === 0) {
      throw new ApiError('forbidden', 'Folders are not read without --weights-root. Set it, or upload the files.');
    }
    return { name: folder, keep: (kept, find) => this.take(kept, folder, () => find(folder, roots)) };
  }

  ofUpload({ name, folder, files }: Upload): WeightSource {
    const keep = async (kept: Checkpoints, find: Finder) => {
      const found = await find(folder, [folder]);
      await this.text.expectSame(name, found);
      if ([...found.files.keys()].some(isTorchFile)) return kept.keep(await asSafetensors(found.files, name), name);
      const digested = [...found.files].map(
        ([file, path]) => [file, { ...(files.get(file) as UploadedFile), path }] as const,
      );
      return kept.adopt(new Map(digested), name);
    };
    const renamed = (error: unknown) => {
      if (!(error instanceof ApiError)) throw error;
      throw new ApiError(error.kind, error.message.replaceAll(folder, name), error.param, error.code);
    };
    return { name, keep: (kept, find) => keep(kept, find).catch(renamed) };
  }

  /** Keeps a copy of the files that `find` lists in the user's `folder`. */
  async take(kept: Checkpoints, folder: string, find: () => Promise<Found>): Promise<Taken> {
    const started = Date.now();
    const found = await find();
    const before = await stamps(found, folder);
    await this.text.expectSame(folder, found);
    return kept.keep(await asSafetensors(found.files, folder), folder, async (digests) => {
      if ([...found.files.keys()].filter(holdsTensors).length > 1) {
        // A file server's clock may be ahead of ours.
        const lastChange = Math.min(started, Math.max(...Object.values(before).map(({ ctimeMs }) => ctimeMs)));
        await delay(Math.max(0, lastChange + STILL_MS - Date.now()));
      }
      const after = await stamps(await find(), folder);
      const changed = Object.keys({ ...before, ...after }).find(
        (name) => !isDeepStrictEqual(before[name], after[name]),
      );
      if (changed) throw badCheckpoint(`${join(folder, changed)} changed while the folder was being copied.`);

      const files = Object.entries(before).map(([name, { mtimeMs }]) => [
        name,
        { mtimeMs, digest: digests.get(keptName(name)) ?? '' },
      ]);
      const source: Source = { folder: found.folder, files: Object.fromEntries(files) };
      for (const earlier of await kept.sources()) expectNoLeftover(source, earlier, folder);
      return source;
    });
  }
}

/** Whatever writes to a file, or puts another in its place, changes one of these. */
async function stamps({ files }: Found, folder: string) {
  const stampOf = async ([name, path]: [string, string]) => {
    const { ino, size, mtimeMs, ctimeMs } = await stat(path).catch((error) => {
      throw unreadable(join(folder, name), error);
    });
    return [name, { path, ino, size, mtimeMs, ctimeMs }] as const;
  };
  return Object.fromEntries(await Promise.all([...files].map(stampOf)));
}

/** A save that has stalled or died half way leaves some shards of the step that the folder held before. */
function expectNoLeftover(now: Source, earlier: Source, folder: string): void {
  if (now.folder !== earlier.folder) return;
  const names = Object.keys(now.files);
  const old = names.find((name) => holdsTensors(name) && isDeepStrictEqual(now.files[name], earlier.files[name]));
  // An adapter's config holds its scale, where a model's must match the serving one anyway.
  const fresh = names
    .filter((name) => holdsTensors(name) || name === 'adapter_config.json')
    .find((name) => now.files[name]?.digest !== earlier.files[name]?.digest);
  if (!old || !fresh) return;
  throw badCheckpoint(
    `${folder} holds parts of two steps: ${fresh} is new since an earlier update, but ${old} has not been written again. ` +
      'Wait until the save has ended. If that file is meant to stay as it is, touch it.',
  );
}
