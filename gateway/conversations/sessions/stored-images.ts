// A record keeps each image once, however many of its turns and messages have it.
import type { Image } from '../../ground/image.js';
import type { AppendOptions, Store } from '../../resources/store/store.js';

const listOf = (id: string) => `image:${id}`;

/** Those of the images that the record lacks, each once. */
export async function unstoredImages(store: Store, key: string, images: Image[], empty = false): Promise<Image[]> {
  const [stored = []] = empty || images.length === 0 ? [] : await store.read(key, ['images']);
  const lacking = new Map(images.map((image) => [image.id, image]));
  for (const id of stored) lacking.delete(id);
  return [...lacking.values()];
}

/** One write for each, which does nothing if another request has stored that image meanwhile. */
export async function storeImages(store: Store, key: string, images: Image[], options: AppendOptions): Promise<void> {
  for (const { id, width, height, url } of images) {
    const items = new Map([['images', id]]).set(listOf(id), JSON.stringify({ id, width, height, url } satisfies Image));
    await store.append(key, items, { ...options, unless: listOf(id) });
  }
}

/** The JSON of each image, by its ID. Undefined if the record has gone. They are large, and so read one at a time. */
export async function readImages(store: Store, key: string, ids: string[]): Promise<Map<string, string> | undefined> {
  const images = new Map<string, string>();
  for (const id of new Set(ids)) {
    const [[json] = []] = await store.read(key, [listOf(id)]);
    if (json === undefined) return undefined;
    images.set(id, json);
  }
  return images;
}
