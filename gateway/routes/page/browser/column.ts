import { badge, element, name, redraw, setText } from './dom.js';
import type { Episode } from './episodes.js';
import { count, phrases, rewardBadges, rounded, stateBadges, time } from './format.js';
import type { Session } from './replies.js';
import type { TokenPainter } from './tokens.js';
import { TurnTree } from './tree.js';

/** A part that opens, and stays as the reader left it while its text changes. */
class Fold {
  private readonly title = element('summary', '');
  private readonly text = element('pre', '');
  readonly node: HTMLElement;

  constructor(className: string) {
    this.node = element('details', `fold ${className}`, this.title, this.text);
  }

  fill(title: string, text: string): void {
    this.node.hidden = !text;
    setText(this.title, title);
    setText(this.text, text);
  }
}

/** An episode: a head that stays in sight, what the trainer has set, its errors, and its turns. */
export class EpisodeColumn {
  readonly node: HTMLElement;
  private readonly head = element('div', 'head');
  private readonly notes = element('div', 'badges');
  private readonly about = new Fold('about');
  private readonly errors = new Fold('errors');
  private readonly tree: TurnTree;
  private drawn = '';

  constructor(painter: TokenPainter) {
    this.tree = new TurnTree(painter);
    this.node = element('div', 'episode', this.head, this.notes, this.about.node, this.errors.node, this.tree.node);
  }

  /** `mean` is the reward of the episodes that it is compared with. */
  draw({ id, session, gone, turns, problem }: Episode, mean: number | undefined): void {
    const state = JSON.stringify([session, gone, turns.at(-1)?.id, problem, mean]);
    if (state === this.drawn) return;
    this.drawn = state;
    const states = gone || !session ? [badge('warning', 'gone', 'Deleted or expired')] : stateBadges(session);
    redraw(this.head, [name(id), element('div', 'badges', rewardOf(session?.reward ?? null, mean), ...states)]);
    const note = session ? problem : 'There is no such session. It may have been deleted, or have expired.';
    redraw(this.notes, [...(session ? rewardBadges(session) : []), ...(note ? [element('p', 'warning', note)] : [])]);
    const errors = session?.errors.map(({ code, message }) => `${code}: ${message}`) ?? [];
    this.errors.fill(`${count(errors.length, 'error')}: ${session?.errors.at(-1)?.code}`, errors.join('\n\n'));
    const started = session?.created && `started ${time(session.created)}`;
    this.about.fill(phrases('Metadata', started || undefined), session ? aboutText(session) : '');
    if (session) this.tree.draw(turns, session);
  }
}

function rewardOf(reward: number | null, mean: number | undefined): HTMLElement {
  if (reward === null) return badge('plain', 'no reward');
  const side = rounded(reward) === rounded(mean ?? reward) ? 0 : reward - (mean ?? reward);
  const node = badge(side > 0 ? 'good' : side < 0 ? 'bad' : 'plain', `reward ${rounded(reward)}`, `${reward}`);
  node.classList.add('reward');
  return node;
}

function aboutText(session: Session): string {
  const { id, group, metadata, sampling, model, weight_version, min_weight_version } = session;
  const pins = { sampling, model: model ?? undefined, weight_version, min_weight_version };
  return JSON.stringify({ id, group, updated: time(session.updated), metadata, ...pins }, null, 1);
}
