// The path from prompts without messages to a generation. Under a session it opens a turn, runs it and stores it.
import type { Caller } from '../generation/caller.js';
import type { Generation } from '../generation/generation.js';
import type { Model } from '../generation/model.js';
import { type Pipeline, type PromptOptions, resolvePrompts } from '../generation/pipeline.js';
import type { Prompt } from '../generation/prompt-record.js';
import { requestedBudget, type SamplingFields } from '../generation/settings/fields.js';
import { invalid } from '../ground/errors.js';
import type { Store } from '../resources/store/store.js';
import type { PlacedPrompt } from '../resources/text/images/model-images.js';
import type { TextThreads } from '../resources/text/threads.js';
import { keepTurn } from './sessions/keep-turn.js';
import { type OpenTurn, openTokenTurn } from './sessions/open-turn.js';
import { expectSameSampler, fieldsOfReplay, type RetryMarks, replayRunner } from './sessions/replay.js';
import { type Pins, RunningRequest } from './sessions/running-request.js';
import { type Placement, sessionKey, turnId } from './sessions/session-format.js';
import { TokenTree } from './sessions/token-tree.js';
import { checkRoom } from './sessions/turn-size.js';

export interface TurnOfSession {
  /** The dialect's name, and an ID for the exchange that cannot be guessed. */
  dialect: string;
  id: string;
  session: { id: string; retry: RetryMarks; keyed: boolean };
}

export interface Started {
  generation: Generation;
  /** As in `Exchange`. */
  stored?: Promise<void>;
  session?: Placement & { turns: string[] };
}

/** The steps of such a request, which a route takes in this order. */
export interface PromptPath {
  inSession: boolean;
  /** Takes the place of the request's own. */
  pinnedModel?: string;
  /** `param` is the field that has the prompts. */
  open(model: Model, prompts: PlacedPrompt[], param: string): Promise<void>;
  resolve: typeof resolvePrompts;
  start(caller: Caller, model: Model, prompts: Prompt[]): Promise<Started>;
}

export class TokenTurns {
  private readonly tree: TokenTree;
  private readonly plain: PromptPath = {
    inSession: false,
    open: async () => {},
    resolve: resolvePrompts,
    start: async (caller, model, prompts) => ({ generation: this.pipeline.start(caller, model, prompts) }),
  };

  constructor(
    private readonly pipeline: Pipeline,
    private readonly store: Store,
    threads: TextThreads,
  ) {
    this.tree = new TokenTree(store, threads);
  }

  async serve<Reply>(request: TurnOfSession | undefined, route: (path: PromptPath) => Promise<Reply>): Promise<Reply> {
    if (!request) return route(this.plain);
    const running = new RunningRequest(this.store, sessionKey(request.session.id), request.id);
    let path: SessionPath | undefined;
    try {
      // IDs do not show whether they hold earlier answers.
      const pins = await running.begin({ follows: true, keyed: request.session.keyed });
      path = new SessionPath({ pipeline: this.pipeline, store: this.store, tree: this.tree }, request, running, pins);
      return await route(path);
    } catch (error) {
      if (!path?.started) await running.end(error);
      throw error;
    }
  }
}

class SessionPath implements PromptPath {
  readonly inSession = true;
  readonly pinnedModel: string | undefined;
  /** From then on, the generation's end is the request's. */
  started = false;
  private readonly key: string;
  private turn!: OpenTurn;
  private statesLength = false;

  constructor(
    private readonly deps: { pipeline: Pipeline; store: Store; tree: TokenTree },
    private readonly request: TurnOfSession,
    private readonly running: RunningRequest,
    private readonly pins: Pins,
  ) {
    this.key = sessionKey(request.session.id);
    this.pinnedModel = pins.model;
  }

  async open(model: Model, [prompt, other]: PlacedPrompt[], param: string): Promise<void> {
    if (!prompt || other) throw invalid(param, 'must be one prompt in a session. Use n for several samples');
    const { store, tree } = this.deps;
    this.turn = await openTokenTurn(store, tree, model, { key: this.key, retry: this.request.session.retry, prompt });
    this.running.parent = this.turn.placement.parent;
    if (this.turn.replay) expectSameSampler(this.turn.replay, model);
  }

  resolve(model: Model, batch: number[][], sent: SamplingFields, options: PromptOptions): Prompt[] {
    if (sent.truncate_prompt_tokens !== undefined)
      throw invalid('truncate_prompt_tokens', 'cannot be used in a session');
    const { replay, routesEnd } = this.turn;
    const fields = { ...this.pins.over(sent), ...(replay && fieldsOfReplay(replay)) };
    this.statesLength = requestedBudget(fields) !== undefined;
    const storing = replay ? undefined : { routesEnd, inSession: true };
    return resolvePrompts(model, batch, fields, { ...options, exchangeId: this.request.id, storing });
  }

  async start(caller: Caller, model: Model, prompts: Prompt[]): Promise<Started> {
    const { store, pipeline } = this.deps;
    const { replay, replayRoutes, added, placement } = this.turn;
    if (!replay) await checkRoom(store, this.key, prompts[0] as Prompt, added, this.statesLength);
    const generation = pipeline.start(caller, model, prompts, replay && replayRunner(replay, replayRoutes));
    this.started = true;
    const id = replay?.id ?? this.request.id;
    const stored = generation.over.then(() => this.keep(id, generation));
    // A client that has hung up is not there to hear of a failure.
    stored.catch(() => {});
    return {
      generation,
      stored,
      session: { turns: generation.records.map(({ index }) => turnId(id, index)), ...placement },
    };
  }

  private keep(id: string, generation: Generation): Promise<void> {
    const { key, running, turn, request } = this;
    const { records } = generation;
    const commit = () => {
      const messages = records.map(({ wholeText }) => ({ role: 'assistant', content: wholeText }));
      return turn.commit({ id, route: request.dialect, records, messages });
    };
    const { retry } = request.session;
    return keepTurn(this.deps.store, { key, id, retry, running, generation, replayed: Boolean(turn.replay), commit });
  }
}
