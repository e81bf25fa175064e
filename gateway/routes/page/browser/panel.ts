import { Outage } from './api.js';
import { byId } from './dom.js';

/** A part of the page with a note above it. A late reply never replaces a newer one. */
export class Panel<Data> {
  /** Its last load met an outage, and so is worth another try. */
  unanswered = false;
  private latest = 0;

  /** `draw` returns the note. */
  constructor(
    private readonly id: string,
    private readonly load: () => Promise<Data>,
    private readonly draw: (data: Data) => string,
  ) {}

  /** What it shows stays until the answer comes. Resolves to whether that was drawn. */
  async refresh(): Promise<boolean> {
    const attempt = ++this.latest;
    const [outcome] = await Promise.allSettled([this.load()]);
    if (attempt !== this.latest) return false;
    if (outcome.status === 'fulfilled') this.show(this.draw(outcome.value), 'loaded');
    else this.show(outcome.reason.message, 'failed');
    this.unanswered = outcome.status === 'rejected' && outcome.reason instanceof Outage;
    return outcome.status === 'fulfilled';
  }

  /** For other content, beside which the old must not look current. */
  replace(): void {
    this.clear('Loading…');
    this.refresh();
  }

  clear(note = ''): void {
    this.latest++;
    this.unanswered = false;
    this.show(note, 'empty');
  }

  private show(text: string, state: 'loaded' | 'failed' | 'empty'): void {
    const note = byId(`${this.id}-note`);
    note.textContent = text;
    note.classList.toggle('problem', state === 'failed');
    byId(this.id).hidden = state !== 'loaded';
  }
}
