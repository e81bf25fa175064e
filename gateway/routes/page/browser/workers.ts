import type { Fleet, Worker } from './api.js';
import { badge, count, element, table } from './dom.js';

const COLUMNS = ['Address', 'Condition', 'Device', 'Weight version', 'Slots in use', 'Queued', 'Cache', 'Preemptions'];

const standstill = ({ pause, asleep }: Fleet) => [
  ...(pause ? [`paused (${pause})`] : []),
  ...(asleep ? ['asleep'] : []),
];

export function workerTable(fleet: Fleet): HTMLElement {
  const adapters = fleet.adapters.map(({ name, version }) => badge('plain', `${name} · version ${version}`));
  return element(
    'div',
    '',
    table(
      COLUMNS,
      fleet.workers.map((worker) => workerRow(worker, standstill(fleet)[0])),
    ),
    adapters.length > 0 ? element('div', 'badges adapters', 'Adapters', ...adapters) : '',
  );
}

export function workerSummary(fleet: Fleet): string {
  const { workers, held } = fleet;
  const sum = (field: 'running' | 'queued') => workers.reduce((total, worker) => total + worker[field], 0);
  const none = workers.some(({ condition }) => condition === 'serving') ? [] : ['none is serving'];
  const load = [`${sum('running')} running`, `${sum('queued') + held} queued`];
  return [count(workers.length, 'worker'), ...none, ...load, ...standstill(fleet)].join(' · ');
}

function meter(share: number, label: string): HTMLElement {
  return element('span', 'load', Object.assign(document.createElement('progress'), { value: share }), label);
}

function workerRow(worker: Worker, halted: string | undefined): (Node | string | null)[] {
  const { condition, slots, running, token_usage: usage } = worker;
  const state = condition === 'serving' ? halted : condition;
  const head = [element('code', '', worker.address), state ? badge('warning', state) : badge('good', 'serving')];
  if (worker.problem) return [...head, element('span', 'reason', worker.problem)];
  const cache = worker.max_total_num_tokens > 0 ? meter(usage, `${Math.round(100 * usage)}%`) : null;
  const load = meter(running / (slots || 1), `${running} / ${slots}`);
  return [...head, worker.device, worker.weight_version, load, `${worker.queued}`, cache, `${worker.num_preemptions}`];
}
