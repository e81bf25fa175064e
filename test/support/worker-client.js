/** Speaks the worker's gRPC contract directly, as a gateway would. */
import { promisify } from 'node:util';
import { credentials, Metadata, makeGenericClientConstructor } from '@grpc/grpc-js';
import { service as healthService } from 'grpc-health-check';
import { CONTRACT_KEY, CONTRACT_VERSION, channelOptions, workerService } from '#proto/contract.js';
import { decodeUpdate, foldColumns } from './columns.js';
import { until } from './processes.js';

/** A valid submission with one sequence, attempt 1, unless `fields` say otherwise. */
export function submission({ sampling, ...fields } = {}) {
  return {
    requestId: 'request',
    promptIds: [10, 11, 12],
    sequences: [{ attempt: 1 }],
    ...fields,
    sampling: { maxTokens: 4, temperature: 1, topP: 1, repetitionPenalty: 1, ...sampling },
  };
}

/**
 * Every call as a method that returns a promise, with `health(service)` and `generate()`. Any other stream of requests
 * is sent empty. `options` are the channel's, but for `contract` and `key`.
 */
export function workerClient(
  t,
  port,
  channelCredentials = credentials.createInsecure(),
  { contract = CONTRACT_VERSION, key, ...options } = {},
) {
  const metadata = new Metadata();
  if (contract) metadata.set(CONTRACT_KEY, String(contract));
  if (key) metadata.set('authorization', `Bearer ${key}`);
  const Client = makeGenericClientConstructor({ ...workerService, check: healthService.Check }, 'Worker');
  const client = new Client(`127.0.0.1:${port}`, channelCredentials, { ...channelOptions, ...options });
  t.teardown(() => client.close());
  const unary = (name) => (request) => promisify(client[name].bind(client))(request ?? {}, metadata);
  const method = ([name, { requestStream, responseStream }]) => {
    if (requestStream) return [name, () => client[name](metadata).end().toArray()];
    return [name, responseStream ? (request) => client[name](request ?? {}, metadata).toArray() : unary(name)];
  };
  return {
    ...Object.fromEntries(Object.entries(workerService).map(method)),
    health: async (service = '') => (await unary('check')({ service })).status,
    generate() {
      const stream = recordStream(client.generate(metadata));
      t.teardown(() => stream.call.cancel());
      return stream;
    },
  };
}

/** Keeps every message of a Generate call, and folds each attempt's updates. */
function recordStream(call) {
  const messages = [];
  const attempts = new Map();
  const attempt = (id) => {
    if (!attempts.has(id)) attempts.set(id, { updates: [], tokenIds: [], logprobs: [], finishReason: 0 });
    return attempts.get(id);
  };
  call.on('error', () => {});
  call.on('data', (message) => {
    messages.push(message);
    for (const id of message.accepted) attempt(id).accepted = true;
    for (const id of message.started) attempt(id).started = true;
    for (const update of message.updates) {
      const folded = attempt(update.attempt);
      folded.updates.push(decodeUpdate(update));
      folded.tokenIds.push(...update.tokenIds);
      foldColumns(folded, update);
      Object.assign(folded, { finishReason: update.finishReason, error: update.error });
    }
  });
  let lastAttempt = 1_000_000;
  const submit = (fields) => call.write({ submissions: [submission(fields)] });
  const finished = (id) => until(() => attempt(id).finishReason && attempt(id), { interval: 2 });
  return {
    call,
    messages,
    attempt,
    submit,
    finished,
    /** Runs one sequence under a fresh attempt number. */
    run({ sequence, ...fields } = {}) {
      submit({ ...fields, sequences: [{ attempt: ++lastAttempt, ...sequence }] });
      return finished(lastAttempt);
    },
    /** Resolves to the call's gRPC status, after its last message. */
    ended: Promise.all([
      new Promise((resolve) => call.on('status', resolve)),
      new Promise((resolve) => call.on('end', resolve).on('close', resolve)),
    ]).then(([status]) => status),
  };
}
