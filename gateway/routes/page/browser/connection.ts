import { NoAccess, Outage } from './api.js';
import { byId, setText } from './dom.js';
import { time } from './format.js';
import { Panel, type View } from './panel.js';

/** A panel that has waited this long for an answer is no longer current. */
const SLOW_MS = 4000;

/** Says whether what the panels show is current. The light is green only while all of it is. */
export class Connection {
  private readonly panels: Panel[] = [];
  private paused = false;

  constructor() {
    byId('pause').onclick = () => {
      this.paused = !this.paused;
      byId('pause').textContent = this.paused ? 'Resume' : 'Pause';
      this.changed();
      if (!this.paused) this.refresh();
    };
    document.addEventListener('visibilitychange', () => this.following() && this.refresh());
  }

  panel<Query, Data>(id: string, view: View<Query, Data>): Panel<Query, Data> {
    const panel = new Panel(id, view, this);
    this.panels.push(panel);
    return panel;
  }

  refresh(): void {
    for (const panel of this.panels) panel.refresh();
  }

  following(): boolean {
    return !this.paused && !document.hidden;
  }

  changed(): void {
    const outage = this.panels.find(({ problem }) => problem instanceof Outage)?.problem;
    const [tone, text] = outage ? ['bad', 'Connection lost'] : this.condition();
    byId('light').className = tone;
    setText(byId('light'), text);
    const oldest = Math.min(...this.panels.map(({ drawnAt }) => drawnAt ?? Infinity));
    const since = oldest === Infinity ? '' : ` What you see is from ${time(oldest / 1000)}.`;
    const next = this.paused ? '' : ' The page keeps trying.';
    setText(byId('outage'), outage ? `${outage.message.replace(/\.?$/, '.')}${since}${next}` : '');
  }

  private condition(): [tone: string, text: string] {
    if (this.paused) return ['plain', 'Paused'];
    if (this.panels.some(({ problem }) => problem instanceof NoAccess)) return ['warning', 'Needs a key'];
    const behind = ({ problem, askedAt }: Panel) => problem || Date.now() - (askedAt ?? Infinity) > SLOW_MS;
    return this.panels.some(behind) ? ['warning', 'Not current'] : ['good', 'Live'];
  }
}
