// Runs on a text thread: a session's exchanges, as stored and in order, go in, and a line of JSON comes out.
import { move } from 'piscina';
import { RawJson, stringifyJson } from '../../ground/json/stringify.js';
import { turnId } from './session-format.js';
import { parseExchange } from './session-record.js';
import type { SessionState } from './session-state.js';
import { summaryOf } from './summary.js';
import { columnsOf } from './turn-columns.js';

interface StoredSession {
  id: string;
  state: SessionState;
  showReward: boolean;
  exchanges: string[];
}

function turnsOf({ exchanges }: StoredSession) {
  return exchanges.map(parseExchange).flatMap((exchange) =>
    exchange.turns.map(({ message, ...turn }, choice) => ({
      id: turnId(exchange.id, choice),
      ...exchange.placement,
      created_at: exchange.createdAt,
      route: exchange.route,
      prompt_token_ids: exchange.promptIds,
      token_ids: turn.tokenIds,
      logprobs: turn.logprobs,
      ...columnsOf(turn, exchange.sampling),
      weight_versions: turn.versions,
      finish_reason: turn.finish.reason,
      sampling: new RawJson(exchange.sampling),
      message: {
        role: message.role,
        content: message.content,
        reasoning: message.reasoning,
        tool_calls: message.toolCalls,
      },
    })),
  );
}

type Turn = ReturnType<typeof turnsOf>[number];

/** The bytes are handed over, since a copy of a large text would stop the event loop. */
const line = (value: object) => move(new TextEncoder().encode(`${stringifyJson(value)}\n`)) as Uint8Array;

export function listTurns(session: StoredSession): Uint8Array {
  return line({ ...summaryOf(session.id, session.state, session.showReward), turns: turnsOf(session) });
}

/** One trajectory for each leaf. A turn is trained on in the first one that passes through it. */
export function listTrajectories(session: StoredSession): Uint8Array {
  const turns = turnsOf(session);
  const byId = new Map<string | null, Turn>(turns.map((turn) => [turn.id, turn]));
  const parents = new Set(turns.map((turn) => turn.parent));
  const claimed = new Set<Turn>();
  const trajectories = turns
    .filter((turn) => !parents.has(turn.id))
    .map((leaf) => {
      const path: Turn[] = [];
      for (let turn: Turn | undefined = leaf; turn; turn = byId.get(turn.parent)) path.unshift(turn);
      const trajectory = flatten(path, claimed);
      for (const turn of path) claimed.add(turn);
      return trajectory;
    });
  return line({ ...summaryOf(session.id, session.state, session.showReward), trajectories });
}

function flatten(path: Turn[], claimed: Set<Turn>) {
  let length = 0;
  const placed = path.map((turn) => {
    const start = length + turn.prompt_token_ids.length;
    length = start + turn.token_ids.length;
    return { turn, start, end: length };
  });
  const perToken = (output: (turn: Turn) => number[]) =>
    path.flatMap((turn) => turn.prompt_token_ids.map(() => 0).concat(output(turn)));
  const ifKnown = (name: 'tempered_logprobs' | 'raw_logprobs') =>
    path.every((turn) => turn[name]) ? perToken((turn) => turn[name] ?? []) : undefined;
  return {
    token_ids: path.flatMap((turn) => turn.prompt_token_ids.concat(turn.token_ids)),
    loss_mask: perToken((turn) => (claimed.has(turn) ? turn.loss_mask.map(() => 0) : turn.loss_mask)),
    logprobs: perToken((turn) => turn.logprobs),
    tempered_logprobs: ifKnown('tempered_logprobs'),
    raw_logprobs: ifKnown('raw_logprobs'),
    weight_versions: placed.flatMap(({ turn, start }) =>
      turn.weight_versions.map((span) => ({ ...span, start: start + span.start, end: start + span.end })),
    ),
    turns: placed.map(({ turn: { id, finish_reason, match, ambiguous, sampling }, start, end }) => {
      return { id, start, end, finish_reason, match, ambiguous, sampling };
    }),
  };
}
