/** Uploads weights as a client does. Each function takes an httpClient. */
import { createHash } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

export const UPLOADS = '/weights/uploads';

export const sha256 = (bytes) => createHash('sha256').update(bytes).digest('hex');

/** Resolves to the reply, whatever its status. */
export const putFile = (client, id, name, bytes, checksum = sha256(bytes)) =>
  client.call(`${UPLOADS}/${id}/${name}?sha256=${checksum}`, bytes, { method: 'PUT' });

/** Opens an upload, sends all of a folder's files at once, and returns its ID. */
export async function sendFolder(client, folder, lora_name) {
  const { id } = await client.ok(UPLOADS, { lora_name });
  const sent = readdirSync(folder).map((name) => putFile(client, id, name, readFileSync(join(folder, name))));
  const refused = (await Promise.all(sent)).find(({ status }) => status !== 200);
  if (refused) throw new Error(refused.text);
  return id;
}

/** Resolves to the commit's reply. */
export async function uploadFolder(client, folder, { lora_name, ...commit } = {}) {
  return client.call(`${UPLOADS}/${await sendFolder(client, folder, lora_name)}/commit`, commit);
}
