import { limits } from './limits.js';

/** An image as a request names it: by a data URL, by base64 alone, or by an HTTP URL. */
export interface ImageSource {
  url: string;
}

/** An image that has been read and checked. Its `url` is a data URL. */
export interface Image extends ImageSource {
  /** The SHA-256 of the file that the client gave, in hexadecimal. */
  id: string;
  /** As it is shown, after any rotation that its EXIF data asks for. */
  width: number;
  height: number;
}

/** An image whose tokens lie from `start` up to `end`. */
export interface PlacedImage extends Image {
  start: number;
  end: number;
}

export const isRead = (image: ImageSource): image is Image => 'id' in image;

/** What this many images of one request can take as data URLs, and what some do. */
export const mostBytesOf = (count: number) =>
  Math.ceil((4 / 3) * Math.min(count * limits.imageBytes, limits.allImages.bytes));

export const bytesOf = (images: ImageSource[]) => images.reduce((sum, { url }) => sum + url.length, 0);
