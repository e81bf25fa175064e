// `node test/bench/drift.js [SESSIONS]`: how often the default model's rollouts would drift without sessions.
import { httpClient } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { countDrift, playSession, startsWith } from '../support/session-agent.js';
import { HERMES_TEMPLATE } from '../support/templates.js';

const template = HERMES_TEMPLATE.replaceAll('think>', 'thought>');
const server = await startServe(['--chat-template', template, '--max-model-len', 1024, '--max-num-seqs', 128]);
const sessions = await Promise.all(
  Array.from({ length: Number(process.argv[2] ?? 100) }, (_, index) => playSession(server.url, index)),
);
const later = sessions.flatMap(({ turns }) => turns.slice(1));
const exactTurns = later.filter((turn) => startsWith(turn.prompt_token_ids, turn.parent.through)).length;
console.log(JSON.stringify({ exactTurns, ...(await countDrift(httpClient(server.url), sessions)) }));
await server.stop();
