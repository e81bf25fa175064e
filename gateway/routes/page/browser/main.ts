import { fetchFleet, fetchTurns, useKey } from './api.js';
import { byId } from './dom.js';
import { TokenPainter } from './tokens.js';
import { treeSummary, turnTree } from './tree.js';
import { workerSummary, workerTable } from './workers.js';

const REFRESH_MS = 2000;

/** Returns a function that reloads a panel. `draw` returns its note. A late reply never replaces a newer one. */
function panel<Data>(id: string, load: () => Promise<Data>, draw: (data: Data) => string): () => Promise<void> {
  let latest = 0;
  return async () => {
    const attempt = ++latest;
    const [outcome] = await Promise.allSettled([load()]);
    if (attempt !== latest) return;
    const loaded = outcome.status === 'fulfilled';
    const note = byId(`${id}-note`);
    note.textContent = loaded ? draw(outcome.value) : outcome.reason.message;
    note.classList.toggle('problem', !loaded);
    byId(id).hidden = !loaded;
  };
}

const reloadWorkers = panel('workers', fetchFleet, (fleet) => {
  byId('workers').replaceChildren(workerTable(fleet.workers));
  return workerSummary(fleet);
});

/** The address holds the session's ID, so that it can be shared as a link. */
const sessionId = () => new URLSearchParams(location.hash.slice(1)).get('session') ?? '';

const reloadSession = panel(
  'session',
  () => fetchTurns(sessionId()),
  (turns) => {
    const painter = new TokenPainter(turns);
    byId('legend').replaceChildren(...painter.legends());
    byId('tree').replaceChildren(turnTree(turns, painter));
    byId('tree').onpointerover = (event) => {
      const detail = painter.describe(event.target);
      if (detail) byId('token-detail').textContent = detail;
    };
    return treeSummary(turns);
  },
);

function showSession(): void {
  if (!sessionId()) return;
  byId<HTMLInputElement>('session-id').value = sessionId();
  reloadSession();
}

function onSubmit(formId: string, inputId: string, action: (value: string) => void): void {
  byId(formId).addEventListener('submit', (event) => {
    event.preventDefault();
    action(byId<HTMLInputElement>(inputId).value);
  });
}

onSubmit('key-form', 'key', (key) => {
  useKey(key);
  reloadWorkers();
  showSession();
});
onSubmit('session-form', 'session-id', (id) => {
  history.pushState(null, '', `#${new URLSearchParams({ session: id.trim() })}`);
  showSession();
});
addEventListener('hashchange', showSession);

showSession();
for (;;) {
  if (!document.hidden) await reloadWorkers();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
