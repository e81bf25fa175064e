import { InvalidArgumentError, Option } from 'commander';

/** A flag that can also be set by its TOKENWIRE_* variable: `--max-model-len` by TOKENWIRE_MAX_MODEL_LEN. */
export function flag(syntax: string, description: string): Option {
  const option = new Option(syntax, description);
  return option.env(`TOKENWIRE_${option.name().toUpperCase().replaceAll('-', '_')}`);
}

/** A flag that is off unless given. Its variable may say `true` or `1`, and `false`, `0` or nothing. */
export function switchFlag(name: string, description: string): Option {
  return flag(`${name} [true|false]`, description)
    .preset('true')
    .argParser((text) => {
      if (!/^(true|1|false|0|)$/i.test(text)) throw new InvalidArgumentError('Expected true or false.');
      return /^(true|1)$/i.test(text);
    });
}

export const commaList = (text: string) => text.split(',').flatMap((item) => item.trim() || []);

/** A flag that may be repeated, take several values, or separate them with commas. */
export function listFlag(name: string, value: string, description: string): Option {
  return flag(`${name} <${value}...>`, description)
    .argParser((text, previous: string[]) => [...previous, ...commaList(text)])
    .default([], 'none');
}

export function integer(least: number, most = Number.MAX_SAFE_INTEGER) {
  return (text: string): number => {
    const value = Number(text);
    if (text.trim() && Number.isInteger(value) && value >= least && value <= most) return value;
    const range = most === Number.MAX_SAFE_INTEGER ? `of at least ${least}` : `from ${least} to ${most}`;
    throw new InvalidArgumentError(`Expected an integer ${range}.`);
  };
}

/** Parses a duration that is given in seconds, short enough for a timer. */
export function seconds(text: string): number {
  const value = Number(text);
  if (text.trim() && value >= 0 && value <= 2_000_000) return value;
  throw new InvalidArgumentError('Expected a number of seconds from 0 to 2000000.');
}

export function positiveSeconds(text: string): number {
  if (seconds(text) >= 0.001) return seconds(text);
  throw new InvalidArgumentError('Expected a number of seconds above 0.');
}
