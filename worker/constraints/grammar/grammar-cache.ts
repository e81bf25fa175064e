import { createHash } from 'node:crypto';
import { GrammarThread, Interrupted, type ThreadOptions } from './grammar-thread.js';
import type { GrammarSource } from './translate-grammar.js';

export interface CachedGrammar extends GrammarSource {
  id: number;
  key: string;
  /** Sequences that run under it or wait for it. */
  users: number;
  compiling?: Promise<void>;
}

/** How many grammars that no sequence uses stay compiled. */
const MAX_IDLE = 64;

/**
 * Compiled grammars on two threads that take turns. A compiled grammar cannot leave its thread, and a thread that
 * compiles gives no masks. So one thread serves while the other compiles; that one then catches up on the grammars in
 * use, and takes over. Sequences follow it by replaying their output. No thread starts before it is needed.
 */
export class GrammarCache {
  /** Least recently used first. */
  private readonly grammars = new Map<string, CachedGrammar>();
  private serving?: GrammarThread;
  private standby?: GrammarThread;
  private lastTurn: Promise<unknown> = Promise.resolve();
  private lastId = 0;
  private closed = false;

  constructor(private readonly options: ThreadOptions) {}

  /** A number that no other grammar or matcher has. */
  nextId(): number {
    return ++this.lastId;
  }

  /** Keeps a grammar compiled until `release` has been called once for each user. */
  acquire({ kind, source, compact }: GrammarSource, users: number): CachedGrammar {
    const key = createHash('sha256').update(`${kind} ${compact} ${source}`).digest('hex');
    const grammar = this.grammars.get(key) ?? { id: this.nextId(), key, kind, source, compact, users: 0 };
    grammar.users += users;
    this.grammars.set(key, grammar);
    return grammar;
  }

  release(grammar: CachedGrammar): void {
    if (--grammar.users > 0) return;
    this.grammars.delete(grammar.key);
    this.grammars.set(grammar.key, grammar);
    if (this.holders(grammar).length === 0) this.evict(grammar);
    const idle = [...this.grammars.values()].filter(({ users }) => users === 0);
    for (const each of idle.slice(0, -MAX_IDLE)) this.evict(each);
  }

  /** Runs `task` on the serving thread, compiling the grammar first if need be. Rejects with a `Refusal`. */
  async withThread<Result>(grammar: CachedGrammar, task: (thread: GrammarThread) => Promise<Result>): Promise<Result> {
    while (!this.closed && grammar.users > 0) {
      try {
        if (this.serving?.holds.has(grammar.id)) return await task(this.serving);
        grammar.compiling ??= this.enqueue(grammar);
        await grammar.compiling;
      } catch (error) {
        if (!(error instanceof Interrupted)) throw error;
      }
    }
    throw new Error('The grammar is no longer in use.');
  }

  async close(): Promise<void> {
    this.closed = true;
    await Promise.all([this.serving, this.standby].map((thread) => thread?.end('the worker is stopping')));
  }

  private enqueue(grammar: CachedGrammar): Promise<void> {
    const turn = this.lastTurn.then(() => this.compile(grammar));
    this.lastTurn = turn.catch(() => {});
    return turn.finally(() => {
      grammar.compiling = undefined;
    });
  }

  private async compile(grammar: CachedGrammar): Promise<void> {
    if (this.closed || grammar.users === 0) return;
    if (!this.standby?.alive) this.standby = new GrammarThread(this.options);
    const thread = this.standby;
    const add = async (each: CachedGrammar) => {
      const { id, key, kind, source, compact } = each;
      const wanted = () => this.grammars.get(key) === each;
      if (thread.holds.has(id) || !wanted()) return;
      await thread.call('compile', id, { kind, source, compact });
      if (wanted()) thread.holds.add(id);
      else thread.release(id);
    };
    await add(grammar);
    for (let lacking = this.lackedBy(thread); lacking; lacking = this.lackedBy(thread)) {
      const { id } = lacking;
      await add(lacking).catch(() => {
        // This is no fault of the new grammar. The old one's own users will ask for it again.
        this.serving?.release(id);
        throw new Interrupted();
      });
    }
    [this.serving, this.standby] = [thread, this.serving];
  }

  /** A grammar whose sequences would have to wait if this thread took over. */
  private lackedBy(thread: GrammarThread): CachedGrammar | undefined {
    const inUse = [...this.grammars.values()].filter(({ users }) => users > 0);
    return inUse.find(({ id }) => this.serving?.holds.has(id) && !thread.holds.has(id));
  }

  private holders({ id }: CachedGrammar): GrammarThread[] {
    return [this.serving, this.standby].flatMap((thread) => (thread?.holds.has(id) ? thread : []));
  }

  private evict(grammar: CachedGrammar): void {
    this.grammars.delete(grammar.key);
    for (const thread of this.holders(grammar)) thread.release(grammar.id);
  }
}
