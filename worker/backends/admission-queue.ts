import type { v1 } from '../../proto/contract.js';
import type { Orders } from './backend.js';
import { Queue } from './queue.js';

interface Waiting {
  submission: v1.Submission;
  arrival: number;
  /** For a later turn of an episode, the arrival of its first. */
  episode?: number;
  outputIds: readonly number[];
}

/** Lower priority values go first, then earlier episodes, and then earlier arrivals. */
export function goesBefore(a: Waiting, b: Waiting): boolean {
  const older = (a.episode ?? a.arrival) - (b.episode ?? b.arrival);
  return (a.submission.priority - b.submission.priority || older || a.arrival - b.arrival) < 0;
}

/** The sequences that have yet to start here. Those that have begun elsewhere can be told from the rest. */
export class AdmissionQueue<Item extends Waiting> extends Queue<Item> {
  private readonly begun = new Queue<Item>(goesBefore);

  constructor() {
    super(goesBefore);
  }

  /** The first that the orders allow to start. */
  next({ admitting, finishing }: Pick<Orders, 'admitting' | 'finishing'>): Item | undefined {
    if (admitting) return this.first();
    return finishing ? this.begun.first() : undefined;
  }

  override add(item: Item): void {
    super.add(item);
    if (item.outputIds.length > 0) this.begun.add(item);
  }

  override delete(item: Item): void {
    super.delete(item);
    this.begun.delete(item);
  }
}
