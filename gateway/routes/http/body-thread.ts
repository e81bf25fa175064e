// Parses a large body on a text thread. Lists of token IDs go back as typed arrays, which cross as one block.
import { move, transferableSymbol, valueSymbol } from 'piscina';
import { ApiError } from '../../ground/errors.js';
import { excesses, isObject, JsonDocument } from '../../ground/json/document.js';
import { limits } from '../../ground/limits.js';

const utf8 = new TextDecoder('utf-8', { fatal: true });
export const BODY = 'The request body';

/** A list of integers that was taken out, and its place. All of them lie one after another in `integers`. */
export type Gap = [holder: Record<string, unknown>, key: string, length: number];

export interface ParsedBody {
  body: Uint8Array;
  value: unknown;
  gaps: Gap[];
  integers: Int32Array;
}

/** The bytes are handed over, not copied. What arrives is `parsed` itself. */
function handOver(parsed: ParsedBody): ParsedBody {
  const parcel = { [valueSymbol]: parsed, [transferableSymbol]: [parsed.body.buffer, parsed.integers.buffer] };
  return move(parcel as never) as unknown as ParsedBody;
}

export function decodeBody(body: Uint8Array | undefined): string {
  try {
    return utf8.decode(body) || '{}';
  } catch {
    throw new ApiError('invalid', `${BODY} is not UTF-8`);
  }
}

const [QUOTE, BACKSLASH, COMMA, LIST, OBJECT] = Buffer.from('"\\,[{');

/** Finds a body that is far past a limit, for which parsing would take seconds and a gigabyte. */
function screen(body: Uint8Array): string | undefined {
  // A member is a key and a value, so up to twice the limit may be counted.
  let opened = 0;
  let commas = 0;
  for (let at = 0; at < body.length; at++) {
    const byte = body[at];
    if (byte === COMMA && ++commas > limits.listItems) return excesses.items;
    if (byte !== QUOTE && byte !== LIST && byte !== OBJECT) continue;
    if (++opened > 2 * limits.jsonValues + 1) return excesses.values;
    commas = 0;
    if (byte === QUOTE) while (++at < body.length && body[at] !== QUOTE) at += Number(body[at] === BACKSLASH);
  }
  return undefined;
}

/** Every text but a batch's prompts and images may be copied several times, into hashes and templates. */
const mostCharacters = 2 * limits.promptCharacters;

const IMAGE_PARTS: unknown[] = ['image', 'image_url', 'input_image'];

function charactersBesidesBatch(body: unknown): number {
  const count = (value: unknown): number => {
    if (typeof value === 'string') return value.length;
    if (Array.isArray(value)) return value.reduce((sum: number, item) => sum + count(item), 0);
    return isObject(value) && !IMAGE_PARTS.includes(value.type) ? count(Object.entries(value)) : 0;
  };
  const isBatch = (field: unknown) => Array.isArray(field) && field.every((item) => typeof item === 'string');
  if (!isObject(body)) return count(body);
  return count(Object.values({ ...body, image_data: null }).filter((field) => !isBatch(field)));
}

export function parseBody(body: Uint8Array): ParsedBody | { problem: string } {
  const excess = screen(body);
  if (excess) return { problem: `${BODY} ${excess}` };
  try {
    const { value } = new JsonDocument(decodeBody(body), BODY);
    const gaps: Gap[] = [];
    const lists: number[][] = [];
    const visit = (holder: unknown) => {
      if (typeof holder !== 'object' || holder === null) return;
      const record = holder as Record<string, unknown>;
      for (const key of Object.keys(record)) {
        const item = record[key];
        if (!Array.isArray(item) || !item.every((each) => typeof each === 'number' && Object.is(each, each | 0)))
          visit(item);
        else if (item.length > 0) {
          gaps.push([record, key, item.length]);
          lists.push(item);
          record[key] = null;
        }
      }
    };
    visit(value);
    const characters = charactersBesidesBatch(value);
    if (characters > mostCharacters) {
      return {
        problem: `${BODY}'s ${characters} characters of text exceed any context length; the limit is ${mostCharacters}`,
      };
    }
    const integers = new Int32Array(gaps.reduce((sum, gap) => sum + gap[2], 0));
    let at = 0;
    for (const list of lists) {
      integers.set(list, at);
      at += list.length;
    }
    return handOver({ body, value, gaps, integers });
  } catch (error) {
    if (error instanceof ApiError) return { problem: error.message };
    throw error;
  }
}
