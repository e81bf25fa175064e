/** Workers with no model behind them: every sequence gets one token at each tick, until its budget is spent. */
import { randomInt } from 'node:crypto';
import { promisify } from 'node:util';
import { Server, ServerCredentials } from '@grpc/grpc-js';
import protobuf from 'protobufjs';
import { channelOptions, initialFleetState, v1, workerService } from '#proto/contract.js';
import { readModelFacts } from '#worker/hub/model-facts.js';
import { describeModel } from '#worker/service/describe-model.js';

const CONTEXT = 131_072;
const nextToken = () => randomInt(1000, 30_000);

async function listen(service, handlers) {
  const server = new Server(channelOptions);
  server.addService(service, handlers);
  const port = await promisify(server.bindAsync).call(server, '127.0.0.1:0', ServerCredentials.createInsecure());
  return `127.0.0.1:${port}`;
}

const answer = (reply) => (_, callback) => callback(null, reply);

/** Speaks Tokenwire's contract, gathering unstreamed tokens as a real worker does, and resolves to its address. */
export async function startTokenwireWorker(folder, stepMs) {
  const description = describeModel(folder, await readModelFacts(folder), { maxModelLen: CONTEXT }, []);
  const status = { instance: 'scripted', slots: 256, state: initialFleetState, device: 'cpu', heartbeatMs: 1000 };
  return listen(workerService, {
    describe: answer(description),
    getStatus: answer({ status }),
    generate(call) {
      const running = new Map();
      const write = (message) => call.write({ weightVersion: initialFleetState.weightVersion, ...message });
      call.on('data', ({ submissions, cancel }) => {
        const accepted = submissions.flatMap(({ sequences, sampling, tokensPerUpdate }) => {
          for (const { attempt } of sequences) {
            running.set(attempt, { sent: 0, gathered: [], budget: sampling.maxTokens, tokensPerUpdate });
          }
          return sequences.map(({ attempt }) => attempt);
        });
        if (accepted.length) write({ accepted, started: accepted });
        for (const attempt of cancel) running.delete(attempt);
      });
      const step = () => {
        const updates = [...running].flatMap(([attempt, sequence]) => {
          const { sent, gathered, budget, tokensPerUpdate } = sequence;
          gathered.push(nextToken());
          if (sent > 0 && gathered.length < Math.min(tokensPerUpdate, budget - sent)) return [];
          sequence.sent += gathered.length;
          const update = { attempt, start: sent, tokenIds: gathered.splice(0) };
          if (update.start === 0) update.cachedTokens = 0;
          if (sequence.sent < budget) return update;
          running.delete(attempt);
          return { ...update, finishReason: v1.FinishReason.FINISH_REASON_LENGTH };
        });
        if (updates.length) write({ updates });
      };
      const timers = [setInterval(step, stepMs), setInterval(() => write({ status }), status.heartbeatMs)];
      call.on('cancelled', () => timers.forEach(clearInterval));
      write({ status });
    },
  });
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
