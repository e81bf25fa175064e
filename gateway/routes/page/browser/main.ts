import { fetchFleet, fetchSession, fetchSessions, type SessionEntry, useKey } from './api.js';
import { TokenCursor } from './cursor.js';
import { byId, count } from './dom.js';
import { Panel } from './panel.js';
import { episode, linkTo, sessionTable } from './sessions.js';
import { TokenPainter } from './tokens.js';
import { treeSummary } from './tree.js';
import { workerSummary, workerTable } from './workers.js';

const REFRESH_MS = 1000;

/** The address holds what is shown, so that it can be shared as a link. */
const address = () => new URLSearchParams(location.hash.slice(1));
const prefix = () => address().get('prefix') ?? '';
const shown = () => address().getAll('session');

const workers = new Panel('workers', fetchFleet, (fleet) => {
  byId('workers').replaceChildren(workerTable(fleet));
  return workerSummary(fleet);
});

/** The list's pages so far, and where the next one starts. */
let listed: { prefix: string; sessions: SessionEntry[]; next: string | null } | undefined;
const list = new Panel(
  'list',
  async () => {
    const before = listed;
    const wanted = prefix();
    const { sessions, next } = await fetchSessions(wanted, before?.next ?? '');
    return { prefix: wanted, sessions: [...(before?.sessions ?? []), ...sessions], next };
  },
  (pages) => {
    listed = pages;
    byId('list-table').replaceChildren(sessionTable(pages.sessions, pages.prefix));
    byId('more').hidden = pages.next === null;
    return count(pages.sessions.length, 'session') + (pages.next === null ? '' : ', and more');
  },
);

const cursor = new TokenCursor(byId('tree'), byId('token-detail'));
const sessions = new Panel(
  'session',
  () => Promise.all(shown().map(fetchSession)),
  (loaded) => {
    const turns = loaded.flatMap((session) => session.turns);
    const painter = new TokenPainter(turns);
    byId('legend').replaceChildren(...painter.legends());
    byId('tree').replaceChildren(...loaded.map((session) => episode(session, painter)));
    cursor.follow(painter);
    return treeSummary(turns);
  },
);

function showList(): void {
  listed = undefined;
  byId<HTMLInputElement>('prefix').value = prefix();
  list.replace();
}

function showSessions(): void {
  byId<HTMLInputElement>('session-id').value = shown().length === 1 ? (shown()[0] as string) : '';
  if (shown().length > 0) sessions.replace();
  else sessions.clear();
}

function onSubmit(formId: string, inputId: string, action: (value: string) => void): void {
  byId(formId).addEventListener('submit', (event) => {
    event.preventDefault();
    action(byId<HTMLInputElement>(inputId).value);
  });
}

onSubmit('key-form', 'key', (key) => {
  useKey(key);
  workers.replace();
  showList();
  showSessions();
});
onSubmit('list-form', 'prefix', (text) => {
  history.pushState(null, '', linkTo(text, shown()));
  showList();
});
onSubmit('session-form', 'session-id', (id) => {
  history.pushState(null, '', linkTo(prefix(), [id.trim()]));
  showSessions();
});
byId('more').onclick = () => list.refresh();
byId('least-likely').onclick = () => cursor.toLeastLikely();
addEventListener('hashchange', () => {
  if (listed?.prefix !== prefix()) showList();
  showSessions();
});

showList();
showSessions();
for (;;) {
  if (!document.hidden && (await workers.refresh())) {
    for (const panel of [list, sessions]) if (panel.unanswered) panel.replace();
  }
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
