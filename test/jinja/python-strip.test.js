import t from 'tap';
import { render } from '#jinja/render.js';

const print = (expression, v) => render({ source: `{{ ${expression} }}`, variables: [JSON.stringify({ v })] });

t.test('a template strips only the characters that it names', async (t) => {
  t.equal(print("v.strip('\\n')", '\n\n a \n'), ' a ');
  t.equal(print("v.lstrip('\\n')", '\n  indented\n'), '  indented\n');
  t.equal(print("v.split('|')[0].rstrip('x🦊')", 'xa🦋🦊x|b'), 'xa🦋');
  t.equal(print("v | trim('-')", '---'), '');
});

t.test("white space is Python's", async (t) => {
  for (const expression of ['v | trim', 'v.strip()', 'v.strip(none)']) {
    t.equal(print(expression, '\x1c\u3000\ufeffa b\x85\n'), '\ufeffa b');
  }
});
