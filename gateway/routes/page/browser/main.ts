// Ties the controls to the address, and the address to the panels.
import { addressWith, type Changes, field, go, NO_EPISODES, remember } from './address.js';
import { useKey } from './api.js';
import { Comparison, comparisonQuery } from './comparison.js';
import { Connection } from './connection.js';
import { byId, name } from './dom.js';
import { phrases } from './format.js';
import { linkListTabs, listQuery, listView } from './listing.js';
import { RewardPlot } from './plot.js';
import { workersView } from './workers.js';

const connection = new Connection();
const comparison = new Comparison();
const workers = connection.panel('workers', workersView);
const plot = connection.panel('plot', new RewardPlot());
const list = connection.panel('list', listView);
const episodes = connection.panel('session', comparison);

const input = (id: string) => byId<HTMLInputElement>(id);
const shadings = [...byId('shading').querySelectorAll('input')];

/** Each checkbox's field in the address, and the state in which the field is there, with that value. */
const SWITCHES = [
  { id: 'by', checked: false, value: 'name' },
  { id: 'sort', checked: true, value: 'reward' },
  { id: 'prompts', checked: false, value: 'hidden' },
];

function showAddress(): void {
  const chosen = comparisonQuery();
  const prefix = field('prefix') ?? '';
  byId('run').hidden = Boolean(chosen);
  byId('comparison').hidden = !chosen;
  input('prefix').value = prefix;
  input('state').value = field('state') ?? '';
  for (const { id, checked, value } of SWITCHES) input(id).checked = (field(id) === value) === checked;
  for (const [at, shading] of shadings.entries())
    if (at === 0 || shading.value === field('shading')) shading.checked = true;
  byId<HTMLAnchorElement>('back').href = addressWith(NO_EPISODES);
  linkListTabs();

  const { ids = [], group, folder } = chosen?.choice ?? {};
  const title = group === undefined ? ids.join(', ') : phrases(folder, `group ${group}`);
  byId('session-title').replaceChildren(name(title));
  document.title = phrases(title || prefix, 'Tokenwire');

  workers.show(true);
  plot.show(chosen ? undefined : prefix);
  list.show(chosen ? undefined : listQuery());
  episodes.show(chosen);
}

function onSubmit(id: string, action: (value: string) => void): void {
  input(id).form?.addEventListener('submit', (event) => {
    event.preventDefault();
    action(input(id).value);
  });
}

const relist = (changes: Changes) => go({ ...changes, after: undefined });

onSubmit('key', (key) => {
  useKey(key);
  connection.refresh();
});
onSubmit('prefix', (prefix) => relist({ prefix: prefix || undefined }));
onSubmit('session-id', (id) => go({ ...NO_EPISODES, session: id.trim() }));
input('state').onchange = () => relist({ list: 'sessions', state: input('state').value || undefined });
for (const { id, checked, value } of SWITCHES) {
  input(id).onchange = () => {
    remember({ [id]: input(id).checked === checked ? value : undefined, ...(id === 'by' && { after: undefined }) });
    showAddress();
  };
}
byId('shading').onchange = ({ target }) => {
  remember({ shading: (target as HTMLInputElement).value });
  showAddress();
};
byId('least-likely').onclick = () => comparison.cursor.toLeastLikely();
// The next page is read from its top.
byId('list-pager').onclick = () => byId('listing').scrollIntoView();
addEventListener('hashchange', showAddress);
showAddress();
