import { Counter, Gauge, type Registry } from 'prom-client';
import { conditions, type Roster } from './roster.js';

/** Registers the pool's series, and returns the one that is counted and not read off. */
export function registerPoolMetrics(registry: Registry, roster: Roster, held: () => number) {
  const registers = [registry];
  new Gauge({
    name: 'tokenwire_gateway_workers',
    help: 'Workers by condition',
    labelNames: ['condition'],
    registers,
    collect() {
      for (const condition of conditions) this.set({ condition }, 0);
      for (const member of roster.members.values()) this.inc({ condition: roster.conditionOf(member) });
    },
  });
  new Gauge({
    name: 'tokenwire_gateway_held_jobs',
    help: 'Prompts that wait in the gateway because no worker can take them',
    registers,
    collect() {
      this.set(held());
    },
  });
  const failovers = new Counter({
    name: 'tokenwire_gateway_failovers_total',
    help: 'Sequences that left a worker to continue on another',
    labelNames: ['reason'],
    registers,
  });
  for (const reason of ['crash', 'hang', 'gap', 'drain', 'overloaded', 'unavailable']) failovers.inc({ reason }, 0);
  return { failovers };
}
