// A crash does not say which sequence caused it. So every job that was running gets a strike, and getting on with its
// output clears them. A job with several strikes is a suspect, which the pool keeps apart from other suspects: the one
// that goes on crashing workers then runs out of retries alone.
import { createHash } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { v1 } from '../../../proto/contract.js';
import type { Job } from './job.js';

const SUSPECT_STRIKES = 2;
const FREE_UNSTARTED_CRASHES = 5;
const FIRST_PROOF_TOKENS = 8;
const BAN_MS = 10 * 60_000;

export class CrashRecord {
  strikes = 0;
  private unstarted = 0;
  /** How many tokens one attempt must deliver to clear the strikes. Doubling it bounds the crashes of any one job. */
  private proof = FIRST_PROOF_TOKENS / 2;

  get suspect(): boolean {
    return this.strikes >= SUSPECT_STRIKES;
  }

  /** A worker can die before it has said what it started, so even a job that never starts is not spared for ever. */
  charge(started: boolean): void {
    if (!started && ++this.unstarted <= FREE_UNSTARTED_CRASHES) return;
    this.strikes++;
    this.proof *= 2;
  }

  /** Takes the number of tokens that an attempt has delivered so far. */
  progress(tokens: number): void {
    if (tokens < this.proof) return;
    this.strikes = 0;
    this.unstarted = 0;
  }
}

/** Requests that ran out of retries. Clients retry blindly, and each retry would cost the same crashes again. */
export class BanList {
  private readonly digests = new LRUCache<string, true>({ max: 1024, ttl: BAN_MS, ttlAutopurge: true });

  add(job: Pick<Job, 'submission'>): void {
    this.digests.set(digest(job), true);
  }

  has(job: Pick<Job, 'submission'>): boolean {
    return this.digests.size > 0 && this.digests.has(digest(job));
  }
}

/** Leaves out what differs from one retry to the next. */
function digest({ submission }: Pick<Job, 'submission'>): string {
  const sampling = { ...submission.sampling, seed: undefined, seedDrawn: undefined };
  const incidental = { requestId: '', abortId: '', traceparent: '', tracestate: '', tokensPerUpdate: 0 };
  const bytes = v1.Submission.encode({ ...submission, sampling, ...incidental });
  return createHash('sha256').update(bytes.finish()).digest('base64');
}
