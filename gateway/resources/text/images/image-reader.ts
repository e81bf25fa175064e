import { subtle } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { invalid } from '../../../ground/errors.js';
import { bytesOf, type Image, type ImageSource, isRead, mostBytesOf } from '../../../ground/image.js';
import { limits } from '../../../ground/limits.js';
import type { Loan } from '../../../ground/loan.js';
import { nextSlice } from '../../../ground/time-slices.js';
import { ImageDownloads } from './image-download.js';
import { type ImageHeader, ImageProblem, onWhite, readHeader } from './image-file.js';

const DOWNLOADS_AT_ONCE = 4;
const CACHE_BYTES = 64 << 20;

const dataUrl = (format: string, bytes: Buffer) => `data:image/${format};base64,${bytes.toString('base64')}`;
const isRemote = ({ url }: ImageSource) => /^(?!data:)[a-z][a-z\d+.-]{0,31}:/i.test(url);
const bytesIn = ({ url }: Image) => Buffer.byteLength(url.slice(url.indexOf(',') + 1), 'base64');

/** The bytes decide the format, since clients often call every image a JPEG. */
function inlineBytes(url: string): Buffer {
  const base64 = url.slice(/^data:[^,]{0,256};base64,/i.exec(url)?.[0].length);
  if (/[^\w+/=\s-]/.test(base64)) throw new ImageProblem('is neither base64 nor a URL. Files are not read by path');
  return Buffer.from(base64, 'base64');
}

/** Says which image a problem is with. */
const about = <Result>(param: string, index: number, task: () => Promise<Result>) =>
  task().catch((error) => {
    throw error instanceof ImageProblem ? invalid(param, `image ${index + 1} ${error.message}`) : error;
  });

/** Turns the images that a request names into checked ones, within the limits. */
export class ImageReader {
  private readonly downloads: ImageDownloads;
  /** By ID, what became of images with an alpha channel. Every turn of an episode sends them again. */
  private readonly filled = new LRUCache<string, { url?: string }>({
    maxSize: CACHE_BYTES,
    sizeCalculation: ({ url = '' }) => url.length + 256,
  });

  constructor(allowedHosts: string[]) {
    this.downloads = new ImageDownloads(allowedHosts);
  }

  /** `sources` are all of one request. Those that have been read before only count towards the limits. */
  async read(sources: ImageSource[], param: string, loan: Loan): Promise<Image[]> {
    if (sources.length > limits.images) {
      throw invalid(param, `has ${sources.length} images; the limit is ${limits.images}`);
    }
    const remote = [...sources.entries()].filter(([, source]) => isRemote(source));
    // Nothing is fetched for a request that has any URL to refuse.
    for (const [index, { url }] of remote) await about(param, index, async () => this.downloads.allowed(url));
    const fetched = (images: Image[]) => bytesOf(remote.map(([index]) => images[index] as Image));
    return loan.cover(mostBytesOf(remote.length), () => this.load(sources, remote, param), fetched);
  }

  private async load(sources: ImageSource[], remote: [number, ImageSource][], param: string): Promise<Image[]> {
    const total = { bytes: 0, pixels: 0 };
    const count = (bytes: number, pixels: number) => {
      total.bytes += bytes;
      total.pixels += pixels;
      for (const unit of ['bytes', 'pixels'] as const) {
        const limit = limits.allImages[unit];
        if (total[unit] > limit) throw invalid(param, `its images have more than the limit of ${limit} ${unit} in all`);
      }
    };

    const files = new Map<number, Buffer>();
    const queue = remote.values();
    const failure = new AbortController();
    const download = async () => {
      for (const [index, { url }] of queue) {
        const bytes = await about(param, index, () => this.downloads.fetch(url, failure.signal));
        count(bytes.length, 0);
        files.set(index, bytes);
      }
    };
    await Promise.all(Array.from({ length: DOWNLOADS_AT_ONCE }, download)).finally(() => failure.abort());

    // No pixel is decoded before all headers have passed.
    const finishers: (() => Promise<Image>)[] = [];
    for (const [index, source] of sources.entries()) {
      if (isRead(source)) {
        count(bytesIn(source), source.width * source.height);
        finishers.push(async () => source);
        continue;
      }
      const bytes = files.get(index) ?? (await about(param, index, async () => inlineBytes(source.url)));
      const header = await about(param, index, () => readHeader(bytes));
      count(files.has(index) ? 0 : bytes.length, header.width * header.height);
      finishers.push(() => about(param, index, () => this.finish(bytes, header)));
      await nextSlice();
    }

    // A file that is filled with white can grow.
    total.bytes = 0;
    const images: Image[] = [];
    for (const finish of finishers) {
      const image = await finish();
      count(bytesIn(image), 0);
      images.push(image);
    }
    return images;
  }

  private async finish(bytes: Buffer, { format, width, height, hasAlpha }: ImageHeader): Promise<Image> {
    const id = Buffer.from(await subtle.digest('SHA-256', bytes)).toString('hex');
    let filled = hasAlpha ? this.filled.get(id) : {};
    if (!filled) {
      const png = await onWhite(bytes);
      filled = { url: png && dataUrl('png', png) };
      this.filled.set(id, filled);
    }
    return { id, url: filled.url ?? dataUrl(format, bytes), width, height };
  }
}
