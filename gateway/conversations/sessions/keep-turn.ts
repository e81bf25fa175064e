// How a request in a session ends once its generation has, whether it came as messages or as IDs.
import { whenAborted } from '../../generation/caller.js';
import type { Generation } from '../../generation/generation.js';
import type { Store } from '../../resources/store/store.js';
import { markUndelivered, type RetryMarks } from './replay.js';
import { hungUp, isOutage, type RunningRequest } from './running-request.js';

export interface EndedTurn {
  /** The store's key for the session. */
  key: string;
  /** The exchange's. */
  id: string;
  retry: RetryMarks;
  running: RunningRequest;
  generation: Generation;
  replayed: boolean;
  commit(): Promise<void>;
  /** Stores what else the reply needs, once its turns are stored. */
  afterCommit?(): Promise<void>;
}

/** Stores the turns or the failure. A reply that may not reach its client is left for a retry. */
export async function keepTurn(store: Store, turn: EndedTurn): Promise<void> {
  const { running, generation } = turn;
  if (generation.state !== 'finished') return running.end(generation.error ?? hungUp);
  const undelivered = () => markUndelivered(store, turn.key, turn.retry, turn.id);
  try {
    await turn.commit();
    whenAborted(generation.caller.signal, undelivered);
    await turn.afterCommit?.();
  } catch (error) {
    if (isOutage(error)) undelivered();
    await running.end(error);
    throw error;
  }
  if (turn.replayed) await running.end();
  running.stop();
}
