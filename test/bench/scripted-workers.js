/** Workers with no model behind them: every sequence gets one token at each tick, until its budget is spent. */
import { promisify } from 'node:util';
import { Server, ServerCredentials } from '@grpc/grpc-js';
import protobuf from 'protobufjs';
import { channelOptions, initialFleetState, v1, workerService } from '#proto/contract.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { describeModel } from '#worker/service/describe-model.js';
import { encodeUpdate } from '../support/columns.js';

const CONTEXT = 131_072;
const nextToken = () => 1000 + Math.floor(29_000 * Math.random());

async function listen(service, handlers) {
  const server = new Server(channelOptions);
  server.addService(service, handlers);
  const port = await promisify(server.bindAsync).call(server, '127.0.0.1:0', ServerCredentials.createInsecure());
  return `127.0.0.1:${port}`;
}

const answer = (reply) => (_, callback) => callback(null, reply);

const filled = (length, make) => Array.from({ length }, make);
const logprobs = (count) => filled(count, () => -10 * Math.random());
const tops = (count, best) =>
  best ? Array(count).fill({ tokenIds: filled(best, nextToken), logprobs: logprobs(best) }) : [];

/**
 * Speaks Tokenwire's contract, gathering unstreamed tokens as a real worker does, and resolves to its address. With
 * `entriesPerStep`, the sequences share that many tokens and alternatives a step; one named `bystander` still gets one.
 */
export async function startTokenwireWorker(folder, stepMs, { entriesPerStep } = {}) {
  const description = describeModel(folder, await readModelFacts(folder), { maxModelLen: CONTEXT }, []);
  const status = { instance: 'scripted', slots: 256, state: initialFleetState, device: 'cpu', heartbeatMs: 1000 };
  const running = new Map();
  let write;
  return listen(workerService, {
    describe: answer(description),
    getStatus: answer({ status }),
    flushCache: answer({}),
    abort(_, callback) {
      const finishReason = v1.FinishReason.FINISH_REASON_ABORT;
      write({ updates: [...running].map(([attempt, { sent }]) => ({ attempt, start: sent, finishReason })) });
      running.clear();
      callback(null, {});
    },
    generate(call) {
      write = (message) => call.write({ weightVersion: initialFleetState.weightVersion, ...message });
      call.on('data', ({ submissions, cancel }) => {
        const accepted = submissions.flatMap(({ sequences, promptIds, ...submission }) => {
          for (const { attempt, scoreFrom } of sequences) {
            running.set(attempt, {
              ...submission,
              sent: 0,
              gathered: [],
              scored: scoreFrom ?? Infinity,
              length: promptIds.length,
            });
          }
          return sequences.map(({ attempt }) => attempt);
        });
        if (accepted.length) write({ accepted, started: accepted });
        for (const attempt of cancel) running.delete(attempt);
      });
      const step = () => {
        const batch = [...running].slice(0, entriesPerStep ? 1025 : Infinity);
        const share = (entriesPerStep ?? 0) / Math.max(batch.length, 32);
        const updates = batch.flatMap(([attempt, sequence]) => {
          const update = advance(sequence, sequence.requestId === 'bystander' ? 0 : share, entriesPerStep);
          if (update?.finishReason) running.delete(attempt);
          return update ? encodeUpdate({ attempt, ...update }, sequence.sampling) : [];
        });
        if (updates.length) write({ updates });
      };
      const timers = [setInterval(step, stepMs), setInterval(() => write({ status }), status.heartbeatMs)];
      call.on('cancelled', () => timers.forEach(clearInterval));
      write({ status });
    },
  });
}

/** One step's update, if there is one: a run of the prompt's scores, or the next tokens. */
function advance(sequence, share, scoredEntries) {
  const { sent, gathered, sampling, tokensPerUpdate, scored, length } = sequence;
  if (scored < length) {
    const count = Math.min(length - scored, Math.ceil(scoredEntries / (1 + sampling.promptLogprobs)));
    sequence.scored += count;
    const topLogprobs = tops(count, sampling.promptLogprobs);
    return { promptScores: { start: scored, logprobs: logprobs(count), ranks: Array(count).fill(1), topLogprobs } };
  }
  const left = sampling.maxTokens - sent;
  const count = Math.min(Math.max(Math.floor(share / (1 + sampling.logprobs)), 1), left - gathered.length);
  gathered.push(...filled(count, nextToken));
  if (sent > 0 && gathered.length < Math.min(tokensPerUpdate, left)) return undefined;
  const tokenIds = gathered.splice(0);
  sequence.sent += tokenIds.length;
  return {
    start: sent,
    tokenIds,
    ...(sampling.logprobs !== null && {
      logprobs: logprobs(tokenIds.length),
      topLogprobs: tops(tokenIds.length, sampling.logprobs),
    }),
    cachedTokens: sent === 0 ? 0 : undefined,
    finishReason: tokenIds.length === left ? v1.FinishReason.FINISH_REASON_LENGTH : undefined,
  };
}

/** Speaks SGLang's scheduler protocol for Shepherd. As SGLang does, it sends an unstreamed reply in one message. */
export async function startSglangWorker(folder, stepMs, protoFile) {
  const { vocabSize, eosTokenIds, modelType, architectures } = await readModelFacts(folder);
  const running = new Map();
  setInterval(() => {
    for (const [call, outputIds] of running) {
      const { requestId, stream, tokenized, samplingParams } = call.request;
      outputIds.push(nextToken());
      const counts = { promptTokens: tokenized.inputIds.length, completionTokens: outputIds.length };
      if (stream) call.write({ requestId, chunk: { tokenIds: outputIds.slice(-1), ...counts } });
      if (outputIds.length < samplingParams.maxNewTokens) continue;
      running.delete(call);
      call.write({ requestId, complete: { outputIds, finishReason: 'length', ...counts } });
      call.end();
    }
  }, stepMs);
  const paths = { modelPath: folder, tokenizerPath: folder, servedModelName: folder };
  const model = { vocabSize, eosTokenIds, modelType, architectures, isGeneration: true, maxContextLength: CONTEXT };
  return listen(await loadService(protoFile, 'SglangScheduler'), {
    Generate: (call) => running.set(call, []),
    Abort: answer({ success: true }),
    HealthCheck: answer({ healthy: true }),
    GetModelInfo: answer({ ...paths, ...model }),
    GetServerInfo: answer({ serverType: 'grpc' }),
    GetLoads: answer({}),
  });
}

async function loadService(protoFile, name) {
  const service = (await protobuf.load(protoFile)).resolveAll().lookupService(name);
  return Object.fromEntries(
    service.methodsArray.map((method) => [
      method.name,
      {
        path: `/${service.fullName.slice(1)}/${method.name}`,
        responseStream: method.responseStream,
        requestDeserialize: (bytes) => method.resolvedRequestType.decode(bytes),
        responseSerialize: (message) => Buffer.from(method.resolvedResponseType.encode(message).finish()),
      },
    ]),
  );
}
