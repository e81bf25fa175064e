/** The gateway's memory while it exports sessions whose leaves repeat much, under a heap of 512 MB. */
import { httpClient } from '../support/http-client.js';
import { playDeep, playWide } from '../support/wide-sessions.js';
import { beside, startScripted, timedCall } from './bystander.js';

const wide = (turns) => async (client) => {
  // A request's prompt tokens times `n` have a limit, so a larger export takes more requests.
  for (let turn = 0; turn < turns; turn++) await playWide(client, 's', { promptTokens: 16_000, n: 1024 });
};

/** An export grows with the square of a session's depth, so the second of each pair is ten times the first. */
const SESSIONS = {
  'a prompt of 16,000 tokens with n of 1,024': wide(1),
  'ten such turns': wide(10),
  '200 turns with n of 8': (client) => playDeep(client, 's', { turns: 200, n: 8 }),
  '632 such turns': (client) => playDeep(client, 's', { turns: 632, n: 8 }),
};

export async function exportMemory({ model, rounds }, results) {
  process.env.NODE_OPTIONS = '--max-old-space-size=512';
  for (const [name, play] of Object.entries(SESSIONS)) {
    const server = await startScripted(model);
    await play(httpClient(server.url));
    for (let round = 0; round < rounds; round++) {
      await beside(server, results, `the export of ${name}`, () => timedCall(`${server.url}/sessions/s/trajectories`));
      await beside(server, results, `the listing of ${name}`, () => timedCall(`${server.url}/sessions/s`));
    }
    await server.stop();
  }
}
