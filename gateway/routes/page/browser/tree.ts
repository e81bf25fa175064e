import { badge, element, redraw, setChildren, setText } from './dom.js';
import { count, phrases, rounded, versionName } from './format.js';
import type { Session, Turn } from './replies.js';
import { isForced, type TokenPainter } from './tokens.js';

const sampledLogprobs = (turn: Turn) => turn.logprobs.filter((_, index) => !isForced(turn, index));

function tokenCounts(turns: Turn[], noun: (amount: number) => string): string {
  const sampled = turns.reduce((total, turn) => total + sampledLogprobs(turn).length, 0);
  const forced = turns.reduce((total, turn) => total + turn.token_ids.length, 0) - sampled;
  return phrases(noun(sampled), forced > 0 && count(forced, 'forced', 'forced'));
}

export function treeSummary(turns: Turn[]): string {
  const parents = new Set(turns.map((turn) => turn.parent));
  const leaves = turns.filter((turn) => !parents.has(turn.id)).length;
  const tokens = tokenCounts(turns, (amount) => count(amount, 'sampled token'));
  return phrases(count(turns.length, 'turn'), count(leaves, 'trajectory', 'trajectories'), tokens);
}

/** Draws a run of turns as one column, and indents only where the session branches. Each turn is drawn once, and kept. */
export class TurnTree {
  readonly node = element('div', 'column');
  private readonly cards = new Map<string, HTMLElement>();
  private readonly branches = new Map<string, HTMLElement>();

  constructor(private readonly painter: TokenPainter) {}

  draw(turns: Turn[], { turn_rewards: rewards = {}, untrained_turns: untrained = [] }: Session): void {
    const children = new Map<string | null, Turn[]>();
    for (const turn of turns) if (!children.get(turn.parent)?.push(turn)) children.set(turn.parent, [turn]);

    const fill = (column: Element, first: Turn[], depth: number, offset: number): void => {
      const nodes: HTMLElement[] = [];
      let next = first;
      for (let turn = next[0]; turn && next.length === 1; turn = next[0]) {
        depth++;
        const card = this.cards.get(turn.id) ?? turnCard(turn, depth, this.painter.paint(turn, offset));
        this.cards.set(turn.id, card);
        mark(card, rewards[turn.id], untrained.includes(turn.id));
        nodes.push(card);
        offset += turn.prompt_token_ids.length + turn.token_ids.length;
        next = children.get(turn.id) ?? [];
      }
      for (const [index, turn] of next.entries()) {
        const branch = this.branches.get(turn.id) ?? emptyBranch();
        this.branches.set(turn.id, branch);
        setText(branch.firstElementChild as Element, `${depth ? 'Branch' : 'Root'} ${index + 1} of ${next.length}`);
        fill(branch.lastElementChild as Element, [turn], depth, offset);
        nodes.push(branch);
      }
      setChildren(column, nodes);
    };
    fill(this.node, children.get(null) ?? [], 0, 0);
  }
}

const emptyBranch = () =>
  Object.assign(element('details', 'branch', element('summary', ''), element('div', 'column')), { open: true });

/** What the trainer says of a turn, which can change. */
function mark(card: HTMLElement, reward: number | undefined, untrained: boolean): void {
  card.classList.toggle('untrained', untrained);
  redraw(card.querySelector('.marks') as Element, [
    ...(reward === undefined ? [] : [badge('good', `reward ${rounded(reward)}`, `${reward}`)]),
    ...(untrained ? [badge('warning', 'untrained', 'Its loss mask is 0')] : []),
  ]);
}

function turnCard(turn: Turn, depth: number, tokens: HTMLElement): HTMLElement {
  const { id, route, model, match, finish_reason: finish, weight_versions: spans } = turn;
  const logprobs = sampledLogprobs(turn);
  const facts = phrases(
    tokenCounts([turn], (amount) => count(amount, 'sampled', 'sampled')),
    logprobs.length > 0 && `logprob ${logprobs.reduce((total, value) => total + value, 0).toFixed(2)}`,
    turn.token_ids.length > 0 && `version ${[...new Set(spans.map(versionName))].join(' → ')}`,
  );
  const summary = element(
    'summary',
    '',
    element('h3', '', `Turn ${depth}`),
    badge(finish === 'stop' || finish === 'tool_calls' ? 'plain' : 'warning', finish),
    match === 'partial' || match === 'unknown' ? badge('warning', `${match} history`) : '',
    turn.loose ? badge('warning', 'loose match', 'The agent sent an earlier reply back changed') : '',
    turn.ambiguous ? badge('warning', 'ambiguous parent') : '',
    turn.texts ? '' : badge('warning', 'IDs only', 'This gateway does not have its tokenizer'),
    element('span', 'marks'),
    element('span', 'more', 'Settings'),
    element('span', 'facts', facts),
  );
  const settings = { id, route, model, match, prompt_tokens: turn.prompt_token_ids.length, ...turn.sampling };
  const details = element('details', '', summary, element('pre', '', JSON.stringify(settings, null, 1)));
  const card = element('article', 'turn card', details, tokens);
  card.dataset.turn = id;
  return card;
}
