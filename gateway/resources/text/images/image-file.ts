// What an image's bytes hold. libvips reads them, off the event loop.
import { limits } from '../../../ground/limits.js';

/** Its message goes on from "image 2 ...". */
export class ImageProblem extends Error {}

export interface ImageHeader {
  format: string;
  width: number;
  height: number;
  hasAlpha: boolean;
}

/** The formats that both engines read, by libvips' names. No other decoder ever sees a client's bytes. */
const LOADERS = ['Png', 'Jpeg', 'Webp', 'Nsgif'].map((format) => `VipsForeignLoad${format}Buffer`);

let library: ReturnType<typeof load> | undefined;

async function load() {
  const { default: sharp } = await import('sharp');
  sharp.block({ operation: ['VipsForeignLoad'] });
  sharp.unblock({ operation: LOADERS });
  sharp.cache(false);
  return sharp;
}

/** A gateway that meets no image never loads the library. Engines ignore colour profiles, and so does this. */
async function open(bytes: Buffer) {
  library ??= load();
  return (await library)(bytes, { limitInputPixels: false, ignoreIcc: true, autoOrient: true, failOn: 'error' });
}

const damaged = () => Promise.reject(new ImageProblem('is damaged, or is not a PNG, JPEG, WebP or GIF file'));

/** Decodes no pixel. */
export async function readHeader(bytes: Buffer): Promise<ImageHeader> {
  if (bytes.length === 0) throw new ImageProblem('is empty');
  if (bytes.length > limits.imageBytes) {
    throw new ImageProblem(`has ${bytes.length} bytes; the limit is ${limits.imageBytes}`);
  }
  const { format, autoOrient, hasAlpha } = await (await open(bytes)).metadata().catch(damaged);
  const { width, height } = autoOrient;
  if (width * height > limits.imagePixels) {
    throw new ImageProblem(`has ${width} × ${height} pixels; the limit is ${limits.imagePixels}`);
  }
  return { format, width, height, hasAlpha };
}

/**
 * A PNG of the image on white, or undefined if nothing in it is transparent. vLLM, SGLang and transformers each fill
 * transparent pixels in another way, so a trainer would not see what its policy saw.
 */
export async function onWhite(bytes: Buffer): Promise<Buffer | undefined> {
  const alpha = await (await open(bytes)).extractChannel('alpha').raw().toBuffer().catch(damaged);
  if (alpha.equals(Buffer.alloc(alpha.length, 255))) return undefined;
  return (await open(bytes)).flatten({ background: 'white' }).png().toBuffer().catch(damaged);
}
