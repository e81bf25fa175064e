import { NoAccess, Outage } from './api.js';
import { byId, setText } from './dom.js';

/** A panel rests this long between loads, or a few times as long as its last one took. */
const REST_MS = { least: 1000, most: 4000, perMsOfLoad: 4 };

export interface View<Query, Data> {
  load(query: Query): Promise<Data>;
  /** Returns the panel's note. */
  draw(data: Data, query: Query): string;
}

/** A part of the page that keeps itself current, with a note above it. A late reply never replaces a newer one. */
export class Panel<Query = unknown, Data = unknown> {
  /** Why its last load failed. */
  problem: Error | undefined;
  /** When the load began that it is waiting for, and when it last drew. */
  askedAt: number | undefined;
  drawnAt: number | undefined;
  private query: Query | undefined;
  private latest = 0;
  private timer: number | undefined;

  constructor(
    private readonly id: string,
    private readonly view: View<Query, Data>,
    private readonly page: { following(): boolean; changed(): void },
  ) {}

  /** Undefined puts it to rest. What it showed for another query must not pass for this one's, and is greyed out. */
  show(query: Query | undefined): void {
    if (JSON.stringify(query) === JSON.stringify(this.query)) return;
    if (this.query === undefined) byId(this.id).hidden = true;
    this.query = query;
    this.problem = undefined;
    this.drawnAt = undefined;
    this.mark('Loading…', 'loading');
    this.refresh();
  }

  async refresh(): Promise<void> {
    const { query } = this;
    const attempt = ++this.latest;
    clearTimeout(this.timer);
    this.askedAt = undefined;
    if (query === undefined) return;
    const start = Date.now();
    this.askedAt = start;
    try {
      const data = await this.view.load(query);
      if (attempt !== this.latest) return;
      byId(this.id).hidden = false;
      this.mark(this.view.draw(data, query), 'current');
      this.problem = undefined;
      this.drawnAt = Date.now();
    } catch (error) {
      if (attempt !== this.latest) return;
      this.problem = error as Error;
      // The header tells of an outage, and what was drawn stays with its note.
      if (error instanceof Outage && this.drawnAt) byId(this.id).dataset.state = 'failed';
      else {
        byId(this.id).hidden = true;
        this.mark(this.problem.message, 'failed');
      }
    }
    this.askedAt = undefined;
    this.page.changed();
    // Each refusal is a line in the gateway's log.
    const wanted = this.problem instanceof NoAccess ? Infinity : (Date.now() - start) * REST_MS.perMsOfLoad;
    const rest = Math.min(REST_MS.most, Math.max(REST_MS.least, wanted));
    this.timer = setTimeout(() => this.page.following() && this.refresh(), rest);
  }

  private mark(text: string, state: 'loading' | 'current' | 'failed'): void {
    const note = byId(`${this.id}-note`);
    setText(note, text);
    note.classList.toggle('problem', state === 'failed');
    byId(this.id).dataset.state = state;
  }
}
