/** A scripted worker: a real gRPC server on loopback that emits chosen token IDs in chosen groups. */
import { randomUUID } from 'node:crypto';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { Server, ServerCredentials } from '@grpc/grpc-js';
import {
  CONTRACT_VERSION,
  channelOptions,
  compareFleetStates,
  initialFleetState,
  v1,
  workerService,
} from '#proto/contract.js';
import { encodeUpdate } from './columns.js';
import { tinyCheckpoint } from './tiny-checkpoint.js';

const FILES = [
  'tokenizer.json',
  'tokenizer_config.json',
  'special_tokens_map.json',
  'chat_template.jinja',
  'generation_config.json',
];
const HEARTBEAT_MS = 50;
const { FINISH_REASON_ABORT, FINISH_REASON_ERROR, FINISH_REASON_LENGTH } = v1.FinishReason;

function describeFolder(folder) {
  const read = (name) => readFileSync(join(folder, name), 'utf8');
  const files = Object.fromEntries(
    FILES.filter((name) => existsSync(join(folder, name))).map((name) => [name, read(name)]),
  );
  const config = JSON.parse(read('config.json'));
  const generationConfig = JSON.parse(files['generation_config.json'] ?? '{}');
  return {
    model: folder,
    contractVersion: CONTRACT_VERSION,
    fingerprint: 'mock',
    hasCheckpointDir: true,
    vocabSize: config.vocab_size,
    maxModelLen: config.max_position_embeddings,
    eosTokenIds: [...new Set([config.eos_token_id ?? [], generationConfig.eos_token_id ?? []].flat())],
    modelType: config.model_type,
    architectures: config.architectures,
    files,
  };
}

/**
 * Calls `script({submission, sequence, send, signal})` for each sequence. `send(update)` emits one SequenceUpdate, with
 * its columns as lists, `attempt` and `start` filled in, and an optional `weightVersion`; `signal` aborts when the attempt is over.
 * `refuse(submission)` may return a SequenceError to turn a submission away, and `queue(submission)` true to leave it
 * unstarted. `stage(digest)`, `apply(state)` and `prepareWake()` may delay or fail those calls. `describe` overrides the
 * description.
 *
 * The result lists `submissions`, `cancelled` attempts and control `calls` as received. `report(fields)` changes the
 * status, setting `silent` stops all messages, and `close()` is a crash.
 */
export async function startMockWorker({
  folder = tinyCheckpoint(),
  describe,
  script = ({ send }) => send({ finishReason: FINISH_REASON_LENGTH }),
  refuse,
  queue,
  stage,
  apply,
  prepareWake,
  port = 0,
  credentials = ServerCredentials.createInsecure(),
  serverOptions,
} = {}) {
  const description = { ...describeFolder(folder), ...describe };
  const streams = new Set();
  const live = new Set();
  const fields = {
    instance: randomUUID(),
    slots: 16,
    mostSequences: Infinity,
    mostQueuedTokens: Infinity,
    state: initialFleetState,
    device: 'mock',
    heartbeatMs: HEARTBEAT_MS,
  };
  const status = () => ({ running: live.size, ...fields });
  const write = (stream, message) => worker.silent || stream.write(message);
  const report = (changes) => {
    Object.assign(fields, changes);
    for (const stream of streams) write(stream, { status: status() });
  };

  function open(stream, submission, sequence) {
    const { attempt } = sequence;
    const controller = new AbortController();
    let start = sequence.outputIds.length;
    const end = () => live.delete(entry) && controller.abort();
    const send = ({ weightVersion = fields.state.weightVersion, ...update }) => {
      if (!live.has(entry)) return;
      const finishReason = update.error ? FINISH_REASON_ERROR : update.finishReason;
      write(stream, {
        weightVersion,
        updates: [encodeUpdate({ attempt, start, ...update, finishReason }, submission.sampling)],
      });
      start += update.tokenIds?.length ?? 0;
      if (finishReason) end();
    };
    const entry = { stream, submission, sequence, send, end, signal: controller.signal };
    live.add(entry);
    return entry;
  }

  function submit(stream, submission) {
    worker.submissions.push(submission);
    const entries = submission.sequences.map((sequence) => open(stream, submission, sequence));
    const attempts = submission.sequences.map(({ attempt }) => attempt);
    const error = refuse?.(submission);
    const queued = queue?.(submission);
    if (!error) write(stream, { accepted: attempts, started: queued ? [] : attempts });
    for (const entry of entries) {
      if (error) entry.send({ error });
      else if (!queued) void play(entry);
    }
  }

  async function play({ submission, sequence, send, signal }) {
    try {
      await script({ submission, sequence, send, signal });
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  }

  function abort(matches) {
    const entries = [...live].filter(({ submission }) => matches(submission.requestId));
    for (const { send } of entries) send({ finishReason: FINISH_REASON_ABORT });
    return entries.length;
  }

  const unary = {
    describe: () => description,
    getStatus: () => ({ status: status() }),
    abort: ({ all, requestIds }) => ({ aborted: abort((id) => all || requestIds.includes(id)) }),
    flushCache: () => ({}),
    prepareWake: async () => ({ ...(await prepareWake?.()) }),
    stageWeights: async ({ checkpointDigest }) => ({ ...(await stage?.(checkpointDigest)) }),
    applyState: async ({ state }) => {
      await apply?.(state);
      if (compareFleetStates(state, fields.state) > 0) {
        if (state.pause === v1.PauseMode.PAUSE_MODE_ABORT && state.pause !== fields.state.pause) abort(() => true);
        report({ state });
      }
      return { status: status() };
    },
  };
  const handlers = Object.entries(unary).map(([method, handle]) => [
    method,
    async ({ request }, reply) => {
      worker.calls.push({ method, request });
      try {
        reply(null, await handle(request));
      } catch (error) {
        reply(error);
      }
    },
  ]);

  const server = new Server({ ...channelOptions, ...serverOptions });
  server.addService(workerService, {
    ...Object.fromEntries(handlers),
    generate(stream) {
      const end = (matches) =>
        [...live].filter((entry) => entry.stream === stream && matches(entry)).map((e) => e.end());
      streams.add(stream);
      write(stream, { status: status() });
      stream.on('data', ({ submissions, cancel }) => {
        for (const submission of submissions) submit(stream, submission);
        worker.cancelled.push(...cancel);
        end(({ sequence }) => cancel.includes(sequence.attempt));
      });
      stream.on('cancelled', () => streams.delete(stream) && end(() => true));
    },
  });
  const boundPort = await promisify(server.bindAsync.bind(server))(`127.0.0.1:${port}`, credentials);
  const heartbeat = setInterval(report, HEARTBEAT_MS).unref();
  const worker = {
    address: `127.0.0.1:${boundPort}`,
    port: boundPort,
    submissions: [],
    cancelled: [],
    calls: [],
    silent: false,
    status,
    report,
    close() {
      clearInterval(heartbeat);
      for (const { end } of live) end();
      server.forceShutdown();
    },
  };
  return worker;
}
