// Rewrites the arguments of a vLLM or SGLang launch line as those of `tokenwire serve`.
import type { Option } from 'commander';
import { engineFlags } from './engine-flags.js';
import { frontEndFlags } from './front-end-flags.js';
import { ours, type Rule } from './rules.js';
import { valueSpellings } from './value-spellings.js';

export interface LaunchLine {
  args: string[];
  env: Record<string, string>;
  /** Flags that were not followed, each with the reason. Never their values, which may be secret. */
  idle: Record<string, string>;
  differs: Record<string, string>;
}

interface Flag {
  /** As it was written, without its value. */
  written: string;
  own: boolean;
  /** It is Tokenwire's business whichever engine runs the model. */
  frontEnd: boolean;
  rule: Rule;
  on: boolean;
  values: string[];
}

/**
 * Throws if any flag cannot be honoured, and names all that cannot. `options` are the command's own. If the line starts
 * another engine, that gets the flags about running the model as they were written, and judges them itself.
 */
export function readLaunchLine(words: string[], options: readonly Option[]): LaunchLine {
  const has = (name: string) =>
    words.some((word) => word.split('=')[0]?.replaceAll('_', '-') === `--${name}`) ||
    Boolean(process.env[options.find((option) => option.name() === name)?.envVar ?? '']);
  const { flags, models, unread, passed } = split(words, options, has('engine') && !has('engine-url'));
  const named = flags.filter(({ written }) => /^--model([-_]path)?$/.test(written)).at(-1)?.values ?? [];
  const [model, ...others] = new Set([...named, ...models]);
  if (others.length > 0) throw new Error('The line has a word that is neither the model nor the value of a flag.');

  const line: LaunchLine = { args: models.map((name) => `--model=${name}`), env: {}, idle: {}, differs: {} };
  const refusals: string[] = [];
  // Translated flags come last, so that vLLM's count of loaded adapters overrides its --max-loras for one batch.
  for (const { written, rule, on, values } of flags.toSorted((a, b) => Number(b.own) - Number(a.own))) {
    const verdict = rule.judge({ values, on, model });
    if ('refused' in verdict) refusals.push(`${written}: ${verdict.refused}`);
    else if ('idle' in verdict) line.idle[written] = verdict.idle;
    else if ('differs' in verdict) line.differs[written] = verdict.differs;
    else {
      line.args.push(...verdict.args.flatMap(respell));
      Object.assign(line.env, verdict.env);
    }
  }
  if (refusals.length > 0) throw new Error(['These flags cannot be honoured.', ...refusals].join('\n  '));
  return { ...line, args: [...line.args, ...passed.map((word) => `--engine-arg=${word}`), ...unread] };
}

/** Stops at a flag that is unknown or lacks its value, and leaves the rest for commander to complain of. */
function split(words: string[], options: readonly Option[], startsEngine: boolean) {
  const flags: Flag[] = [];
  const models: string[] = [];
  const passed: string[] = [];
  const unread = [...words];
  const valueFollows = () => unread[0] !== undefined && !/^-\D/.test(unread[0]);
  for (let word = unread[0]; word !== undefined; word = unread[0]) {
    if (!word.startsWith('-')) {
      models.push(...unread.splice(0, 1));
      continue;
    }
    // `-O3` is `-O=3`, and `--a.b c` sets one field of a JSON value.
    const [, written = '', field, inline] =
      /^(--?[\w-]+)(\.[^=]+)?(?:=(.*))?$/s.exec(word.replace(/^-O(?=\d)/, '-O=')) ?? [];
    const found = find(written, options);
    if (startsEngine && !found?.frontEnd && !/^(-h|--help)$/.test(word)) {
      passed.push(...unread.splice(0, 1));
      const takes = inline === undefined ? (found?.rule.takes ?? 'many') : 'none';
      if (takes !== 'none' && valueFollows()) passed.push(...unread.splice(0, 1));
      while (takes === 'many' && valueFollows()) passed.push(...unread.splice(0, 1));
      continue;
    }
    if (!found || (field && found.own)) break;
    const { rule, own } = found;
    if (inline !== undefined && rule.takes === 'none') throw new Error(`${written} takes no value.`);
    unread.shift();

    const values = inline === undefined ? [] : [inline];
    const needsValue = rule.takes === 'one' || rule.takes === 'many';
    // Commander gives one of our flags the next word, even if that starts with a dash.
    if (values.length === 0 && rule.takes !== 'none' && (valueFollows() || (own && needsValue))) {
      values.push(...unread.splice(0, 1));
    }
    while (rule.takes === 'many' && inline === undefined && valueFollows()) values.push(...unread.splice(0, 1));
    if (needsValue && values.length === 0) {
      if (own) return { flags, models, passed, unread: [word] };
      throw new Error(`${written} needs a value.`);
    }
    flags.push({ written, ...found, values: field ? [JSON.stringify({ [field.slice(1)]: values[0] })] : values });
  }
  return { flags, models, passed, unread };
}

/** Our own flag wins over theirs. A switch is turned off by `--no-`, and `--enable-x` also by `--disable-x`. */
function find(written: string, options: readonly Option[]): Omit<Flag, 'written' | 'values'> | undefined {
  const name = written.replace(/^--?/, '').replaceAll('_', '-');
  const lookUp = (name: string, on: boolean) => {
    const option = written.startsWith('--') ? options.find((option) => option.name() === name) : undefined;
    const frontEndRule = option ? ownRule(option, on) : frontEndFlags.get(name);
    const rule = frontEndRule ?? engineFlags.get(name);
    if (!rule || (!on && rule.takes !== 'none')) return undefined;
    return { own: Boolean(option), frontEnd: Boolean(frontEndRule), rule, on };
  };
  return (
    lookUp(name, true) ?? lookUp(name.replace(/^no-/, ''), false) ?? lookUp(name.replace(/^disable-/, 'enable-'), false)
  );
}

function ownRule(option: Option, on: boolean): Rule {
  const flag = `--${option.name()}`;
  if (option.optional && !on) return { takes: 'none', judge: () => ours(`${flag}=false`) };
  return {
    takes: option.variadic ? 'many' : option.required ? 'one' : 'optional',
    judge: ({ values }) => (values.length > 0 ? ours(...values.map((value) => `${flag}=${value}`)) : ours(flag)),
  };
}

function respell(arg: string): string[] {
  const [, name = '', value = ''] = /^--([^=]+)=(.*)$/s.exec(arg) ?? [];
  const spelling = valueSpellings.get(name);
  if (!spelling) return [arg];
  const respelled = spelling(value);
  return respelled === undefined ? [] : [`--${name}=${respelled}`];
}
