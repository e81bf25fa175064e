import { AdapterShelf } from '../adapter-shelf.js';
import type { EngineClient } from './engine-client.js';
import type { EngineDialect } from './engine-dialect.js';

/**
 * Adapters in another engine, which must see the kept folders at the worker's own paths. Each version has its own name
 * there, so a request can neither meet another version nor share its prefixes.
 */
export function engineAdapters(client: EngineClient, { adapterRoutes }: EngineDialect, spare: number) {
  const load = async (digest: string, folder: string) => {
    const name = `tokenwire-${digest}`;
    await client.text(`${adapterRoutes}/load_lora_adapter`, { lora_name: name, lora_path: folder }).catch((error) => {
      // The engine may have outlived a worker.
      if (!/already/.test(error.message)) throw error;
    });
    return name;
  };
  // One that stays behind only takes memory.
  const free = (name: string) =>
    void client.text(`${adapterRoutes}/unload_lora_adapter`, { lora_name: name }).catch(() => {});
  return new AdapterShelf(load, free, spare);
}
