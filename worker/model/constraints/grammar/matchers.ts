import { v1 } from '../../../../proto/contract.js';
import { Refusal } from '../../../ground/refusal.js';
import type { TokenTable } from '../token-table.js';
import { compileCost, TooCostly } from './compile-cost.js';
import { separateAlternatives } from './ebnf-text.js';
import { fillPlaceholders, type GrammarSource, type Translated, translateGrammar } from './translate-grammar.js';
import { type Compiler, type Disposable, loadXGrammar, type Matcher } from './xgrammar.js';

/** What a grammar allows next. */
export interface Allowed {
  /** The tokens that go on with the text, in the layout of `Restriction.mask`. */
  mask: Uint32Array;
  canGoOn: boolean;
  canEnd: boolean;
}

/** Compiled grammars and their matchers, by number. An exception other than a `Refusal` leaves it unfit for use. */
export class Matchers {
  private readonly xgrammar = loadXGrammar();
  /** Tries each grammar first, so that a bad one cannot spoil the instance that holds the good ones. */
  private parser = loadXGrammar();
  private compiler?: Compiler;
  private readonly grammars = new Map<number, Disposable>();
  private readonly matchers = new Map<number, Matcher>();
  /** For each grammar, the special tokens that are no text to it. */
  private readonly barred = new Map<number, Set<number>>();

  constructor(private readonly vocabulary: TokenTable) {}

  get heapBytes(): number {
    return this.xgrammar.heapBytes() + this.parser.heapBytes();
  }

  /** Reads the vocabulary, which would otherwise count as the first grammar's time. */
  async start(): Promise<Compiler> {
    this.compiler ??= await this.createCompiler();
    return this.compiler;
  }

  /** Throws `TooCostly`, and is still fit for use, if the grammar's `compileCost` is above `mostCost`. */
  async compile(id: number, source: GrammarSource, mostCost = Infinity): Promise<void> {
    const translated = translate(source);
    const ebnf = separateAlternatives(await this.parse(translated));
    const cost = compileCost(ebnf, this.vocabulary.size);
    if (cost > mostCost) throw new TooCostly(cost);
    // A structural tag's own root is the last rule with such a name.
    const root = ebnf.match(/^root(_\d+)?(?= )/gm)?.at(-1) as string;
    const compiler = await this.start();
    const grammar = await this.xgrammar.Grammar.fromEBNF(ebnf, root);
    this.grammars.set(id, await compiler.compileGrammar(grammar));
    grammar.dispose();
    // A structural tag may have a special token among its own markers, as the formats of some tool calls do.
    const { bytes, special } = this.vocabulary;
    const tag = source.kind === v1.GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG ? translated.tag : '';
    const isMarker = (token: number) =>
      tag.includes(JSON.stringify(Buffer.from(bytes[token] ?? []).toString()).slice(1, -1));
    this.barred.set(id, new Set([...special].filter((token) => !isMarker(token))));
  }

  /** Feeds tokens to a matcher, which is created on its first use. */
  async feed(id: number, grammar: number, tokens: number[]): Promise<void> {
    let matcher = this.matchers.get(id);
    if (!matcher) {
      matcher = await this.xgrammar.GrammarMatcher.createGrammarMatcher(this.grammars.get(grammar) as Disposable);
      this.matchers.set(id, matcher);
    }
    for (const token of tokens) {
      if (this.barred.get(grammar)?.has(token) || !matcher.acceptToken(token)) {
        throw new Refusal(`the output has the token ${token}, which it does not allow`);
      }
    }
  }

  /** Feeds tokens, and tells what may follow. */
  async advance(id: number, grammar: number, tokens: number[]): Promise<Allowed> {
    await this.feed(id, grammar, tokens);
    const matcher = this.matchers.get(id) as Matcher;
    const bits = new Uint32Array((await matcher.getNextTokenBitmask()).buffer);
    const end = this.vocabulary.size;
    const lastWord = bits[end >> 5] as number;
    bits[end >> 5] = lastWord & (2 ** (end % 32) - 1);
    for (const token of this.barred.get(grammar) ?? [])
      bits[token >> 5] = (bits[token >> 5] as number) & ~(1 << (token % 32));
    const mask = bits.subarray(0, Math.ceil(end / 32));
    return { mask, canGoOn: mask.some((word) => word !== 0), canEnd: ((lastWord >>> (end % 32)) & 1) === 1 };
  }

  /** Frees a grammar or a matcher. They draw their numbers from one series. */
  async release(id: number): Promise<void> {
    for (const held of [this.grammars, this.matchers]) {
      held.get(id)?.dispose();
      held.delete(id);
    }
    this.barred.delete(id);
  }

  /** The grammar in XGrammar's normal form. */
  private async parse(translated: Translated): Promise<string> {
    try {
      const { Grammar } = this.parser;
      const tag = print(await Grammar.fromStructuralTag(translated.tag));
      const rules = print(await Grammar.fromEBNF(`tokenwire_root ::= ""\n${translated.rules}`, 'tokenwire_root'));
      return `${fillPlaceholders(tag)}${rules}`;
    } catch (thrown) {
      const reason = this.parser.explain(thrown).trim().replace(/\.$/, '');
      this.parser = loadXGrammar();
      throw new Refusal(reason);
    }
  }

  /** A token without bytes is never allowed. One more token stands for the end, as stop tokens differ by request. */
  private async createCompiler(): Promise<Compiler> {
    const { bytes, eos, size } = this.vocabulary;
    const none = new Uint8Array();
    const tokens = [...bytes.map((token, id) => (eos?.includes(id) ? none : token)), none];
    const tokenizer = await this.xgrammar.TokenizerInfo.createTokenizerInfo(tokens, 'raw', false, size + 1, size);
    return this.xgrammar.GrammarCompiler.createGrammarCompiler(tokenizer, false);
  }
}

function translate(source: GrammarSource): Translated {
  try {
    return translateGrammar(source);
  } catch (error) {
    throw new Refusal(error instanceof RangeError ? 'it is nested too deeply' : (error as Error).message);
  }
}

function print(grammar: Disposable): string {
  const printed = grammar.toString();
  grammar.dispose();
  return printed;
}
