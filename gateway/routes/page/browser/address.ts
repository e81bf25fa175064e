// The address holds all that is shown, so that it can be shared as a link.
import { element } from './dom.js';

/** Undefined removes a field. */
export type Changes = Record<string, string | string[] | undefined>;

/** The fields that choose episodes, and a place in them. */
export const NO_EPISODES: Changes = {
  session: undefined,
  group: undefined,
  folder: undefined,
  from: undefined,
  token: undefined,
};

const fields = () => new URLSearchParams(location.hash.slice(1));

export const field = (name: string) => fields().get(name) ?? undefined;

export const fieldList = (name: string) => fields().getAll(name);

export function addressWith(changes: Changes): string {
  const next = fields();
  for (const [name, values = []] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat()) next.append(name, value);
  }
  return `#${next}`;
}

export function go(changes: Changes): void {
  location.hash = addressWith(changes);
}

/** For a change that the page shows already, and that Back should not step through. */
export function remember(changes: Changes): void {
  history.replaceState(null, '', addressWith(changes));
}

export function link(changes: Changes, ...children: (Node | string)[]): HTMLElement {
  return Object.assign(element('a', '', ...children), { href: addressWith(changes) });
}
