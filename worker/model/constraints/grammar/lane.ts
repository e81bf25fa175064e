import { type GrammarThread, Interrupted } from './grammar-thread.js';
import type { GrammarSource } from './translate-grammar.js';

export interface CachedGrammar extends GrammarSource {
  id: number;
  key: string;
  /** Sequences that run under it or wait for it. */
  users: number;
  /** When the last of them left. */
  releasedAt: number;
  /** Undefined once it is evicted. */
  lane?: Lane;
  compiling?: Promise<void>;
}

export interface LaneOptions {
  startThread(): Promise<GrammarThread>;
  /** The highest `compileCost` of a grammar here. */
  mostCost: number;
  /** A thread with a larger heap is replaced once it is mostly kept for grammars that nobody uses. */
  mostHeapBytes: number;
}

/** A thread, the grammars that it has compiled and still holds, and how many it has compiled in all. */
interface Post {
  thread: GrammarThread;
  holds: Set<CachedGrammar>;
  compiled: number;
}

const heldBy = (post?: Post) => (post?.thread.alive ? post.holds : new Set<CachedGrammar>());

/**
 * Grammars of like cost, on two threads that take turns. A compiled grammar cannot leave its thread, and a thread that
 * compiles gives no masks. So one thread serves while the other compiles; that one then catches up on the grammars in
 * use, and takes over. Sequences follow it by replaying their output. No thread starts before it is needed.
 */
export class Lane {
  private serving?: Post;
  private standby?: Post;
  private lastTurn: Promise<unknown> = Promise.resolve();

  constructor(readonly options: LaneOptions) {}

  /** The thread that gives this grammar's masks, if it is compiled there. */
  threadFor(grammar: CachedGrammar): GrammarThread | undefined {
    return heldBy(this.serving).has(grammar) ? this.serving?.thread : undefined;
  }

  holds(grammar: CachedGrammar): boolean {
    return [this.serving, this.standby].some((post) => heldBy(post).has(grammar));
  }

  compile(grammar: CachedGrammar): Promise<void> {
    return this.inTurn(async () => {
      if (grammar.users > 0 && grammar.lane === this && !this.threadFor(grammar)) await this.takeOver(grammar);
    });
  }

  drop(grammar: CachedGrammar): void {
    for (const post of [this.serving, this.standby]) if (post?.holds.delete(grammar)) post.thread.release(grammar.id);
  }

  /** Gives back the memory of grammars that nobody has used since `since`, and the threads too unless they `stay`. */
  tidy(since: number, stay: boolean): Promise<void> {
    return this.inTurn(async () => {
      const posts = [this.serving, this.standby];
      if (!stay && posts.every((post) => countUsed(post, since) === 0)) return this.close();
      if (this.isBloated(this.serving, since)) await this.takeOver();
      if (this.isBloated(this.standby, since)) await this.standby?.thread.end();
    });
  }

  async close(): Promise<void> {
    const posts = [this.serving, this.standby];
    this.serving = this.standby = undefined;
    await Promise.all(posts.map((post) => post?.thread.end()));
  }

  private inTurn(task: () => Promise<void>): Promise<void> {
    const turn = this.lastTurn.then(task);
    this.lastTurn = turn.catch(() => {});
    return turn;
  }

  private async takeOver(grammar?: CachedGrammar): Promise<void> {
    if (this.isBloated(this.standby, Infinity)) await this.standby?.thread.end();
    if (!this.standby?.thread.alive) {
      this.standby = { thread: await this.options.startThread(), holds: new Set(), compiled: 0 };
    }
    const post = this.standby;
    if (grammar) await this.add(post, grammar);
    for (let lacking = this.lackedBy(post); lacking; lacking = this.lackedBy(post)) {
      const old = lacking;
      await this.add(post, old).catch(() => {
        // This is no fault of the new grammar. The old one's own users will ask for it again.
        this.drop(old);
        throw new Interrupted();
      });
    }
    [this.serving, this.standby] = [post, this.serving];
  }

  private async add(post: Post, grammar: CachedGrammar): Promise<void> {
    const { id, kind, source, compact } = grammar;
    if (post.holds.has(grammar)) return;
    await post.thread.call(id, 'compile', id, { kind, source, compact }, this.options.mostCost);
    post.compiled++;
    if (grammar.lane === this) post.holds.add(grammar);
    else post.thread.release(id);
  }

  /** A grammar whose sequences would have to wait if this thread took over. */
  private lackedBy({ holds }: Post): CachedGrammar | undefined {
    return [...heldBy(this.serving)].find((grammar) => grammar.users > 0 && !holds.has(grammar));
  }

  /** Only a new thread has a smaller heap. It compiles at most half of what the old one did, which bounds the waste. */
  private isBloated(post: Post | undefined, since: number): boolean {
    if (!post?.thread.alive || post.thread.heapBytes <= this.options.mostHeapBytes) return false;
    return post.compiled >= 2 * countUsed(post, since);
  }
}

function countUsed(post: Post | undefined, since: number): number {
  return [...heldBy(post)].filter(({ users, releasedAt }) => users > 0 || releasedAt > since).length;
}
