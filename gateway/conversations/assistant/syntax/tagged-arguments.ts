// Arguments between tags. Nothing is escaped and a string has no quotes, so only the schema tells 7 from "7".
import type { JsonPath } from '../../../ground/json/source-index.js';
import { readJson } from './json-pieces.js';
import { argumentsShape, memberStart, objectEnd, stringPattern, toJson, valueShape } from './listed-arguments.js';
import { type Branch, listed, Parameters, typeOf, typesOf } from './parameters.js';
import { type Draft, type Piece, readWords } from './pieces.js';
import { literalToJson } from './python-literal.js';
import { either, escapeRegex, json, regex, type Shape, sequence, textWithout } from './shapes.js';
import type { Reading, TextCursor } from './text-cursor.js';

/** An argument is `open`, its key, `middle`, its value, `close`. A newline next to the value is no part of it. */
export interface Tags {
  open: string;
  middle: string;
  close: string;
  /** What stands in the place of `middle` before a value that is no string, in a format that says so. */
  jsonMiddle?: string;
  /** The marker after the arguments, which ends a value whose `close` is missing. */
  end: string;
}

type SpeltTags = Tags & { opens: string[]; closes: string[] };

/** A tag as it should be, and then with stray spaces. */
function spellings(tag: string): string[] {
  const inside = [tag, tag.replace(/^<\/?/, '$& '), tag.replace('<', '< ')];
  return [...new Set(inside.flatMap((each) => [each, each.replace(/[=>]$/, ' $&')]))];
}

export function taggedArguments(tags: Tags): Piece {
  const { open, middle, close, jsonMiddle, end } = tags;
  const anyMember = [
    escapeRegex(open),
    String.raw`\w+`,
    escapeRegex(middle),
    textWithout(close.trim()),
    escapeRegex(close),
  ];
  const any = regex(`(${anyMember.join('')})*`);
  const spelt = { ...tags, opens: spellings(open.replace(/"$/, '')), closes: spellings(close.trim()) };
  return {
    *read(input, call) {
      let count = 0;
      while (yield* input.eat(...spelt.opens)) {
        if (!(yield* readArgument(spelt, input, call, count++))) return false;
        while (yield* input.eat(...spelt.closes));
      }
      if (!(yield* input.peek(end))) {
        // More arguments may have been meant, or the text may only mention a marker.
        const over = yield* input.endsWithin(end);
        if (over && (input.ending === 'cut' || (count === 0 && !call.tool))) return false;
      }
      call.write(objectEnd(count));
      return true;
    },
    shapes: (tool) => [
      argumentsShape(Parameters.of(tool).forms, {
        one: (key, path) => sequence(open + key, valueShapes(tags, Parameters.of(tool), path), close),
        separator: '',
        any,
      }),
    ],
    markers: [open, middle, close, jsonMiddle ?? ''],
  };
}

function* readArgument(tags: SpeltTags, input: TextCursor, call: Draft, index: number): Reading<boolean> {
  const [head = '', declared] = (yield* input.span(/^[^<>]+/)).split(' string=');
  const key = head.trim().replace(/^["']|["']$/g, '');
  if (!key || !(yield* readWords(tags.middle.replace(/^[^<>]*/, '').replace('><', '> <'), input))) return false;
  if (tags.middle.endsWith('\n') && (yield* input.next()) === '\n') input.take(1);
  let types: string[] | undefined = call.tool ? Parameters.of(call.tool).types(key) : [];
  if (declared) types = declared.includes('true') ? ['string'] : undefined;
  const closes = [tags.close.trimEnd(), ...tags.closes.slice(0, call.enforced ? 1 : undefined)];
  call.write(memberStart(key, index));

  if (call.enforced && isText(types)) {
    call.write('"');
    const close = yield* input.until(closes, (text) => call.write(JSON.stringify(text).slice(1, -1)));
    if (close) call.write('"');
    return input.take(close?.length ?? 0) !== '';
  }
  let { text, marker } = yield* input.upTo(...closes, ...(call.enforced ? [] : tags.opens));
  if (marker && closes.includes(marker)) input.take(marker.length);
  else {
    const [value = ''] = text.split(tags.end, 1);
    if (call.enforced || (!marker && value === text && input.ending !== 'token')) return false;
    input.giveBack(text.slice(value.length));
    text = value;
  }
  if (marker !== closes[0] && (tags.close.startsWith('\n') || !closes.includes(marker ?? '')))
    text = text.replace(/\n$/, '');
  call.write(typed(text, types));
  return true;
}

const isText = (types: string[] | undefined) => types?.every((type) => type === 'string');

/** The JSON for a value's text. Without `types` it is meant as JSON. Where a string is allowed, it is one unless it reads as another of the types. */
function typed(text: string, types: string[] | undefined): string {
  const quoted = JSON.stringify(text);
  if (isText(types)) return quoted;
  const word = text.trim().toLowerCase();
  const isNumeric = types?.includes('integer') || types?.includes('number');
  if (types?.includes('boolean') && (isNumeric ? /^(true|false)$/ : /^(true|false|1|0)$/).test(word)) {
    return String(word === 'true' || word === '1');
  }
  const written = readJson(text) ? text.trim().replace(/[\r\n]/g, '') : literalToJson(word === 'null' ? word : text);
  const document = readJson(written);
  if (!written || !document) return quoted;
  if (!types?.includes('string')) return written;
  const type = typeOf(document.value);
  const fits = types.includes(type) || (type === 'integer' && isNumeric);
  return fits && type !== 'string' && word !== 'none' ? written : quoted;
}

/** A value with the `middle` before it. */
function valueShapes(tags: Tags, parameters: Parameters, path: JsonPath): Shape {
  const { middle, jsonMiddle = middle } = tags;
  const branches = parameters.branchesAt(path);
  const takesText = (branch: Branch) => typesOf(branch).length === 0 || typesOf(branch).includes('string');
  if (!branches.some(takesText)) return sequence(jsonMiddle, valueShape(parameters, path));
  const shapes = branches.flatMap((branch): (Shape | string)[] => {
    const values = listed(branch)?.map((each) =>
      typeof each === 'string' ? middle + each : jsonMiddle + toJson(each),
    );
    if (values) return values;
    const type = typesOf(branch).filter((each) => each !== 'string');
    const schema = toJson({ ...branch.keywords, type });
    return [
      ...(takesText(branch) ? [sequence(middle, regex(stringPattern(branch, tags.close.trim())))] : []),
      ...(type.length > 0 ? [sequence(jsonMiddle, json(parameters.standalone(schema)))] : []),
    ];
  });
  return either(...shapes);
}
