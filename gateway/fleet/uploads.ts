// The uploads that were opened on this gateway. The store says where each is, so that other gateways can pass its calls on.
import { mkdir } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import type { Logger } from 'pino';
import { z } from 'zod';
import { TOUCH_MS, tendFolders } from '../../proto/held-folders.js';
import { ApiError } from '../ground/errors.js';
import { limits } from '../ground/limits.js';
import { randomId } from '../ground/random-id.js';
import type { Store } from '../resources/store/store.js';
import type { Intake, WeightSource } from './intake.js';
import { Upload } from './upload.js';

export const uploadDefaults = { maxUploadGib: 2048, uploadExpiry: 600 };

export type UploadOptions = Partial<typeof uploadDefaults> & { checkpointDir?: string };

const PREFIX = '.upload-';
const LIST = 'home';
const recordOf = (id: string) => `upload:${id}`;

/** Where an upload's gateway listens, and the secret that opens that upload alone, so that no key is passed on. */
const storedHome = z.object({ format: z.literal(1), origin: z.url(), pass: z.string() });
export type Home = z.infer<typeof storedHome>;

export class Uploads {
  private readonly entries = new Map<string, { upload: Upload; pass: string }>();
  private readonly settings: typeof uploadDefaults;
  private readonly folder: string | undefined;
  private readonly timer: NodeJS.Timeout;

  constructor(
    options: UploadOptions,
    private readonly deps: { store: Store; intake: Intake; logger: Logger },
  ) {
    this.settings = { ...uploadDefaults, ...options };
    this.folder = options.checkpointDir && resolve(options.checkpointDir);
    this.timer = setInterval(() => this.tend(), Math.min(TOUCH_MS, this.settings.uploadExpiry * 250)).unref();
    void this.tend();
  }

  /** Those that have yet to be committed. */
  get pending(): Upload[] {
    return [...this.entries.values()].flatMap(({ upload }) => (upload.committed ? [] : upload));
  }

  /** `origin` is the address at which this gateway was reached. */
  async open(origin: string, adapter?: string): Promise<Upload> {
    const { folder, settings } = this;
    if (settings.maxUploadGib === 0) throw new ApiError('forbidden', 'Uploads are off: --max-upload-gib is 0.');
    if (!folder) throw new ApiError('forbidden', 'With Redis, uploads need a --checkpoint-dir on the gateway.');
    if (this.pending.length >= limits.openUploads) {
      throw new ApiError('overloaded', `${limits.openUploads} uploads are open on this gateway. Commit or delete one.`);
    }
    const [id, pass] = [randomId(), randomId()];
    const upload = new Upload(id, join(folder, PREFIX + id), settings.maxUploadGib * 2 ** 30, adapter);
    this.entries.set(id, { upload, pass });
    await mkdir(upload.folder, { recursive: true }).catch(({ code }: NodeJS.ErrnoException) => {
      this.entries.delete(id);
      throw new ApiError('internal', `The gateway cannot write to --checkpoint-dir ${folder} (${code}).`);
    });
    // A store that is full of sessions must not keep a trainer from its next step.
    await this.deps.store
      .append(recordOf(id), new Map([[LIST, JSON.stringify({ format: 1, origin, pass } satisfies Home)]]))
      .catch((error: Error) =>
        this.deps.logger.warn({ problem: error.message }, 'no other gateway will find the upload'),
      );
    return upload;
  }

  get(id: string): Upload | undefined {
    return this.entries.get(id)?.upload;
  }

  passOf(id: string): string | undefined {
    return this.entries.get(id)?.pass;
  }

  async homeOf(id: string): Promise<Home | undefined> {
    const [[text] = []] = await this.deps.store.read(recordOf(id), [LIST]);
    return text === undefined ? undefined : storedHome.parse(JSON.parse(text));
  }

  sourceOf(upload: Upload): WeightSource {
    return this.deps.intake.ofUpload(upload);
  }

  async delete(upload: Upload): Promise<void> {
    this.entries.delete(upload.id);
    await Promise.allSettled([upload.discard(), this.deps.store.delete(recordOf(upload.id))]);
  }

  async close(): Promise<void> {
    clearInterval(this.timer);
    await Promise.all([...this.entries.values()].map(({ upload }) => this.delete(upload)));
  }

  private async tend(): Promise<void> {
    for (const { upload } of this.entries.values()) {
      if (upload.idleMs <= this.settings.uploadExpiry * 1000) continue;
      if (!upload.committed) this.deps.logger.warn({ upload: upload.id }, 'upload expired');
      void this.delete(upload);
    }
    const own = this.pending.map(({ folder }) => folder);
    if (this.folder) await tendFolders(this.folder, PREFIX, own);
  }
}
