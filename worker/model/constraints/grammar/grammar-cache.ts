import { createHash } from 'node:crypto';
import { GrammarThread, Interrupted, Misfit } from './grammar-thread.js';
import { type CachedGrammar, Lane } from './lane.js';
import { type PackedVocabulary, readPackedVocabulary } from './packed-vocabulary.js';
import type { GrammarSource } from './translate-grammar.js';

export interface GrammarOptions {
  folder: string;
  vocabSize: number;
  /** How long a grammar may take to compile, or to give one mask. */
  grammarTimeoutMs?: number;
  /** The heap that a thread may keep for grammars that nobody uses. */
  grammarHeapBytes?: number;
  /** How often unused threads end, and large heaps are given back. */
  grammarTidyMs?: number;
}

/** How many grammars that no sequence uses stay compiled. */
const MAX_IDLE = 64;

/**
 * Small, medium and large grammars, and then those with slow masks. A grammar starts in the first lane that its source
 * fits, and only ever moves down the list. So it waits for none that costs much more than it does.
 */
const LANES = [
  { mostCharacters: 16_384, mostCost: 250, compileMs: 2000, maskMs: 1000 },
  { mostCharacters: 131_072, mostCost: 1500, compileMs: 8000, maskMs: 1000 },
  { mostCharacters: Infinity, mostCost: Infinity, compileMs: Infinity, maskMs: 1000 },
  { mostCharacters: Infinity, mostCost: Infinity, compileMs: Infinity, maskMs: Infinity },
];

/** Compiled grammars, each in a lane with others of like cost. */
export class GrammarCache {
  /** Least recently used first. */
  private readonly grammars = new Map<string, CachedGrammar>();
  private readonly lanes: Lane[];
  private readonly tidying: NodeJS.Timeout;
  private vocabulary?: Promise<PackedVocabulary>;
  private lastId = 0;
  private closed = false;

  constructor(private readonly options: GrammarOptions) {
    const { grammarTimeoutMs: timeoutMs = 30_000, grammarHeapBytes = 128 * 2 ** 20, grammarTidyMs = 30_000 } = options;
    this.lanes = LANES.map(({ mostCost, compileMs, maskMs }) => {
      const startThread = async () => {
        const vocabulary = await this.readVocabulary();
        if (this.closed) throw new Interrupted();
        return new GrammarThread(vocabulary, { timeoutMs, compileMs, maskMs });
      };
      return new Lane({ startThread, mostCost, mostHeapBytes: grammarHeapBytes });
    });
    this.tidying = setInterval(() => this.tidy(performance.now() - grammarTidyMs), grammarTidyMs).unref();
  }

  /** A number that no other grammar or matcher has. */
  nextId(): number {
    return ++this.lastId;
  }

  /** Keeps a grammar compiled until `release` has been called once for each user. */
  acquire({ kind, source, compact }: GrammarSource, users: number): CachedGrammar {
    const key = createHash('sha256').update(`${kind} ${compact} ${source}`).digest('hex');
    const lane = this.lanes[LANES.findIndex(({ mostCharacters }) => source.length <= mostCharacters)];
    const fresh = () => ({ id: this.nextId(), key, kind, source, compact, users: 0, releasedAt: 0, lane });
    const grammar = this.grammars.get(key) ?? fresh();
    grammar.users += users;
    this.grammars.set(key, grammar);
    return grammar;
  }

  release(grammar: CachedGrammar): void {
    if (--grammar.users > 0) return;
    grammar.releasedAt = performance.now();
    this.grammars.delete(grammar.key);
    this.grammars.set(grammar.key, grammar);
    this.evictIdle();
  }

  /** Runs `task` on the serving thread, compiling the grammar first if need be. Rejects with a `Refusal`. */
  async withThread<Result>(grammar: CachedGrammar, task: (thread: GrammarThread) => Promise<Result>): Promise<Result> {
    while (!this.closed && grammar.users > 0 && grammar.lane) {
      const { lane } = grammar;
      try {
        const thread = lane.threadFor(grammar);
        if (thread) return await task(thread);
        grammar.compiling ??= this.compile(grammar, lane);
        await grammar.compiling;
      } catch (error) {
        this.recover(grammar, lane, error);
      }
    }
    throw new Error('The grammar is no longer in use.');
  }

  async close(): Promise<void> {
    this.closed = true;
    clearInterval(this.tidying);
    await Promise.all(this.lanes.map((lane) => lane.close()));
    await this.vocabulary?.catch(() => {});
  }

  private async compile(grammar: CachedGrammar, lane: Lane): Promise<void> {
    try {
      await lane.compile(grammar);
    } catch (error) {
      this.recover(grammar, lane, error);
    } finally {
      grammar.compiling = undefined;
    }
  }

  /** Returns if the grammar can be tried again, having moved it if it does not fit its lane. */
  private recover(grammar: CachedGrammar, lane: Lane, error: unknown): void {
    if (error instanceof Interrupted) return;
    if (!(error instanceof Misfit)) throw error;
    if (grammar.lane !== lane) return;
    const { slowMasks, cost = 0 } = error.why;
    const later = this.lanes.slice(this.lanes.indexOf(lane) + 1);
    grammar.lane = slowMasks ? later.at(-1) : later.find(({ options }) => cost <= options.mostCost);
    lane.drop(grammar);
  }

  readVocabulary(): Promise<PackedVocabulary> {
    this.vocabulary ??= readPackedVocabulary(this.options.folder, this.options.vocabSize).catch((error) => {
      this.vocabulary = undefined;
      throw error;
    });
    return this.vocabulary;
  }

  private tidy(since: number): void {
    // The first lane stays ready. A lane that fails to tidy up tries again next time.
    for (const [index, lane] of this.lanes.entries()) lane.tidy(since, index === 0).catch(() => {});
    this.evictIdle();
  }

  private evictIdle(): void {
    const idle = [...this.grammars.values()].filter(({ users }) => users === 0);
    const kept = new Set(idle.filter((grammar) => grammar.lane?.holds(grammar)).slice(-MAX_IDLE));
    for (const grammar of idle.filter((each) => !kept.has(each))) {
      this.grammars.delete(grammar.key);
      grammar.lane?.drop(grammar);
      grammar.lane = undefined;
    }
  }
}
