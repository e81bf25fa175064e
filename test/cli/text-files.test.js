// Text files as Windows and editors save them.
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { pemFile, readText } from '#cli/text-file.js';
import { readModelConfig } from '#worker/architectures/config.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { httpClient, user } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const utf16 = (text) => Buffer.from(`\ufeff${text}`, 'utf16le');
const model = () =>
  tinyCheckpoint({
    configStyle: 5,
    shards: 2,
    chatTemplate: '{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n',
  });
const textFiles = readdirSync(model()).filter((name) => !name.endsWith('.safetensors'));
const resave = (folder, name, change) =>
  writeFileSync(join(folder, name), change(readFileSync(join(folder, name), 'utf8')));

t.test('a folder with byte order marks and CRLF gives the clean prompt', async (t) => {
  const folder = model();
  for (const name of textFiles) resave(folder, name, (text) => `\ufeff${text.replaceAll('\n', '\r\n')}`);
  const server = await startServe(['--model', folder]);
  t.teardown(() => server.stop());
  const client = httpClient(server.url);
  const { tokens } = await client.ok('/tokenize', { messages: [user('Hello')] });
  t.equal((await client.ok('/detokenize', { tokens })).prompt, 'Hello\n');
});

t.test('a file in another encoding is named', async (t) => {
  for (const name of textFiles.filter((each) => !each.includes('index'))) {
    const folder = model();
    resave(folder, name, utf16);
    await t.rejects(readModelFacts(folder), { message: `${name} as UTF-8` }, name);
  }
  const file = join(temporaryFolder(), 'saved');
  for (const bytes of [utf16('-----BEGIN CERTIFICATE-----'), Buffer.from('café', 'latin1')]) {
    writeFileSync(file, bytes);
    for (const read of [readText, pemFile]) t.throws(() => read(file), /saved as UTF-8/);
  }
});

t.test("Python's Infinity, a comment and a last comma change nothing, but an infinite setting is named", async (t) => {
  const folder = model();
  const clean = readModelConfig(folder);
  resave(folder, 'config.json', (text) => text.replace(/\n}$/, ',\n // A note\n "clip": -Infinity, "loss": NaN,\n}'));
  t.same(readModelConfig(folder), clean);
  resave(folder, 'config.json', (text) => text.replace('5000', 'Infinity'));
  t.throws(() => readModelConfig(folder), /rope_theta/);
});
