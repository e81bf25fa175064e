// Reads sessions out of the store for a download, with a bound on how much of them is in memory.
import { LazyList, RawJson, takeChunk } from '../../ground/json/stringify.js';
import { Room } from '../../ground/room.js';
import { nextSlice } from '../../ground/time-slices.js';
import { MIB } from '../../resources/store/limits.js';
import type { Store } from '../../resources/store/store.js';
import type { TextThreads } from '../../resources/text/threads.js';
import { listTrajectories, listTurns } from './export.js';
import { sessionKey } from './session-format.js';
import { readState, type SessionState } from './session-state.js';
import { readImages } from './stored-images.js';
import { summaryOf } from './summary.js';
import type { ExchangeText, exchangeTexts } from './turn-texts.js';

const forms = { turns: listTurns, trajectories: listTrajectories };

export type Form = keyof typeof forms;

export interface Download {
  /** A line of JSON for each session. */
  chunks: AsyncGenerator<string>;
  /** Tells the store whether the client has the sessions that `chunks` gave. Never rejects. */
  setExported(exported: boolean): Promise<void>;
}

/** A download reads this many small sessions at once. Larger ones are read a part of that size at a time. */
const SMALL = { count: 8, bytes: MIB };
/** How much of larger sessions all of a gateway's downloads may hold, as stored. As text it is more. Others wait. */
const LARGE_BYTES = 48 * MIB;
const CHUNK_LENGTH = 128 * 1024;
const MARKS_AT_ONCE = 256;

/** A session's ID, and its stamp when it was read. */
type Receipt = [id: string, stamp: string];

interface Loaded {
  id: string;
  state: SessionState;
  exchanges: ExchangeText[];
  /** The JSON of each image that they have. */
  images: string[];
}

export class Downloads {
  private readonly onThread;
  private readonly room = new Room(LARGE_BYTES);

  constructor(
    private readonly store: Store,
    threads: TextThreads,
  ) {
    const url = new URL('./turn-texts.js', import.meta.url);
    this.onThread = threads.tasksOf<{ exchangeTexts: typeof exchangeTexts }>(url);
  }

  one(id: string, form: Form, absent: () => Error): Download {
    return this.download(this.session(id, form, absent), form);
  }

  all(pages: AsyncIterable<string[]> | string[][]): Download {
    return this.download(this.sessions(pages), 'trajectories');
  }

  private download(sessions: AsyncIterable<Loaded>, form: Form): Download {
    const receipts: Receipt[] = [];
    async function* chunks() {
      for await (const { id, state, exchanges, images } of sessions) {
        const files = images.length > 0 ? new LazyList(images, (json) => new RawJson(json)) : undefined;
        const summary = { ...summaryOf(id, state), images: files };
        const pieces = forms[form](summary, exchanges)[Symbol.iterator]();
        let chunk = takeChunk(pieces, CHUNK_LENGTH);
        for (; chunk.length >= CHUNK_LENGTH; chunk = takeChunk(pieces, CHUNK_LENGTH)) {
          yield chunk;
          await nextSlice();
        }
        yield `${chunk}\n`;
        // A request that is under way needs its session.
        if (state.stamp !== undefined && state.running.length === 0) receipts.push([id, state.stamp]);
      }
    }
    return { chunks: chunks(), setExported: this.marker(receipts) };
  }

  private marker(receipts: Receipt[]): Download['setExported'] {
    return async (exported) => {
      for (let start = 0; start < receipts.length; start += MARKS_AT_ONCE) {
        const batch = receipts.slice(start, start + MARKS_AT_ONCE);
        await Promise.allSettled(batch.map(([id, stamp]) => this.store.setExported(sessionKey(id), stamp, exported)));
      }
    };
  }

  private async *sessions(pages: AsyncIterable<string[]> | string[][]): AsyncGenerator<Loaded> {
    const loadIfSmall = async (id: string) => {
      const state = await readState(this.store, sessionKey(id));
      return (state && state.bytes <= SMALL.bytes && (await this.load(id, state, 'trajectories'))) || id;
    };
    for await (const ids of pages) {
      while (ids.length > 0) {
        for (const each of await Promise.all(ids.splice(0, SMALL.count).map(loadIfSmall))) {
          if (typeof each === 'string') yield* this.session(each, 'trajectories');
          else yield each;
        }
      }
    }
  }

  private async *session(id: string, form: Form, absent?: () => Error): AsyncGenerator<Loaded> {
    for (;;) {
      const state = await readState(this.store, sessionKey(id));
      if (!state && absent) throw absent();
      if (!state) return;
      const held = state.bytes > SMALL.bytes ? state.bytes : 0;
      if (held > 0 && !this.room.takeNow(held)) await this.room.takeLater(held);
      try {
        const loaded = await this.load(id, state, form);
        if (loaded) return yield loaded;
      } finally {
        this.room.giveBack(held);
      }
    }
  }

  /** Undefined if the session has been deleted or evicted since its state was read. */
  private async load(id: string, state: SessionState, form: Form): Promise<Loaded | undefined> {
    const names = state.exchanges.map((each) => `exchange:${each}`);
    const part = Math.ceil((names.length * SMALL.bytes) / state.bytes);
    const parts: ExchangeText[][] = [];
    for (let start = 0; start < names.length; start += part) {
      const lists = await this.store.read(sessionKey(id), names.slice(start, start + part));
      if (lists.some((list) => list.length === 0)) return undefined;
      parts.push(await this.onThread('exchangeTexts', { exchanges: lists.flat(), messages: form === 'turns' }));
    }
    const exchanges = parts.flat();
    const shown = exchanges.flatMap(({ images = [] }) => images.map((image) => image.id));
    const images = await readImages(this.store, sessionKey(id), shown);
    return images && { id, state, exchanges, images: [...images.values()] };
  }
}
