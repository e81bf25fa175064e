import type { Fleet, Worker } from './api.js';
import { count, element } from './dom.js';

const COLUMNS = ['Address', 'Condition', 'Device', 'Weight version', 'Slots in use', 'Queued'];

export function workerTable(workers: Worker[]): HTMLElement {
  const head = element('tr', '', ...COLUMNS.map((column) => element('th', '', column)));
  return element('table', '', element('thead', '', head), element('tbody', '', ...workers.map(workerRow)));
}

export function workerSummary({ workers, pause, asleep }: Fleet): string {
  const sum = (field: 'running' | 'queued') => workers.reduce((total, worker) => total + worker[field], 0);
  const facts = [count(workers.length, 'worker'), `${sum('running')} running`, `${sum('queued')} queued`];
  return [...facts, ...(pause ? [`paused (${pause})`] : []), ...(asleep ? ['asleep'] : [])].join(' · ');
}

function workerRow(worker: Worker): HTMLElement {
  const { condition, slots, running } = worker;
  const badge = element('span', `badge ${condition === 'serving' ? 'good' : 'warning'}`, condition);
  const meter = Object.assign(document.createElement('progress'), { max: slots || 1, value: running });
  const load = element('span', 'load', meter, `${running} / ${slots}`);
  const cell = (content: Node | string | null) => element('td', '', content ?? '–');
  const facts = worker.problem
    ? [Object.assign(element('td', 'reason', worker.problem), { colSpan: 4 })]
    : [worker.device, worker.weight_version, load, `${worker.queued}`].map(cell);
  return element('tr', '', cell(element('code', '', worker.address)), cell(badge), ...facts);
}
