// What can become of a flag of vLLM's or SGLang's.

export type Verdict =
  /** Our own flags or variables do the same. */
  | { args: string[]; env?: Record<string, string> }
  /** It changes no result here, and why. */
  | { idle: string }
  /** It is not followed, which may show in rounding, order or the random draw, and what happens instead. */
  | { differs: string }
  /** It cannot be honoured, and what to do instead. */
  | { refused: string };

export interface Given {
  values: string[];
  /** False for the `--no-` form of a switch. */
  on: boolean;
  model: string | undefined;
}

export interface Rule {
  /** How many values follow the flag. */
  takes: 'none' | 'one' | 'optional' | 'many';
  judge(given: Given): Verdict;
}

/** The key has the flags' names without their dashes, separated by white space. */
export type Rules = Record<string, Rule>;

export const idle = (reason: string): Verdict => ({ idle: reason });
export const differs = (how: string): Verdict => ({ differs: how });
export const refused = (way: string): Verdict => ({ refused: way });
export const ours = (...args: string[]): Verdict => ({ args });

export const toggle = (on: Verdict, off = idle('is off already')): Rule => ({
  takes: 'none',
  judge: (given) => (given.on ? on : off),
});

export const byValue = (judge: (value: string, given: Given) => Verdict): Rule => ({
  takes: 'one',
  judge: (given) => judge(given.values[0] ?? '', given),
});

export const anyValue = (verdict: Verdict): Rule => byValue(() => verdict);
export const anyValues = (verdict: Verdict): Rule => ({ takes: 'many', judge: () => verdict });
export const renamed = (flag: string): Rule => byValue((value) => ours(`--${flag}=${value}`));

/** Only the values that ask for what happens here anyway pass. */
export const only = (neutral: string[], way: string): Rule =>
  byValue((value) => (neutral.includes(value.trim()) ? idle('is so already') : refused(way)));

export const builtIn = idle('needs no flag');
export const alwaysOn = toggle(builtIn, idle('cannot be turned off, and changes no token'));

/** How a JSON setting says nothing. */
export const EMPTY = ['{}', ''];

export const byName = (...tables: Rules[]) =>
  new Map<string, Rule>(
    tables.flatMap(Object.entries).flatMap(([names, rule]) => names.split(/\s+/).map((name) => [name, rule] as const)),
  );
