import { repeated } from './character-set.js';

export type NumberBounds = Partial<
  Record<'minimum' | 'maximum' | 'exclusiveMinimum' | 'exclusiveMaximum', number | bigint>
>;

/** Near a bound, a number has no exponent, and at most this many digits before and after its point. */
const WHOLE_DIGITS = 20;
const FRACTION_DIGITS = 20;

/** EBNF for the JSON numbers within the bounds, or undefined if there is none. */
export function jsonNumber(bounds: NumberBounds, integer: boolean): string | undefined {
  const { minimum = -Infinity, maximum = Infinity, exclusiveMinimum = -Infinity, exclusiveMaximum = Infinity } = bounds;
  if (
    minimum === -Infinity &&
    exclusiveMinimum === -Infinity &&
    maximum === Infinity &&
    exclusiveMaximum === Infinity
  ) {
    const whole = '"-"? ("0" | [1-9] [0-9]*)';
    return integer ? whole : `${whole} ("." [0-9]+)? ([eE] [+\\-]? [0-9] [0-9]?)?`;
  }
  const places = integer ? 0 : FRACTION_DIGITS;
  let least = leastWhere((value) => value >= Number(minimum) && value > Number(exclusiveMinimum), places);
  let most = leastWhere((value) => value > Number(maximum) || value >= Number(exclusiveMaximum), places) - 1n;
  // Many large integers round to one double, and other validators tell them apart.
  const [low, high] = [minimum, maximum].map((bound) =>
    typeof bound === 'bigint' || Number.isInteger(bound) ? BigInt(bound) * 10n ** BigInt(places) : undefined,
  );
  if (low !== undefined && low > least) least = low;
  if (high !== undefined && high < most) most = high;
  if (least > most) return undefined;
  const negative = least < 0n ? magnitudes(most < 0n ? -most : 1n, -least, places) : [];
  const positive = most >= 0n ? magnitudes(least > 0n ? least : 0n, most, places) : [];
  const lowest = Math.max(Number(minimum), Number(exclusiveMinimum));
  const highest = Math.min(Number(maximum), Number(exclusiveMaximum));
  negative.push(...farFromBounds(-highest, -lowest, integer));
  positive.push(...farFromBounds(lowest, highest, integer));
  return [...negative.map((digits) => `"-" ${digits}`), ...positive].join(' | ');
}

/** Unsigned numbers that are very large or very small, where all such lie between the bounds. */
function farFromBounds(low: number, high: number, integer: boolean): string[] {
  const long =
    high === Infinity && low < 10 ** WHOLE_DIGITS ? [`[1-9] ${repeated('[0-9]', WHOLE_DIGITS, Infinity)}`] : [];
  if (integer) return long;
  const mantissa = '[1-9] ("." [0-9]+)? [eE]';
  const large = high === Infinity && low < 1 ? [`${mantissa} "+"? [0-9] [0-9]?`] : [];
  const small = low <= 0 && high > 1 - Number.EPSILON ? [`${mantissa} "-" ("0"? [2-9] | [1-9] [0-9])`] : [];
  return [...long, ...large, ...small];
}

/** The least count of 10^-places for which a rising condition holds, judged on the double that a validator reads. */
function leastWhere(holds: (value: number) => boolean, places: number): bigint {
  let high = 10n ** BigInt(WHOLE_DIGITS + places);
  let low = -high;
  while (high - low > 1n) {
    const middle = (low + high) / 2n;
    if (holds(Number(`${middle}e-${places}`))) high = middle;
    else low = middle;
  }
  return high;
}

/** Alternatives for the unsigned numbers from `least` to `most`, which count 10^-places. */
function magnitudes(least: bigint, most: bigint, places: number): string[] {
  const [low, high] = [least, most].map((value) => String(value).padStart(places + 1, '0')) as [string, string];
  if (low.length === high.length) return [between(low, high, places)];
  const alternatives = [
    between(low, '9'.repeat(low.length), places),
    between('1'.padEnd(high.length, '0'), high, places),
  ];
  if (high.length - low.length < 2) return alternatives;
  const digits = repeated('[0-9]', low.length - places, high.length - places - 2);
  return [...alternatives, `[1-9] ${digits} ${anyDigits(places, places)}`];
}

/** Digit strings from `low` to `high`, of one length, whose last `places` digits follow a point. */
function between(low: string, high: string, places: number): string {
  if (/^0*$/.test(low) && /^9*$/.test(high)) return anyDigits(low.length, places);
  const first = Number(low[0]);
  const last = Number(high[0]);
  const lowRest = low.slice(1);
  const highRest = high.slice(1);
  const rest = low.length - 1;
  const alternatives =
    first === last
      ? [`"${first}" ${between(lowRest, highRest, places)}`]
      : [
          `"${first}" ${between(lowRest, '9'.repeat(rest), places)}`,
          `"${last}" ${between('0'.repeat(rest), highRest, places)}`,
          ...(last - first > 1 ? [`[${first + 1}-${last - 1}] ${anyDigits(rest, places)}`] : []),
        ];
  const digits = `(${low.length === places ? '"." ' : ''}(${alternatives.join(' | ')}))`;
  // A fraction may stop wherever the zeros that it leaves out would do.
  return low.length <= places && /^0*$/.test(low) ? `${digits}?` : digits;
}

function anyDigits(count: number, places: number): string {
  if (count < places) return repeated('[0-9]', 0, count);
  const whole = repeated('[0-9]', count - places, count - places);
  return places > 0 ? `${whole} ("." ${repeated('[0-9]', 1, places)})?` : whole;
}
