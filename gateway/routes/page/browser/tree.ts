import type { Turn } from './api.js';
import { badge, count, element } from './dom.js';
import { type TokenPainter, versionName } from './tokens.js';

/** Draws a run of turns as one column, and indents only where the session branches. */
export function turnTree(turns: Turn[], painter: TokenPainter): HTMLElement {
  const children = new Map<string | null, Turn[]>();
  for (const turn of turns) if (!children.get(turn.parent)?.push(turn)) children.set(turn.parent, [turn]);

  const column = (first: Turn[], depth: number, offset: number): HTMLElement => {
    const node = element('div', 'column');
    let next = first;
    for (let turn = next[0]; turn && next.length === 1; turn = next[0]) {
      node.append(turnCard(turn, ++depth, painter.paint(turn, offset)));
      offset += turn.prompt_token_ids.length + turn.token_ids.length;
      next = children.get(turn.id) ?? [];
    }
    next.forEach((turn, index) => {
      const label = element('summary', '', `${depth ? 'Branch' : 'Root'} ${index + 1} of ${next.length}`);
      const branch = element('details', 'branch', label, column([turn], depth, offset));
      node.append(Object.assign(branch, { open: true }));
    });
    return node;
  };
  return column(children.get(null) ?? [], 0, 0);
}

export function treeSummary(turns: Turn[]): string {
  const parents = new Set(turns.map((turn) => turn.parent));
  const leaves = turns.filter((turn) => !parents.has(turn.id)).length;
  const sampled = turns.reduce((total, turn) => total + turn.token_ids.length, 0);
  const trajectories = `${leaves} ${leaves === 1 ? 'trajectory' : 'trajectories'}`;
  return `${count(turns.length, 'turn')} · ${trajectories} · ${count(sampled, 'sampled token')}`;
}

function turnCard(turn: Turn, depth: number, tokens: HTMLElement): HTMLElement {
  const finished = turn.finish_reason === 'stop' || turn.finish_reason === 'tool_calls';
  const logprob = turn.logprobs.reduce((total, value) => total + value, 0);
  const facts = [
    turn.route,
    `${turn.prompt_token_ids.length} + ${count(turn.token_ids.length, 'token')}`,
    `logprob ${logprob.toFixed(2)}`,
    ...(turn.token_ids.length ? [`version ${turn.weight_versions.map(versionName).join(' → ')}`] : []),
  ];
  const summary = element(
    'summary',
    '',
    element('h3', '', `Turn ${depth}`),
    badge(finished ? 'good' : 'warning', turn.finish_reason),
    turn.match === 'partial' || turn.match === 'unknown' ? badge('warning', `${turn.match} history`) : '',
    turn.loose ? badge('plain', 'loose match') : '',
    turn.ambiguous ? badge('warning', 'ambiguous parent') : '',
    element('span', 'facts', facts.join(' · ')),
    element('span', 'more', 'Settings'),
  );
  const settings = element('pre', '', JSON.stringify({ id: turn.id, match: turn.match, ...turn.sampling }, null, 1));
  return element('article', 'turn card', element('details', '', summary, settings), tokens);
}
