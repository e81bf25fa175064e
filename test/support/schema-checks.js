/** Checks a schema's grammar in both directions. */
import { grammar, randomNumbers, validator } from './grammar-walks.js';

/** `values` are JSON texts that it must allow. With none it must be refused, with a way round. Returns random outputs. */
export async function checkSchema(t, rig, name, schema, values) {
  const source = grammar('JSON_SCHEMA', schema);
  if (values.length === 0) {
    await t.rejects(rig.prepare({ grammar: source }), { message: /"\w+" .*\. (Leave|Give|Name|Add|Use|Write)/ }, name);
    return [];
  }
  for (const text of values) t.ok(await rig.accepts(source, text), `${name} allows ${text.slice(0, 80)}`);
  const [random, isValid, texts] = [randomNumbers(1), validator(JSON.parse(source.source)), []];
  for (let round = 0; round < 6; round++) texts.push(...[(await rig.walk(source, random)) ?? []].flat());
  t.same(
    texts.filter((text) => !isValid(JSON.parse(text))),
    [],
    `${name} holds`,
  );
  return texts;
}
