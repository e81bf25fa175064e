import { type AST, RegExpParser, visitRegExpAST } from '@eslint-community/regexpp';
import { Refusal } from '../../../ground/refusal.js';
import { CharacterRun } from './character-run.js';
import { type CharacterSet, complement, oneOf, repeated, setOf, spellings } from './character-set.js';
import type { Rules } from './rules.js';

/** EBNF, with the least and the most characters that it matches. */
export interface Translation {
  ebnf: string;
  shortest: number;
  longest: number;
}

interface Target {
  rules: Rules;
  spell(set: CharacterSet): string[];
}

const DIGITS: CharacterSet = [[0x30, 0x39]];
const ESCAPES: Record<string, CharacterSet> = {
  digit: DIGITS,
  word: [...DIGITS, [0x41, 0x5a], [0x61, 0x7a], ...setOf('_')],
  space: [[9, 13], [0x2000, 0x200a], ...setOf(' \u00a0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff')],
};

/**
 * Translates a regular expression that must match a whole text. `spell` gives the ways to write a character.
 * XGrammar's own translation mishandles every character beyond ASCII, in `.` too.
 */
export function translateRegex(source: string, rules: Rules, spell = spellings): Translation {
  return either(parseRegex(source).alternatives, { rules, spell });
}

export function parseRegex(source: string): AST.Pattern {
  // Python's named groups and its needless escapes, such as `\-`, are errors in JavaScript's Unicode mode.
  const pattern = source.replace(/\\(.)|\(\?P</gsu, (match, escaped?: string) => {
    if (escaped === undefined) return '(?<';
    return /[a-z\d]/i.test(escaped) ? match : `\\u{${escaped.codePointAt(0)?.toString(16)}}`;
  });
  try {
    return new RegExpParser().parsePattern(pattern, 0, pattern.length, { unicode: true });
  } catch (error) {
    // Only the older mode allows a brace that is not escaped. It misreads other escapes and characters past U+FFFF.
    const plain = !/\\[^\WdDsSwWfnrtvxu]|[\u{10000}-\u{10ffff}]/u.test(source);
    try {
      if (plain) return new RegExpParser().parsePattern(source);
    } catch {}
    throw new Refusal(`the regular expression is not valid (${(error as Error).message.split(': ').at(-1)})`);
  }
}

/** Whether a node has an anchor or a lookaround that `counts`. */
export function hasAssertion(node: AST.Node, counts: (assertion: AST.Assertion) => boolean = () => true): boolean {
  let found = false;
  visitRegExpAST(node, {
    onAssertionEnter(assertion) {
      found ||= counts(assertion);
    },
  });
  return found;
}

/** `open` if a match need not span the whole text. Otherwise `plain` if `translateRegex` knows all its assertions. */
export function anchoring(source: string): 'open' | 'plain' | 'whole' {
  const pattern = parseRegex(source);
  const anchored = (options: AST.Alternative[], side: 0 | -1): boolean =>
    options.every(({ elements }) => {
      const edge = elements.at(side);
      if (edge?.type === 'Group' || edge?.type === 'CapturingGroup') return anchored(edge.alternatives, side);
      return edge?.raw === (side === 0 ? '^' : '$');
    });
  if (!anchored(pattern.alternatives, 0) || !anchored(pattern.alternatives, -1)) return 'open';
  return hasAssertion(pattern, (assertion) => !alwaysHolds(assertion)) ? 'whole' : 'plain';
}

const alwaysHolds = (node: AST.Assertion) =>
  (node.kind === 'start' && isAtEdge(node, 0)) || (node.kind === 'end' && isAtEdge(node, -1));

function either(alternatives: AST.Alternative[], target: Target): Translation {
  const options = alternatives.map(({ elements }) => {
    const parts = elements.map((element) => translate(element, target));
    return {
      ebnf: parts.map(({ ebnf }) => ebnf).join(' ') || '""',
      shortest: parts.reduce((sum, { shortest }) => sum + shortest, 0),
      longest: parts.reduce((sum, { longest }) => sum + longest, 0),
    };
  });
  return {
    ebnf: `(${options.map(({ ebnf }) => ebnf).join(' | ')})`,
    shortest: options.reduce((least, { shortest }) => Math.min(least, shortest), Infinity),
    longest: options.reduce((most, { longest }) => Math.max(most, longest), 0),
  };
}

function translate(node: AST.Element, target: Target): Translation {
  switch (node.type) {
    case 'Group':
    case 'CapturingGroup':
      if (node.type === 'Group' && node.modifiers) throw unsupported(node);
      return either(node.alternatives, target);
    case 'Quantifier': {
      const { ebnf, shortest, longest } = translate(node.element, target);
      const { element, min, max } = node;
      const characters = max > 1 && asOneCharacter(element);
      const run = characters && new CharacterRun(target.rules, target.spell(characters));
      return {
        ebnf: run ? run.between(min, max) : repeated(target.rules.name(ebnf), min, max),
        shortest: shortest * min,
        longest: longest && max && longest * max,
      };
    }
    case 'Assertion':
      if (!alwaysHolds(node)) throw unsupported(node);
      return { ebnf: '""', shortest: 0, longest: 0 };
    default: {
      const alternatives = target.spell(charactersOf(node));
      if (alternatives.length === 0) throw new Refusal(`${node.raw} in the regular expression matches nothing`);
      return { ebnf: oneOf(alternatives), shortest: 1, longest: 1 };
    }
  }
}

/** Whether nothing can come before the node (side 0) or after it (side -1), so that an anchor there always holds. */
function isAtEdge(node: AST.Element, side: 0 | -1): boolean {
  const { parent } = node;
  if (parent.type !== 'Alternative' || parent.elements.at(side) !== node) return false;
  return parent.parent.type === 'Pattern' || isAtEdge(parent.parent, side);
}

/** The set behind a node that always matches one character, as `(.|\n)` does. Runs of those match much faster. */
export function asOneCharacter(node: AST.Element): CharacterSet | undefined {
  if (node.type.startsWith('Character')) return charactersOf(node);
  if (node.type !== 'Group' && node.type !== 'CapturingGroup') return undefined;
  const sets = node.alternatives.map(({ elements: [only, more] }) =>
    only && !more ? asOneCharacter(only) : undefined,
  );
  return sets.every((set) => set !== undefined) ? sets.flat() : undefined;
}

function charactersOf(node: AST.Node): CharacterSet {
  const negatedIf = (negate: boolean, set: CharacterSet) => (negate ? complement(set) : set);
  if (node.type === 'Character') return [[node.value, node.value]];
  if (node.type === 'CharacterClassRange') return [[node.min.value, node.max.value]];
  if (node.type === 'CharacterClass') return negatedIf(node.negate, node.elements.flatMap(charactersOf));
  if (node.type !== 'CharacterSet' || node.kind === 'property') throw unsupported(node);
  if (node.kind === 'any') return complement(setOf('\n\r\u2028\u2029'));
  return negatedIf(node.negate, ESCAPES[node.kind] as CharacterSet);
}

export function unsupported(node: AST.Node): Refusal {
  return new Refusal(`${node.raw} is not supported in a regular expression`);
}
