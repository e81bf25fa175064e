// What a regular expression matches, as a language.
import type { AST } from '@eslint-community/regexpp';
import { Refusal } from '../../../ground/refusal.js';
import { type Language, Languages } from './languages.js';
import { asOneCharacter, hasAssertion, parseRegex, unsupported } from './regex.js';

/** The texts that the pattern matches from end to end. All its assertions must be anchors that always hold. */
export function wholeMatches(languages: Languages, { alternatives }: AST.Pattern): Language {
  return translator(languages, true)(alternatives, languages.empty);
}

/** The texts in which the pattern matches somewhere. */
export function searchFor(languages: Languages, { alternatives }: AST.Pattern): Language {
  const { everything } = languages;
  const either = translator(languages, false);
  return languages.or(
    alternatives.map((option) => {
      const match = either([option], everything);
      return option.elements[0]?.raw === '^' ? match : languages.sequence(everything, match);
    }),
  );
}

/** Tests texts in linear time, which JavaScript's own matching does not promise. */
export function matcherOf(pattern: string): (text: string) => boolean {
  const languages = new Languages();
  const search = searchFor(languages, parseRegex(pattern));
  return (text) => {
    const rest = [...text].reduce(
      (left, character, at) => languages.after(left, character.codePointAt(0) as number, at === 0),
      search,
    );
    return languages.canEnd(rest, text === '');
  };
}

/** Returns what gives the texts that start with a match of one of the options, and go on as `rest` allows. */
function translator(languages: Languages, assertionsHold: boolean) {
  const { everything, empty } = languages;

  const either = (options: AST.Alternative[], rest: Language): Language =>
    languages.or(options.map(({ elements }) => elements.reduceRight((later, element) => before(element, later), rest)));

  /** The texts that start with a match of the node, and go on as `rest` allows. */
  function before(node: AST.Element, rest: Language): Language {
    if (node.type === 'Assertion') {
      if (assertionsHold) return rest;
      if (node.kind === 'start') return languages.sequence(languages.start, rest);
      if (node.kind === 'end') return languages.and([empty, rest]);
      if (node.kind !== 'lookahead') throw unsupported(node);
      const ahead = either(node.alternatives, everything);
      return languages.and([node.negate ? languages.not(ahead) : ahead, rest]);
    }
    if (node.type === 'Group' || node.type === 'CapturingGroup') {
      if (node.type === 'Group' && node.modifiers) throw unsupported(node);
      return !assertionsHold && hasAssertion(node)
        ? either(node.alternatives, rest)
        : languages.sequence(either(node.alternatives, empty), rest);
    }
    const { element, min, max } = node.type === 'Quantifier' ? node : { element: node, min: 1, max: 1 };
    const set = asOneCharacter(element);
    if (set) return languages.sequence(languages.run(set, min, max), rest);
    if (node.type !== 'Quantifier') throw unsupported(node);
    if (!hasAssertion(element)) return languages.sequence(languages.repeat(before(element, empty), min, max), rest);
    if (max !== 1) throw new Refusal(`${node.raw} repeats an anchor or a lookahead`);
    return languages.or([before(element, rest), min === 0 ? rest : languages.nothing]);
  }

  return either;
}
