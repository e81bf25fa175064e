import { z } from 'zod';
import { ApiError, invalid } from './errors.js';
import { isObject } from './json/document.js';

/** Objects of settings within a body, whose fields are treated like the body's own. */
const nestedSettings = 'sampling_params';

/** Parses a part of a request, or throws a 400 that names the first field at fault. */
export function validate<Schema extends z.ZodType>(schema: Schema, input: unknown): z.output<Schema> {
  const result = schema.safeParse(withoutNulls(input));
  if (result.success) return result.data;
  const { path, message } = mostSpecific(result.error.issues[0] as z.core.$ZodIssue);
  throw path.length > 0 ? invalid(z.core.toDotPath(path), message) : new ApiError('invalid', message);
}

/** The fields of a body that its schema did not take. */
export function ignoredFields(input: unknown, parsed: unknown): string[] {
  if (Array.isArray(input) && Array.isArray(parsed)) {
    return [...new Set(input.flatMap((item, index) => ignoredFields(item, parsed[index])))];
  }
  if (!isObject(input) || !isObject(parsed)) return [];
  return [
    ...Object.keys(input).filter((key) => input[key] !== null && !Object.hasOwn(parsed, key)),
    ...ignoredFields(input[nestedSettings], parsed[nestedSettings]).map((key) => `${nestedSettings}.${key}`),
  ];
}

/** A known field that would change the result and is not supported. Only the values that change nothing pass. */
export function unsupported(...neutral: unknown[]) {
  const harmless = new Set([null, false, '', [], {}, ...neutral].map((value) => JSON.stringify(value)));
  const isHarmless = (value: unknown) => harmless.has(JSON.stringify(value, noBigInts));
  // SGLang takes a list with a value for each prompt.
  return z
    .custom((value) => isHarmless(value) || (Array.isArray(value) && value.every(isHarmless)), 'is not supported')
    .optional()
    .describe('Not supported');
}

const noBigInts = (_key: string, value: unknown) => (typeof value === 'bigint' ? String(value) : value);

function withoutNulls(input: unknown): unknown {
  if (!isObject(input)) return input;
  const entries = Object.entries(input).filter(([, value]) => value !== null);
  return Object.fromEntries(
    entries.map(([key, value]) => {
      if (key !== nestedSettings) return [key, value];
      return [key, Array.isArray(value) ? value.map(withoutNulls) : withoutNulls(value)];
    }),
  );
}

/** For a union, the complaint of the alternative that the input came closest to. */
function mostSpecific(issue: z.core.$ZodIssue): Pick<z.core.$ZodIssue, 'path' | 'message' | 'code'> {
  if (issue.code !== 'invalid_union') return issue;
  // An alternative of the right type is closer than one of another.
  const closeness = ({ path, code }: ReturnType<typeof mostSpecific>) => 2 * path.length + Number(/^too_/.test(code));
  const closest = issue.errors
    .flatMap((alternative) => alternative.slice(0, 1).map(mostSpecific))
    .sort((a, b) => closeness(b) - closeness(a))[0];
  return closest && closeness(closest) > 0 ? { ...closest, path: [...issue.path, ...closest.path] } : issue;
}
