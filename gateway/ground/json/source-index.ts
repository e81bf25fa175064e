// Finds where a value was written in a text that is known to be JSON. It looks only into what lies on the way.

export type JsonPath = (string | number)[];

const structure = /["[\]{}]/g;
const scalarEnd = /[\s,\]}]|$/g;
const valueStart = /[^\s,:]/g;

export class SourceIndex {
  /** For each object or list that has been looked into, by where it starts: where each of its values does. */
  private readonly children = new Map<number, Map<string | number, number>>();

  constructor(private readonly text: string) {}

  find(path: JsonPath): string | undefined {
    let start: number | undefined = this.seek(valueStart, 0);
    for (const key of path) if (start !== undefined) start = this.childrenOf(start).get(key);
    return start === undefined ? undefined : this.text.slice(start, this.endOf(start));
  }

  /** Of two equal keys the last counts, as it does for JSON.parse. */
  private childrenOf(start: number): Map<string | number, number> {
    const { text } = this;
    const found = this.children.get(start) ?? new Map();
    if (this.children.has(start) || !'[{'.includes(text[start] as string)) return found;
    for (let at = this.seek(valueStart, start + 1); !']}'.includes(text[at] as string); ) {
      let key: string | number = found.size;
      if (text[start] === '{') {
        const end = this.endOf(at);
        key = JSON.parse(text.slice(at, end));
        at = this.seek(valueStart, end);
      }
      found.set(key, at);
      at = this.seek(valueStart, this.endOf(at));
    }
    this.children.set(start, found);
    return found;
  }

  private endOf(start: number): number {
    const { text } = this;
    if (!'"[{'.includes(text[start] as string)) return this.seek(scalarEnd, start);
    let depth = 0;
    for (let at = start; ; at = this.seek(structure, at)) {
      if (text[at] === '"') at = this.stringEnd(at);
      else depth += '[{'.includes(text[at++] as string) ? 1 : -1;
      if (depth === 0) return at;
    }
  }

  /** A quote ends the string unless an odd number of backslashes comes before it. */
  private stringEnd(start: number): number {
    for (let end = this.text.indexOf('"', start + 1); ; end = this.text.indexOf('"', end + 1)) {
      let before = end;
      while (this.text[before - 1] === '\\') before--;
      if ((end - before) % 2 === 0) return end + 1;
    }
  }

  private seek(pattern: RegExp, from: number): number {
    pattern.lastIndex = from;
    return (pattern.exec(this.text) as RegExpExecArray).index;
  }
}
