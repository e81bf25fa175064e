import { nextSlice } from '../../ground/time-slices.js';
import type { Store } from '../../resources/store/store.js';
import { sessionId, sessionKey } from '../sessions/session-format.js';
import { type Card, readCards } from './cards.js';

/** How many sessions are skimmed at a time. Redis serves nobody else meanwhile. */
const PAGE = 250;

/**
 * A gateway's copy of the cards of the sessions under a prefix. It is read once, and then follows the store's changes.
 * It is only a cache: whatever must hold across gateways is decided in the store.
 */
export class Catalog {
  readonly cards = new Map<string, Card>();
  private cursor: string | undefined;
  private last: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly store: Store,
    private readonly prefix: string,
    private readonly changed?: (before: Card | undefined, after: Card | undefined) => void,
  ) {}

  /** Runs `use` once every earlier write shows in the cards. Such calls take turns, so the cards stand still for it. */
  current<Result>(use: () => Result | Promise<Result>): Promise<Result> {
    const result = this.last.then(() => this.catchUp()).then(use);
    this.last = result.catch(() => {});
    return result;
  }

  private async catchUp(): Promise<void> {
    const start = sessionKey(this.prefix);
    // The cursor is taken first, so that what is written during the reading is read again next time.
    const { cursor, keys } = await this.store.changes(this.cursor);
    const due = new Set(keys?.filter((key) => key.startsWith(start)) ?? [...this.cards.keys()].map(sessionKey));
    for (let page = keys ? [] : await this.store.keys(start, undefined, PAGE); page.length > 0; ) {
      for (const key of page) due.add(key);
      await nextSlice();
      page = await this.store.keys(start, page.at(-1), PAGE);
    }
    const all = [...due];
    for (let at = 0; at < all.length; at += PAGE) {
      if (at > 0) await nextSlice();
      await this.read(all.slice(at, at + PAGE));
    }
    this.cursor = cursor;
  }

  private async read(keys: string[]): Promise<void> {
    for (const [at, card] of (await readCards(this.store, keys)).entries()) {
      const id = sessionId(keys[at] as string);
      this.changed?.(this.cards.get(id), card);
      if (card) this.cards.set(id, card);
      else this.cards.delete(id);
    }
  }
}
