import type { Session, SessionEntry, Summary } from './api.js';
import { badge, count, element, table } from './dom.js';
import type { TokenPainter } from './tokens.js';
import { turnTree } from './tree.js';

export const linkTo = (prefix: string, ids: string[]) =>
  `#${new URLSearchParams([...(prefix ? [['prefix', prefix]] : []), ...ids.map((id) => ['session', id])])}`;

/** A group's link opens all of its episodes that are listed. */
export function sessionTable(sessions: SessionEntry[], prefix: string): HTMLElement {
  const link = (text: string, ids: string[]) => Object.assign(element('a', '', text), { href: linkTo(prefix, ids) });
  const groupLink = ({ group }: Summary) =>
    group === null
      ? null
      : link(
          `${group}`,
          sessions.flatMap((each) => (each.group === group ? each.id : [])),
        );
  return table(
    ['Session', 'Group', 'Reward', 'Turns', 'State'],
    sessions.map((session) => [
      link(session.id, [session.id]),
      groupLink(session),
      session.reward?.toString() ?? null,
      `${session.turns}`,
      element('span', 'badges', ...badges(session)),
    ]),
  );
}

export function episode(session: Session, painter: TokenPainter): HTMLElement {
  const reward = typeof session.reward === 'number' ? badge('plain', `reward ${session.reward}`) : '';
  const title = element('div', 'badges', element('code', '', session.id), reward, ...badges(session));
  const errors = session.errors.slice(0, 10).map(({ code, message }) => element('p', 'warning', `${code}: ${message}`));
  return element('div', 'episode', title, ...errors, turnTree(session.turns, painter));
}

function badges({ closed, running, lost, errors }: Summary): HTMLElement[] {
  const problems = [...(lost ? ['lost'] : []), ...(errors.length > 0 ? [count(errors.length, 'error')] : [])];
  const state = running > 0 ? badge('good', `${running} running`) : badge('plain', closed ? 'closed' : 'open');
  return [state, ...problems.map((problem) => badge('warning', problem))];
}
