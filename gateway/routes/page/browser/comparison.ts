// Episodes side by side.
import { field, fieldList, link } from './address.js';
import { EpisodeColumn } from './column.js';
import { TokenCursor } from './cursor.js';
import { byId, redraw, setChildren } from './dom.js';
import { type Episode, Episodes } from './episodes.js';
import { count, phrases, rounded } from './format.js';
import type { View } from './panel.js';
import { TokenPainter } from './tokens.js';
import { treeSummary } from './tree.js';

/** A larger group is drawn a page at a time. Its figures are of all of it. */
const COLUMNS = 16;

/** Undefined if the address chooses no episodes. */
export function comparisonQuery() {
  const [ids, group] = [fieldList('session').filter(Boolean), field('group')];
  if (ids.length === 0 && group === undefined) return undefined;
  const choice = { ids, group, folder: field('folder'), prefix: field('prefix') ?? '' };
  return { choice, from: Math.max(0, Math.floor(Number(field('from'))) || 0), best: field('sort') === 'reward' };
}

type Query = NonNullable<ReturnType<typeof comparisonQuery>>;

interface Loaded {
  all: Episode[];
  from: number;
  shown: Episode[];
}

const byName = new Intl.Collator('en', { numeric: true });
const rewardOf = ({ session }: Episode) => session?.reward ?? -Number.MAX_VALUE;

export class Comparison implements View<Query, Loaded> {
  readonly cursor = new TokenCursor(byId('tree'), byId('token-detail'));
  private episodes: Episodes | undefined;
  private drawnFor: Query | undefined;
  private painter = new TokenPainter();
  private columns = new Map<Episode, EpisodeColumn>();
  private summary = { of: '', text: '' };

  async load({ choice, best, ...query }: Query): Promise<Loaded> {
    if (this.episodes?.choice !== choice) this.episodes = new Episodes(choice);
    const all = await this.episodes.list();
    if (choice.group !== undefined) all.sort((a, b) => byName.compare(a.id, b.id));
    if (best) all.sort((a, b) => rewardOf(b) - rewardOf(a));
    const from = query.from < all.length ? query.from : 0;
    const shown = all.slice(from, from + COLUMNS);
    await Promise.all(shown.map((episode) => episode.readTurns()));
    return { all, from, shown };
  }

  draw({ all, from, shown }: Loaded, query: Query): string {
    if (query !== this.drawnFor) {
      this.drawnFor = query;
      this.painter = new TokenPainter();
      this.cursor.follow(this.painter);
      byId('tree').replaceChildren();
      this.columns.clear();
    }
    const present = all.flatMap(({ gone, session }) => (gone || !session ? [] : session));
    const rewards = present.flatMap(({ reward }) => reward ?? []).sort((a, b) => a - b);
    const mean = rewards.length > 1 ? rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length : undefined;

    this.columns = new Map(shown.map((each) => [each, this.columns.get(each) ?? new EpisodeColumn(this.painter)]));
    for (const [episode, column] of this.columns) column.draw(episode, mean);
    const nodes = [...this.columns.values()].map(({ node }) => node);
    setChildren(byId('tree'), nodes);
    redraw(byId('legend'), this.painter.legends());
    const page = (start: number, label: string) => link({ from: `${start}`, token: undefined }, label);
    redraw(byId('session-pager'), [
      ...(from > 0 ? [page(Math.max(0, from - COLUMNS), 'Previous')] : []),
      ...(from + COLUMNS < all.length ? [page(from + COLUMNS, 'Next')] : []),
    ]);
    this.cursor.restore();

    if (all.length === 0) return 'This group has no episode. They may have been deleted, or have expired.';
    return phrases(
      all.length > 1 && count(present.length, 'episode'),
      all.length > present.length && `${all.length - present.length} gone`,
      mean !== undefined &&
        `mean reward ${rounded(mean)}, ${rounded(rewards[0] ?? 0)} to ${rounded(rewards.at(-1) ?? 0)}`,
      `${shown.length < all.length ? `showing ${from + 1} to ${from + shown.length}: ` : ''}${this.summarize(shown)}`,
    );
  }

  /** It goes over every token, so it is kept until a turn is added. */
  private summarize(shown: Episode[]): string {
    const of = shown.map(({ turns }) => turns.at(-1)?.id).join(' ');
    if (of !== this.summary.of || !this.summary.text)
      this.summary = { of, text: treeSummary(shown.flatMap(({ turns }) => turns)) };
    return this.summary.text;
  }
}
