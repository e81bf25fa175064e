/** Seeded random templates over a fixed set of variables. */
import { randomNumbers } from '../support/grammar-walks.js';

export const VARIABLES = `{"s": " Ab,c é<🦊\\n", "w": "it's a-b", "e": "", "i": 3, "f": 2.5, "t": true, "n": null, "big": 12345678901234567890,
  "l": ["b", "A", "a"], "ns": [3, 1.0, -2], "d": {"k": 1, "B": [true, null], "items": "x"}, "o": [{"k": 2, "r": "u"}, {"k": 1}]}`;

const words = (text) => text.trim().split(/\s+/);
const ATOMS =
  words(String.raw`s w e i f t n big l ns d o absent d.k d.B d.absent o[0] l[-1] 0 1 2 -1 7 0.5 1e3 2.0 true false none
  'a' 'k' ',' '' "<b>" '12' '1.5' 'A\tb\u00e9' '%s' '%d:%5.1f' '%r|%-4s' '{}!' '{0:>4}{0!r}' '{:.1f}' [] {} () (1,2) [1,'a'] {1:'a'} range(3)|list`);
const OPERATORS = words('+ - * / // % ~ ~ + == != < <= > >= and or in').concat('not in');
const FILTERS =
  words(`abs batch(2)|list batch(2,#)|list capitalize center(8) count d(#) default(#,true) dictsort dictsort(by='value') e
  first float forceescape format(#) indent indent(2,true) indent('>',blank=true) int int(#) items|list join join(#) join(attribute='k') last length
  list lower map('upper')|list map(attribute='k')|list map(attribute='r',default=#)|list max max(attribute='k') min reject|list reject('odd')|list
  rejectattr('r')|list replace(#,#) replace('a','',1) reverse|list round round(1) round(0,'floor') safe select select('string')|list
  select('in',#)|list selectattr('k','eq',#)|list selectattr('r','defined')|first sort sort(true) sort(attribute='k') string sum title tojson
  tojson(indent=1) tojson(sort_keys=true,ensure_ascii=true) trim trim(#) truncate(5,leeway=0) unique|list upper wordcount attr('k')`);
const TESTS =
  words(`defined undefined none boolean true false integer float number string mapping iterable sequence callable escaped lower upper
  odd even divisibleby(#) in(#) eq(#) ne(#) lt(#) ge(#) sameas(false)`);
const SUFFIXES =
  words(`[#] [#:] [:#] [::-1] [#:#:2] .k .0 .upper() .lower() .title() .capitalize() .strip() .lstrip(#) .rstrip(#) .split() .split(#) .split(none,1)
  .rsplit(#,1) .rsplit(none,1) .splitlines() .partition(#) .rpartition(#) .startswith(#) .endswith((#,#)) .startswith(#,#) .removeprefix(#) .removesuffix(#) .find(#) .find(#,#)
  .rfind(#) .index(#) .count(#) .replace(#,#) .replace(#,#,#) .join(#) .format(#) .center(7) .ljust(#) .zfill(5) .isdigit() .isalpha() .isspace() .islower()
  .get(#) .get(#,#) .keys() .values() .items() ['items'] .append(#)`);
const USES_CALLER = '{{ caller(varargs) }}{{ kwargs }}';
const SPACES = ['', '', ' ', '\n', '\n  ', ' \n\n\t', '\r\n', 'x', 'y\n ', '\u00a0'];

export function randomTemplates(seed) {
  const random = randomNumbers(seed);
  const pick = (list) => list[Math.floor(random() * list.length)];

  function expression(depth) {
    if (depth === 0) return pick(ATOMS);
    const inner = () => expression(Math.floor(random() * depth));
    const operand = () => (random() < 0.7 ? `(${inner()})` : inner());
    const filled = (forms) => pick(forms).replaceAll('#', inner);
    return pick([
      () => `${operand()} ${pick(OPERATORS)} ${operand()}`,
      () => `${operand()} ${pick(OPERATORS)} ${operand()} ${pick(OPERATORS)} ${operand()}`,
      () => `${operand()}|${filled(FILTERS)}`,
      () => `${operand()}|${filled(FILTERS)}`,
      () => `(${inner()})${filled(SUFFIXES)}`,
      () => `(${inner()})${filled(SUFFIXES)}`,
      () => `${operand()} is ${pick(['', 'not '])}${filled(TESTS)}`,
      () =>
        filled([
          'not #',
          '(#) ** 2',
          '-i ** 2 ** t',
          '-#',
          '[#, #]',
          '(#,)',
          "{'k': #, #: 0}",
          '(#) if (#)',
          '(#) if (#) else #',
        ]),
    ])();
  }

  const sign = (plus = '+') => pick(['', '', '', '-', plus]);
  const tag = (text) => `${pick(SPACES)}{%${sign()} ${text} ${sign()}%}${pick(SPACES)}`;
  const variable = () => pick(['x', 'i', 'l']);
  const simple = () => pick(['x', 'i', 'l', 'c.v', '1', "'a'", 'none', 'x is defined']);

  function statements(depth, inLoop) {
    const body = (loop = inLoop) => (depth > 0 ? statements(depth - 1, loop) : '.');
    const one = () =>
      pick([
        () => `${pick(SPACES)}{{${sign()} ${simple()} ${sign('')}}}${pick(SPACES)}`,
        () => `{{ ${simple()} }}`,
        () => `${pick(SPACES)}{#${sign()} a {{ comment ${sign()}#}${pick(SPACES)}`,
        () => tag(`set ${pick([variable(), 'c.v'])} = ${simple()}`),
        () => tag('set x, i = i, x'),
        () => tag(`set ${variable()}${pick(['', ' | trim'])}`) + body(false) + tag('endset'),
        () =>
          tag(`if ${simple()}`) +
          body() +
          pick(['', tag(`elif ${simple()}`) + body()]) +
          tag('else') +
          body() +
          tag('endif'),
        () =>
          tag(`for ${variable()} in ${pick(['ns', '[]', 'd', 'ns if c.v != 1'])}`) +
          body(true) +
          pick(['', tag('else') + body(false)]) +
          tag('endfor'),
        () =>
          inLoop
            ? `{{ loop.${pick(words('index last first length revindex0 previtem nextitem cycle(1,2) changed(i)'))} }}`
            : `${tag('raw')}{{ x }}${tag('endraw')}`,
        () =>
          inLoop
            ? tag(`if ${simple()}`) + tag(pick(['break', 'continue'])) + tag('endif')
            : tag('generation') + body(false) + tag('endgeneration'),
        () => `${tag('macro m(x, i=x)')}${body(false)}${tag('endmacro')}{{ m(${pick(['', '1', 'i=2', '1, 2'])}) }}`,
        () =>
          tag('macro k()') + USES_CALLER + tag('endmacro') + tag('call(x) k(1, z=2)') + body(false) + tag('endcall'),
        () => tag(`with ${variable()} = ${simple()}`) + body() + tag('endwith'),
        () => tag('filter upper') + body(false) + tag('endfilter'),
      ])();
    return Array.from({ length: 1 + Math.floor(random() * 3) }, one).join('');
  }

  return {
    expression: () => `{{ ${expression(1 + Math.floor(random() * 3))} }}`,
    statements: () => `{% set c = namespace(v=0) %}${statements(2, false)}`,
  };
}
