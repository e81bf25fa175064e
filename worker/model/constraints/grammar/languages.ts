// Regular languages with intersection and complement, and their derivatives: what is left of one after a character.
import { type CharacterSet, complement, contains, without } from './character-set.js';

type Shape =
  /** `start` is the empty text, but only before the first character. */
  | { kind: 'start' }
  | { kind: 'run'; set: CharacterSet; least: number; most: number }
  | { kind: 'repeat'; parts: [Language]; least: number; most: number }
  | { kind: 'sequence'; parts: [Language, Language] }
  | { kind: 'not'; parts: [Language] }
  | { kind: 'or' | 'and'; parts: Language[] };

export type Language = Shape & { id: number };

export const ANY_CHARACTER = complement([]);

/** Builds each language once and in a normal form, so that only finitely many derivatives differ. */
export class Languages {
  private readonly known = new Map<string, Language>();
  readonly nothing = this.intern({ kind: 'or', parts: [] });
  readonly empty = this.intern({ kind: 'run', set: [], least: 0, most: 0 });
  readonly start = this.intern({ kind: 'start' });
  readonly everything = this.run(ANY_CHARACTER, 0, Infinity);

  get size(): number {
    return this.known.size;
  }

  run(set: CharacterSet, least: number, most: number): Language {
    if (least > most || (set.length === 0 && least > 0)) return this.nothing;
    return most === 0 || set.length === 0
      ? this.empty
      : this.intern({ kind: 'run', set: without(set, []), least, most });
  }

  repeat(part: Language, least: number, most: number): Language {
    return most === 0 ? this.empty : this.intern({ kind: 'repeat', parts: [part], least, most });
  }

  sequence(first: Language, second: Language): Language {
    if (first === this.nothing || second === this.nothing) return this.nothing;
    if (first === this.empty || (second === this.everything && this.canEnd(first, false))) return second;
    if (first.kind === 'sequence') return this.sequence(first.parts[0], this.sequence(first.parts[1], second));
    return second === this.empty ? first : this.intern({ kind: 'sequence', parts: [first, second] });
  }

  not(part: Language): Language {
    if (part === this.nothing) return this.everything;
    return part === this.everything ? this.nothing : this.intern({ kind: 'not', parts: [part] });
  }

  or(parts: Language[]): Language {
    return parts.includes(this.everything) ? this.everything : this.combine('or', parts);
  }

  and(given: Language[]): Language {
    const parts = given.flatMap((part) => (part.kind === 'and' ? part.parts : part));
    const run = parts.reduce((a, b) => {
      if (a.kind !== 'run' || b.kind !== 'run') return a;
      return this.run(without(a.set, complement(b.set)), Math.max(a.least, b.least), Math.min(a.most, b.most));
    }, this.everything);
    const others = parts.filter(({ kind }) => kind !== 'run');
    if (run === this.nothing || others.includes(this.nothing)) return this.nothing;
    return this.combine('and', run === this.everything && others.length > 0 ? others : [run, ...others]);
  }

  canEnd(language: Language, atStart: boolean): boolean {
    const ends = (part: Language) => this.canEnd(part, atStart);
    if (language.kind === 'start') return atStart;
    if (language.kind === 'run') return language.least === 0;
    if (language.kind === 'repeat') return language.least === 0 || ends(language.parts[0]);
    if (language.kind === 'not') return !ends(language.parts[0]);
    return language.kind === 'or' ? language.parts.some(ends) : language.parts.every(ends);
  }

  after(language: Language, character: number, atStart: boolean): Language {
    const rest = (part: Language) => this.after(part, character, atStart);
    switch (language.kind) {
      case 'start':
        return this.nothing;
      case 'run': {
        const { set, least, most } = language;
        return contains(set, character) ? this.run(set, Math.max(least - 1, 0), most - 1) : this.nothing;
      }
      case 'repeat': {
        const [part] = language.parts;
        const least = this.canEnd(part, false) ? 0 : Math.max(language.least - 1, 0);
        return this.sequence(rest(part), this.repeat(part, least, language.most - 1));
      }
      case 'sequence': {
        const [first, second] = language.parts;
        return this.or([this.sequence(rest(first), second), this.canEnd(first, atStart) ? rest(second) : this.nothing]);
      }
      case 'not':
        return this.not(rest(language.parts[0]));
      default:
        return this[language.kind](language.parts.map(rest));
    }
  }

  /** All characters, in classes whose members no language so far tells apart. */
  alphabet(): CharacterSet[] {
    const sets = new Map(
      [...this.known.values()].flatMap((each) => (each.kind === 'run' ? [[`${each.set}`, each.set]] : [])),
    );
    let classes = [ANY_CHARACTER];
    for (const set of sets.values()) {
      classes = classes
        .flatMap((each) => [without(each, set), without(each, complement(set))])
        .filter(({ length }) => length > 0);
    }
    return classes;
  }

  private combine(kind: 'or' | 'and', given: Language[]): Language {
    const parts = [...new Set(given.flatMap((part) => (part.kind === kind ? part.parts : part)))].sort(
      (a, b) => a.id - b.id,
    );
    return parts.length === 1 ? (parts[0] as Language) : this.intern({ kind, parts });
  }

  private intern(shape: Shape): Language {
    const key = JSON.stringify({ ...shape, parts: 'parts' in shape && shape.parts.map(({ id }) => id) });
    const language = this.known.get(key) ?? { ...shape, id: this.known.size };
    this.known.set(key, language);
    return language;
  }
}
