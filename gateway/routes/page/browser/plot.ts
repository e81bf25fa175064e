// Reward by weight version: a line of means for each model, adapter or snapshot, over a band from least to greatest.
import { fetchRewards } from './api.js';
import { byId, element, setText } from './dom.js';
import { count, phrases, rounded } from './format.js';
import type { View } from './panel.js';
import type { VersionRewards } from './replies.js';

const HEIGHT = 190;
const MARGIN = { left: 52, right: 28, top: 10, bottom: 24 };
/** The pixels that a label on the x axis needs, and a dot. */
const ROOM = { label: 76, dot: 9 };
/** How many series colours run.css has. */
const COLOURS = 4;

const seriesOf = ({ model, adapter }: VersionRewards) => phrases(model, adapter && `adapter ${adapter}`) || 'policy';

function shape(tag: string, attributes: Record<string, string | number>, text = ''): SVGElement {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, `${value}`);
  node.textContent = text;
  return node;
}

/** In the order of their first episodes, or by number if they count. */
function labelsOf(points: VersionRewards[]): string[] {
  const labels = [...new Set(points.map((point) => point.weight_version))];
  const rank = (label: string) => (label === 'default' ? -1 : Number(label));
  return labels.some((label) => Number.isNaN(rank(label))) ? labels : labels.sort((a, b) => rank(a) - rank(b));
}

/** The range that takes in all rewards, and the round values in it. */
function axisOf(points: VersionRewards[]): { low: number; high: number; ticks: number[] } {
  const least = points.reduce((min, point) => Math.min(min, point.min_reward), Infinity);
  const most = points.reduce((max, point) => Math.max(max, point.max_reward), -Infinity);
  const room = Math.max((most - least || Math.abs(most) || 1) * 0.04, Math.abs(most) * 1e-9);
  const [low, high] = [least - room, most + room];
  const rough = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 2.5, 5].find((factor) => factor * unit >= rough) ?? 10);
  const first = Math.ceil(low / step);
  const ticks = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => (first + at) * step);
  return { low, high, ticks };
}

export class RewardPlot implements View<string, VersionRewards[]> {
  private readonly canvas = byId('plot-canvas');
  private readonly pointer = shape('line', { class: 'pointer', y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom });
  private points: VersionRewards[] = [];
  private labels: string[] = [];
  /** The version that the readout is about, if not the last. */
  private chosen: string | undefined;

  constructor() {
    const { canvas } = this;
    new ResizeObserver(() => this.paint()).observe(canvas);
    canvas.onpointermove = canvas.onpointerdown = ({ clientX }) => {
      const x = clientX - canvas.getBoundingClientRect().left;
      this.choose(Math.round((x - this.x(0)) / (this.x(1) - this.x(0) || 1)));
    };
    canvas.onpointerleave = ({ pointerType }) => pointerType === 'mouse' && this.choose(Infinity);
    canvas.onkeydown = ({ key }) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (step) this.choose(this.place + step);
    };
  }

  async load(prefix: string): Promise<VersionRewards[]> {
    // The policy comes first, and so has the first colour and the band.
    return (await fetchRewards(prefix)).versions.sort((a, b) => Number(a.model !== null) - Number(b.model !== null));
  }

  draw(points: VersionRewards[]): string {
    byId('plot').hidden = points.length === 0;
    if (JSON.stringify(points) !== JSON.stringify(this.points)) {
      this.points = points;
      this.labels = labelsOf(points);
      this.paint();
    }
    // Evaluations and teachers are drawn, but are no part of the policy's mean.
    const own = points.some(({ model }) => !model) ? points.filter(({ model }) => !model) : points;
    const episodes = own.reduce((sum, point) => sum + point.count, 0);
    if (episodes === 0) return 'No episode has a turn and a reward yet.';
    const mean = own.reduce((sum, point) => sum + point.count * point.mean_reward, 0) / episodes;
    return phrases(count(episodes, 'rewarded episode'), `mean ${rounded(mean)}`, count(own.length, 'version'));
  }

  private get place(): number {
    const at = this.chosen === undefined ? -1 : this.labels.indexOf(this.chosen);
    return at < 0 ? this.labels.length - 1 : at;
  }

  private x(place: number): number {
    const share = this.labels.length > 1 ? place / (this.labels.length - 1) : 0.5;
    return MARGIN.left + share * (this.canvas.clientWidth - MARGIN.left - MARGIN.right);
  }

  private choose(place: number): void {
    this.chosen = this.labels[Math.max(0, place)];
    for (const end of ['x1', 'x2']) this.pointer.setAttribute(end, `${this.x(this.place)}`);
    const label = this.labels[this.place];
    const facts = this.points
      .filter((point) => point.weight_version === label)
      .map((point) => {
        const range = `${rounded(point.min_reward)} to ${rounded(point.max_reward)}`;
        return `${seriesOf(point)}: mean ${rounded(point.mean_reward)} of ${count(point.count, 'episode')}, ${range}`;
      });
    const text = phrases(`Version ${label}`, ...facts);
    setText(byId('plot-readout'), text);
    Object.assign(this.canvas, { ariaValueNow: this.place, ariaValueMax: this.labels.length - 1, ariaValueText: text });
  }

  private paint(): void {
    const { points, labels } = this;
    const width = this.canvas.clientWidth;
    if (points.length === 0 || width === 0) return;
    const { low, high, ticks } = axisOf(points);
    const y = (reward: number) => MARGIN.top + ((high - reward) / (high - low)) * (HEIGHT - MARGIN.top - MARGIN.bottom);
    const svg = shape('svg', { width, height: HEIGHT });
    for (const tick of ticks) {
      svg.append(shape('line', { class: 'grid', x1: MARGIN.left, x2: width - MARGIN.right, y1: y(tick), y2: y(tick) }));
      svg.append(shape('text', { x: MARGIN.left - 8, y: y(tick) + 4, 'text-anchor': 'end' }, rounded(tick)));
    }
    const every = Math.ceil((labels.length * ROOM.label) / width);
    for (let at = 0; at < labels.length; at += every) {
      const label = (labels[at] as string).replace(/^.{2,}(.{8})$/su, '…$1');
      svg.append(shape('text', { x: this.x(at), y: HEIGHT - 5, 'text-anchor': 'middle' }, label));
    }

    const places = new Map(labels.map((label, at) => [label, this.x(at)]));
    const x = (point: VersionRewards) => places.get(point.weight_version) as number;
    const path = (some: VersionRewards[], key: `${'min' | 'mean' | 'max'}_reward`) =>
      some.map((point) => `${x(point)},${y(point[key])}`).join(' ');
    const keys = [...new Set(points.map(seriesOf))].map((series, at) => {
      const own = points.filter((point) => seriesOf(point) === series).sort((a, b) => x(a) - x(b));
      const colour = `series-${at % COLOURS}`;
      const band = `${path(own, 'max_reward')} ${path(own.toReversed(), 'min_reward')}`;
      if (at === 0) svg.append(shape('polygon', { class: `band ${colour}`, points: band }));
      svg.append(shape('polyline', { class: `mean ${colour}`, points: path(own, 'mean_reward') }));
      for (const point of own.length * ROOM.dot < width ? own : [])
        svg.append(shape('circle', { class: colour, cx: x(point), cy: y(point.mean_reward), r: at === 0 ? 2.5 : 4 }));
      return element('span', colour, series);
    });
    svg.append(this.pointer);
    this.canvas.replaceChildren(svg);
    byId('plot-legend').replaceChildren(...keys);
    this.choose(this.chosen === undefined ? Infinity : this.place);
  }
}
