/** A real gateway in this process, in front of a mock worker that says what the test tells it to. */
import { join } from 'node:path';
import { pino } from 'pino';
import { Tokenizer } from 'tokenizers';
import { startGateway } from '#gateway/gateway.js';
import { v1 } from '#proto/contract.js';
import { httpClient } from './http-client.js';
import { startMockWorker } from './mock-worker.js';
import { tinyCheckpoint } from './tiny-checkpoint.js';

export const EOS = 2;
export const { FINISH_REASON_LENGTH: LENGTH, FINISH_REASON_ABORT: ABORT } = v1.FinishReason;

/** One token for each byte, in either style of tiny tokenizer. */
export const byteIds = (text) => [...Buffer.from(text)].map((byte) => byte + 3);

/** The mock's logprob for a position. It is exact in float32, and differs from one position to the next. */
export const logprobAt = (position) => -(position + 1) / 8;

/** The mock's alternatives: the tokens "a", "b" and so on, less likely at each later position. */
const alternativesAt = (position, count) => {
  const ranks = Array.from({ length: count }, (_, rank) => rank);
  return { tokenIds: ranks.map((rank) => byteIds('a')[0] + rank), logprobs: ranks.map((rank) => -position - rank - 1) };
};

/** A mock's script that scores the prompt if asked, and sends `ids` in groups of the given sizes, taken in turn. */
export function saying(ids, { groups = [1], finishReason = LENGTH, versionAt } = {}) {
  return async ({ submission: { promptIds, sampling }, sequence, send }) => {
    const range = (start, end) => Array.from({ length: end - start }, (_, offset) => start + offset);
    const tops = (positions, count) => (count ? positions.map((position) => alternativesAt(position, count)) : []);
    if (sequence.scoreFrom !== null) {
      const scored = range(sequence.scoreFrom, promptIds.length);
      const topLogprobs = tops(scored, sampling.promptLogprobs);
      send({
        promptScores: { start: sequence.scoreFrom, logprobs: scored.map(logprobAt), ranks: scored, topLogprobs },
      });
    }
    const output = (typeof ids === 'function' ? ids(sequence.choiceIndex) : ids).slice(0, sampling.maxTokens);
    for (let start = 0, turn = 0; start < output.length; turn++) {
      const end = Math.min(output.length, start + groups[turn % groups.length]);
      const positions = sampling.logprobs === null ? [] : range(start, end);
      const topLogprobs = tops(positions, sampling.logprobs);
      send({
        tokenIds: output.slice(start, end),
        logprobs: positions.map(logprobAt),
        topLogprobs,
        weightVersion: versionAt?.(start),
      });
      start = end;
      await new Promise(setImmediate);
    }
    send({ finishReason });
  };
}

/**
 * The result is an httpClient with the `worker`, the reference tokenizer's `encode` and `decode`, `say(ids, options)`
 * to set what the worker says, `play(script)` for any other script, and `another()` for a second gateway.
 */
export async function scriptedGateway(
  t,
  { checkpoint, describe, refuse, logger = pino({ level: 'error' }), ...options } = {},
) {
  const folder = tinyCheckpoint(checkpoint);
  let script = saying([EOS]);
  const worker = await startMockWorker({ folder, describe, refuse, script: (call) => script(call) });
  const gateways = [];
  t.teardown(async () => {
    await Promise.all(gateways.map((gateway) => gateway.close()));
    worker.close();
  });
  const another = async () => {
    const gateway = await startGateway({ port: 0, worker: [worker.address], ...options }, logger);
    gateways.push(gateway);
    await gateway.modelLoaded;
    return { ...httpClient(`http://127.0.0.1:${gateway.port}`), close: gateway.close };
  };
  const tokenizer = Tokenizer.fromFile(join(folder, 'tokenizer.json'));
  const play = (next) => {
    script = next;
  };
  return {
    ...(await another()),
    another,
    worker,
    play,
    say: (ids, settings) => play(saying(ids, settings)),
    encode: async (text, addSpecialTokens = false) =>
      (await tokenizer.encode(text, null, { addSpecialTokens })).getIds(),
    decode: (ids, skipSpecialTokens = false) => tokenizer.decode(ids, skipSpecialTokens),
    lastSubmission: () => worker.submissions.at(-1),
  };
}
