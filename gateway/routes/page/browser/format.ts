import { badge, element } from './dom.js';
import type { Session, Span } from './replies.js';

const decimals = new Intl.NumberFormat('en', { maximumFractionDigits: 3 });
const clock = new Intl.DateTimeFormat('en', { timeStyle: 'medium', hourCycle: 'h23' });
const day = new Intl.DateTimeFormat('en', { month: 'short', day: 'numeric' });

export function count(amount: number, noun: string, plural = `${noun}s`): string {
  return `${decimals.format(amount)} ${amount === 1 ? noun : plural}`;
}

/** Nothing but 0 is shown as 0. */
export function rounded(value: number): string {
  const size = Math.abs(value);
  return size >= 1e9 || (size > 0 && size < 0.001) ? value.toExponential(1) : decimals.format(value + 0);
}

/** Pointing at it shows all its digits. */
export function figure(value: number | null): HTMLElement | null {
  return value === null ? null : Object.assign(element('span', 'figure', rounded(value)), { title: `${value}` });
}

/** In the reader's zone, with the day unless that is today. */
export function time(seconds: number | null): string | null {
  if (seconds === null) return null;
  const date = new Date(seconds * 1000);
  return `${date.toDateString() === new Date().toDateString() ? '' : `${day.format(date)} `}${clock.format(date)}`;
}

export const phrases = (...parts: (string | false | null | undefined)[]) => parts.filter(Boolean).join(' · ');

export function versionName({ version, model, adapter, base_version }: Span): string {
  return `${adapter ? `${adapter} ${version} on ${base_version}` : version}${model ? ` of ${model}` : ''}`;
}

export function stateBadges({ closed, running, taken, lost, errors }: Session): HTMLElement[] {
  const problems = [...(lost ? ['lost'] : []), ...(errors.length > 0 ? [count(errors.length, 'error')] : [])];
  const state = taken ? 'taken' : closed ? 'closed' : 'open';
  return [
    running > 0 ? badge('good', `${running} running`) : badge('plain', state),
    ...problems.map((problem) => badge('warning', problem)),
  ];
}

export function rewardBadges({ rewards = {} }: Session): HTMLElement[] {
  return Object.entries(rewards).map(([name, value]) =>
    badge('plain', `${name} ${rounded(value)}`, `${name} ${value}`),
  );
}
