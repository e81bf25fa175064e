import { fetchFleets } from './api.js';
import { badge, byId, element, fillTable, name, redraw } from './dom.js';
import { count, phrases } from './format.js';
import type { View } from './panel.js';
import type { Fleet, Worker } from './replies.js';

const COLUMNS = ['Address', 'Condition', 'Device', 'Weight version', 'Slots in use', 'Queued', 'Cache', 'Preemptions'];

const standstill = ({ pause, asleep }: Fleet) => phrases(pause && `paused (${pause})`, asleep && 'asleep');

export const workersView: View<true, Fleet[]> = {
  load: fetchFleets,
  draw(fleets) {
    const several = fleets.length > 1;
    const models = fleets.map((fleet, at) => ({ fleet, model: several ? (fleet.models[at] ?? '') : '' }));
    const rows = models.flatMap(({ fleet, model }) =>
      fleet.workers.map((worker) => [...(several ? [name(model)] : []), ...workerRow(worker, standstill(fleet))]),
    );
    fillTable(byId('workers-table'), [...(several ? ['Model'] : []), ...COLUMNS], rows);
    const variants = models.flatMap(({ fleet, model }) => [
      ...variantBadges('adapter', fleet.adapters, model),
      ...variantBadges('snapshot', fleet.snapshots, model),
    ]);
    redraw(byId('variants'), variants);

    const workers = fleets.flatMap((fleet) => fleet.workers);
    const sum = (field: 'running' | 'queued') => workers.reduce((total, worker) => total + worker[field], 0);
    const held = fleets.reduce((total, fleet) => total + fleet.held, 0);
    const troubles = models.map(({ fleet, model }) => {
      const serves = fleet.workers.some(({ condition }) => condition === 'serving');
      const trouble = phrases(!serves && 'none is serving', standstill(fleet));
      return trouble && model ? `${model}: ${trouble}` : trouble;
    });
    const load = [`${sum('running')} running`, `${sum('queued') + held} queued`];
    return phrases(count(workers.length, 'worker'), ...load, ...troubles);
  },
};

function variantBadges(kind: string, variants: Fleet['adapters'], model: string): HTMLElement[] {
  return variants.map(({ name, version }) => badge('plain', phrases(`${kind} ${name}`, `version ${version}`, model)));
}

function meter(share: number, label: string): HTMLElement {
  return element('span', 'load', Object.assign(document.createElement('progress'), { value: share }), label);
}

function workerRow(worker: Worker, halted: string): (Node | string | null)[] {
  const { condition, slots, running, token_usage: usage, weight_version: version } = worker;
  const state = condition === 'serving' ? halted : condition;
  const badges = [
    state ? badge('warning', state) : badge('good', 'serving'),
    ...worker.lacked_snapshots.map((snapshot) => badge('warning', `lacks ${snapshot}`)),
  ];
  const head = [element('code', '', worker.address), element('span', 'badges', ...badges)];
  if (worker.problem) return [...head, element('span', 'reason', worker.problem)];
  const cache = worker.max_total_num_tokens > 0 ? meter(usage, `${Math.round(100 * usage)}%`) : null;
  const load = meter(running / (slots || 1), `${running} / ${slots}`);
  const counts = [load, `${worker.queued}`, cache, `${worker.num_preemptions}`];
  return [...head, worker.device, version && name(version), ...counts];
}
