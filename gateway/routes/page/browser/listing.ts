// A page of a run's groups or sessions. The gateway orders and filters them, so a page costs the same in any run.
import { addressWith, type Changes, field, link, NO_EPISODES } from './address.js';
import { fetchGroups, fetchSessions } from './api.js';
import { badge, byId, element, fillTable, name, redraw } from './dom.js';
import { count, figure, rewardBadges, rounded, stateBadges, time } from './format.js';
import type { View } from './panel.js';
import type { Group, Paged, Session } from './replies.js';

const ROWS = 50;

export const listQuery = () => ({
  list: field('list'),
  prefix: field('prefix') ?? '',
  order: field('order') ?? '-created',
  after: field('after'),
  state: field('state'),
  by: field('by') ?? 'folder',
});

type ListQuery = ReturnType<typeof listQuery>;
type Listed = Paged & ({ groups: Group[] } | { sessions: Session[] });

export const listView: View<ListQuery, Listed> = {
  /** Unless the address says which, it is the groups if there are any. */
  async load({ list, state, by, ...shared }) {
    const groups = list === 'sessions' ? undefined : await fetchGroups({ ...shared, by, limit: ROWS });
    return groups && (groups.total || list) ? groups : fetchSessions({ ...shared, state, limit: ROWS });
  },

  draw(listed, query) {
    const grouped = 'groups' in listed;
    const list = grouped ? 'groups' : 'sessions';
    const rows = grouped ? groupRows(listed.groups, query) : listed.sessions.map((each) => sessionRow(each, query));
    const sorted = (label: string, key: string) => orderLink(label, key, query.order, list);
    const middle = grouped
      ? ['Finished', sorted('Mean reward', 'reward'), 'Least to greatest', 'Version', 'Staleness']
      : [sorted('Reward', 'reward'), 'Group', 'Turns'];
    const times = [sorted('Started', 'created'), sorted('Updated', 'updated')];
    fillTable(byId('list-table'), [sorted(grouped ? 'Group' : 'Session', 'id'), ...middle, 'State', ...times], rows);
    byId('listing').dataset.list = list;
    byId('list').hidden = rows.length === 0 && !query.after;
    redraw(byId('list-pager'), [
      ...(query.after ? [link({ after: undefined }, 'First page')] : []),
      ...(listed.next ? [link({ list, after: listed.next }, 'Next page')] : []),
    ]);
    const noun = grouped ? 'group' : 'session';
    if (!listed.next && !query.after) return count(rows.length, noun);
    return listed.total === undefined
      ? `${count(rows.length, noun)} on this page`
      : `${rows.length} of ${count(listed.total, noun)}`;
  },
};

export function linkListTabs(): void {
  for (const list of ['groups', 'sessions'])
    byId<HTMLAnchorElement>(`${list}-tab`).href = addressWith({ list, after: undefined });
}

function orderLink(label: string, key: string, order: string, list: string): HTMLElement {
  const [first, second] = key === 'id' ? [key, `-${key}`] : [`-${key}`, key];
  const arrow = { [key]: ' ↑', [`-${key}`]: ' ↓' }[order] ?? '';
  return link({ list, order: order === first ? second : first, after: undefined }, label + arrow);
}

/** It names the group and not its episodes, so it holds while those come and go. */
function groupAddress(group: string | number, folder: string, { by }: ListQuery): Changes {
  return { ...NO_EPISODES, group: `${group}`, folder: by === 'folder' ? folder : undefined };
}

function sessionRow(session: Session, query: ListQuery) {
  const { id, group } = session;
  const folder = id.slice(0, Math.max(query.prefix.length, id.lastIndexOf('/') + 1));
  return [
    link({ ...NO_EPISODES, session: id }, name(id)),
    element('span', 'badges', figure(session.reward) ?? '–', ...rewardBadges(session).slice(0, 3)),
    group === null ? null : link(groupAddress(group, folder, query), name(`${group}`)),
    `${session.turns}`,
    element('span', 'badges', ...stateBadges(session)),
    time(session.created),
    time(session.updated),
  ];
}

function groupRows(groups: Group[], query: ListQuery) {
  const least = Math.min(0, ...groups.map((group) => group.min_reward ?? 0));
  const width = Math.max(0, ...groups.map((group) => group.max_reward ?? 0)) - least || 1;
  return groups.map((group) => {
    const { prefix, staleness, weight_version: version } = group;
    const title = link(groupAddress(group.group, prefix, query), name(`${group.group}`));
    return [
      element('span', 'titled', title, prefix === query.prefix ? '' : name(prefix)),
      `${group.finished} / ${group.count}`,
      figure(group.mean_reward),
      spread(group, (reward) => `${(100 * (reward - least)) / width}%`),
      version && name(version),
      staleness === null ? null : badge(staleness ? 'warning' : 'good', `${staleness}`, 'Updates since it was sampled'),
      element('span', 'badges', ...groupBadges(group)),
      time(group.created),
      time(group.updated),
    ];
  });
}

/** A bar from the least reward to the greatest, with a dot at the mean. */
function spread({ min_reward: min, mean_reward: mean, max_reward: max }: Group, place: (reward: number) => string) {
  if (min === null || mean === null || max === null) return null;
  const bar = element('span', 'bar');
  for (const [key, reward] of Object.entries({ min, mean, max })) bar.style.setProperty(`--${key}`, place(reward));
  return element('span', 'spread', element('span', '', rounded(min)), bar, element('span', '', rounded(max)));
}

function groupBadges({ count, closed, finished, taken, lost, min_reward, max_reward }: Group): HTMLElement[] {
  const state = taken > 0 ? 'taken' : finished === count ? 'finished' : closed === count ? 'closed' : 'open';
  const flat = count > 1 && finished === count && min_reward === max_reward;
  return [
    badge(state === 'finished' ? 'good' : 'plain', state),
    ...(lost > 0 ? [badge('warning', `${lost} lost`)] : []),
    ...(flat ? [badge('plain', 'equal rewards', 'No episode has an advantage')] : []),
  ];
}
