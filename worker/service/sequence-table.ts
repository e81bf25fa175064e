import { EventEmitter } from 'node:events';
import { v1 } from '../../proto/contract.js';
import { adapterNamed, type Backend, type StepReport } from '../backends/backend.js';
import { Refusal } from '../ground/refusal.js';
import type { GatewayStream } from './gateway-stream.js';
import { RequestRecord, type SequenceObserver, type SequenceRecord } from './request-record.js';

export interface QueueLimits {
  /** Sequences beyond those that can run at once. */
  maxQueuedRequests: number;
  maxQueuedTokens: number;
}

interface Entry {
  stream: GatewayStream;
  /** The gateway's name for the sequence. The table's key is the process-wide one. */
  attempt: number;
  accepted: boolean;
  record: SequenceRecord;
}

type Reply = Pick<StepReport, 'accepted' | 'started' | 'updates' | 'weightVersion'>;

/**
 * Every gateway's sequences that have not ended. It bounds the backend's queue, and sends each report's parts to the
 * streams that they belong to. It emits `change` when the load may have fallen.
 */
export class SequenceTable extends EventEmitter<{ change: [] }> {
  /** Sequences that are running, as the backend last reported. */
  running = 0;
  private readonly entries = new Map<number, Entry>();
  private lastId = 0;
  private queuedTokens = 0;

  constructor(
    private readonly backend: Backend,
    private readonly limits: QueueLimits,
    private readonly observer: SequenceObserver,
  ) {
    super();
    this.setMaxListeners(0);
  }

  get size(): number {
    return this.entries.size;
  }

  /** Whether any sequence has output, be it from another worker. */
  get anyOutput(): boolean {
    for (const { record } of this.entries.values()) if (record.position > 0) return true;
    return false;
  }

  /** Queues all of a checked submission's sequences, or throws a `Refusal`. */
  submit(stream: GatewayStream, submission: v1.Submission): void {
    const request = new RequestRecord(submission, this.observer);
    const { maxQueuedRequests, maxQueuedTokens } = this.limits;
    expectRoom(submission.sequences.length, this.size, this.backend.slots + maxQueuedRequests, 'requests');
    expectRoom(request.queuedTokens, this.queuedTokens, maxQueuedTokens, 'tokens');
    this.queuedTokens += request.queuedTokens;
    for (const sequence of submission.sequences) {
      const { attempt, outputIds } = sequence;
      this.lastId = (this.lastId + 1) >>> 0;
      this.entries.set(this.lastId, { stream, attempt, accepted: false, record: request.sequence(outputIds.length) });
      stream.attempts.set(attempt, this.lastId);
      sequence.attempt = this.lastId;
    }
    this.backend.submit(submission);
  }

  /** Drops a stream's attempts without a further reply. */
  cancel(stream: GatewayStream, attempts: Iterable<number>): void {
    const ids = [...new Set(attempts)].flatMap((attempt) => stream.attempts.get(attempt) ?? []);
    if (ids.length === 0) return;
    for (const id of ids) this.remove(id);
    this.backend.cancel(ids);
    this.emit('change');
  }

  /** The process-wide attempts of the requests that match. */
  attempts(matches: (request: RequestRecord) => boolean): number[] {
    return [...this.entries].flatMap(([id, { record }]) => (matches(record.request) ? id : []));
  }

  /** Ends every sequence with an error, where its gateway last saw it. */
  evict(refusal: Refusal, weightVersion: string): void {
    const updates = [...this.entries].map(([id, { record }]) => ({
      attempt: id,
      start: record.position,
      ...refusal.ending,
    }));
    if (updates.length > 0) this.backend.cancel([...this.entries.keys()]);
    this.deliver({ accepted: [], started: [], updates, weightVersion, running: 0, queued: 0 });
  }

  /** Sends one message to each stream that the report concerns. Parts about cancelled sequences are dropped. */
  deliver(report: StepReport): void {
    const replies = new Map<GatewayStream, Reply>();
    const replyTo = ({ stream }: Entry): Reply => {
      let reply = replies.get(stream);
      if (!reply) {
        reply = { accepted: [], started: [], updates: [], weightVersion: report.weightVersion };
        replies.set(stream, reply);
      }
      return reply;
    };
    const accept = (entry?: Entry) => {
      if (!entry || entry.accepted) return;
      entry.accepted = true;
      replyTo(entry).accepted.push(entry.attempt);
    };

    for (const id of report.accepted) accept(this.entries.get(id));
    for (const id of report.started) {
      const entry = this.entries.get(id);
      if (!entry) continue;
      this.queuedTokens -= entry.record.start();
      replyTo(entry).started.push(entry.attempt);
    }
    for (const update of report.updates) {
      const id = update.attempt ?? 0;
      const entry = this.entries.get(id);
      if (!entry) continue;
      // A sequence may be aborted before the backend has accepted it, as while its grammar compiles.
      if (!update.error) accept(entry);
      entry.record.advance(update.tokenIds?.length ?? 0);
      update.attempt = entry.attempt;
      const { adapter } = entry.record.request;
      if (adapter) update.adapterVersion ||= adapterNamed(report.adapters, adapter)?.version;
      replyTo(entry).updates.push(update);
      if (update.finishReason) this.remove(id, update);
    }
    this.running = report.running;
    for (const [stream, reply] of replies) stream.send(reply);
    this.emit('change');
  }

  private remove(id: number, last?: v1.SequenceUpdate.$Properties): void {
    const { stream, attempt, record } = this.entries.get(id) as Entry;
    this.entries.delete(id);
    stream.attempts.delete(attempt);
    this.queuedTokens -= record.end(last);
  }
}

function expectRoom(wanted: number, used: number, limit: number, unit: 'requests' | 'tokens'): void {
  if (used + wanted <= limit) return;
  const flag = `--max-queued-${unit}`;
  if (wanted > limit) throw new Refusal(`This request alone is more than the worker's queue holds (${flag}).`);
  throw new Refusal(`The worker's queue is full (${flag}).`, '', v1.ErrorCode.ERROR_CODE_OVERLOADED);
}
