// Each expected text is jinja2's. test/interop/jinja.test.js compares thousands more.
import t from 'tap';
import { render } from '#jinja/render.js';

const run = (source) =>
  render({ source, variables: ['{"d": {"l": ["a", "b"], "o": {"k": 1}, "t": true, "n": null}}'] });

t.test("expressions have Python's values", async (t) => {
  for (const [expression, text] of Object.entries({
    'd.n': 'None',
    "d.l | string ~ 'x' ~ d.t ~ d.o | string ~ d.n | string": "['a', 'b']xTrue{'k': 1}None",
    "d.l == ['a', 'b'], d.o is iterable, 1 == '1'": '(True, True, False)',
    "d.l | max, d.l | select('string') | map('upper') | list, d.absent | length": "('b', ['A', 'B'], 0)",
    "'%s!' % 'a' ~ '{}!'.format('a') ~ 'ab' * 2": 'a!a!abab',
    "'a b c'.rsplit(' ', 1), '🦊b'.find('b'), {1: 'a'}[1]": "(['a b', 'c'], 1, 'a')",
    "'\"' + (d.o | tojson | safe)": '&#34;{"k": 1}',
    '7 // -2, 7 % -2, 4 / 2, 2.5 | round, 1 < 2 < 2': '(-4, -1, 2.0, 2.0, False)',
  })) {
    t.equal(run(`{{ ${expression} }}`), text, expression);
  }
});

t.test('statements, and every kind of line ending', async (t) => {
  t.equal(run('{% for a, b in [(1, 2)] %}{{ a }}{% endfor %}{% for a in d.absent %}x{% endfor %}'), '1');
  for (const end of ['\n', '\r\n', '\r']) {
    t.equal(run(['{% for m in d.l %}', '{{ m }}', '  {% endfor %}', ''].join(end)), 'a\nb\n');
  }
});

t.test('what cannot be rendered names its construct and its line', async (t) => {
  for (const [source, message] of [
    ['\n{{ d | pprint }}', 'line 2: the filter pprint is not supported'],
    ["{% include 'a' %}", 'line 1: the tag include is not supported'],
    ["{{ 'a'.swapcase() }}", 'the method swapcase of a str is not supported'],
    ['{{ d.l | select }}', 'printing a generator is not supported'],
    ['{{ d.absent.x }}', "this dict has no 'absent'"],
    ['{{ d.l.append(1) }}', 'may not change a list'],
    ['{% if d %}', 'endif is missing'],
  ]) {
    t.throws(() => run(source), { message }, source);
  }
});
