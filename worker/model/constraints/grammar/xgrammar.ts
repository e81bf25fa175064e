import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';

// The package's own declarations do not resolve under Node's module rules. These are the parts that are used.
export interface Disposable {
  dispose(): void;
}

export interface Matcher extends Disposable {
  acceptToken(id: number): boolean;
  getNextTokenBitmask(): Promise<Int32Array>;
}

export interface Compiler {
  compileGrammar(grammar: Disposable): Promise<Disposable>;
}

interface Exports {
  Grammar: {
    fromEBNF(ebnf: string, root: string): Promise<Disposable>;
    fromStructuralTag(json: string): Promise<Disposable & { toString(): string }>;
  };
  TokenizerInfo: {
    createTokenizerInfo(tokens: Uint8Array[], type: 'raw', space: false, size: number, stop: number): Promise<unknown>;
  };
  GrammarCompiler: { createGrammarCompiler(tokenizer: unknown, cache: false): Promise<Compiler> };
  GrammarMatcher: { createGrammarMatcher(compiled: Disposable): Promise<Matcher> };
}

export interface XGrammar extends Exports {
  /** The reason behind something that a call threw. The instance is unfit for use after any throw. */
  explain(thrown: unknown): string;
  heapBytes(): number;
}

declare const WebAssembly: {
  instantiate(...args: unknown[]): Promise<{ instance: { exports: Record<string, { buffer?: ArrayBuffer }> } }>;
};

/**
 * Loads a new instance of XGrammar, with its own WebAssembly memory. The package is a CommonJS script that is
 * labelled as an ES module, so Node can neither import nor require it. It reports a bad grammar by printing the reason
 * and aborting, or by throwing the address of a C++ exception.
 */
export function loadXGrammar(): XGrammar {
  const require = createRequire(import.meta.url);
  const file = require.resolve('@mlc-ai/web-xgrammar');
  let fatal = '';
  let memory: { buffer?: ArrayBuffer } | undefined;
  const print = (line: string) => {
    fatal = /^\[FATAL\] \S+ (?:Check failed: .*? is false: )?(.*)/s.exec(line)?.[1] ?? fatal;
  };
  const instantiate = async (...args: unknown[]) => {
    const result = await WebAssembly.instantiate(...args);
    memory = Object.values(result.instance.exports).find((each) => each.buffer);
    return result;
  };
  const scope = {
    exports: {} as Exports,
    module: {},
    require,
    __filename: file,
    console: { log: print, error: print },
    WebAssembly: Object.create(WebAssembly, { instantiate: { value: instantiate } }),
  };
  new Function(...Object.keys(scope), readFileSync(file, 'utf8'))(...Object.values(scope));

  const explain = (thrown: unknown): string => {
    if (typeof thrown !== 'number' || !memory?.buffer) return fatal || String(thrown);
    // A std::runtime_error holds the address of its message after that of its virtual table.
    const bytes = Buffer.from(memory.buffer);
    const message = bytes.readUInt32LE(thrown + 4);
    return bytes.toString('utf8', message, bytes.indexOf(0, message));
  };
  return { ...scope.exports, explain, heapBytes: () => memory?.buffer?.byteLength ?? 0 };
}
