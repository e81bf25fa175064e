import { createHash } from 'node:crypto';
import { Columns, scoreColumns, wants } from '../../../proto/columns.js';
import { settingBoundToOutput, v1 } from '../../../proto/contract.js';
import { Refusal, unavailable } from '../../ground/refusal.js';
import { Course, type Phase, thinkingSpansIn } from './course.js';
import { type Chunk, cellsOf, type EngineDialect, type Leg, refuser, type SampledToken } from './engine-dialect.js';
import { LabelCheck, type Labels } from './label-check.js';
import { LegLogprobs } from './leg-logprobs.js';
import { LegRoutes } from './leg-routes.js';
import { modeOf } from './logprob-kinds.js';

const { FINISH_REASON_ABORT, FINISH_REASON_LENGTH, FINISH_REASON_STOP } = v1.FinishReason;

/** How many tokens a scoring pass waits for, if somebody waits for each token, and otherwise. */
const PASS_TOKENS = { watched: 16, unwatched: 256 };
/** Where a pass reads the whole context again, it also waits for this share of it. */
const PASS_SHARE = 1 / 8;
/** How many tokens a leg has at most if they wait for its routed experts, which come at its end. */
const ROUTED_TOKENS = { watched: 64, unwatched: 256 };
/** How often a sequence starts over for the sake of its columns. Frequent updates could otherwise starve it. */
const MOST_FRESH_STARTS = 3;

export interface RemoteEngine {
  name: string;
  dialect: EngineDialect;
  /** The folder and the EOS tokens of its model. */
  folder: string;
  eosTokenIds: number[];
  routing?: v1.Routing.$Properties | null;
  /** A request whose client gave no seed goes to the engine without one. */
  skipDrawnSeeds?: boolean;
}

export type Update = v1.SequenceUpdate.$Properties;

/** What an update says beside its tokens and their columns. */
interface Outcome {
  finishReason?: v1.FinishReason;
  cachedTokens?: number;
  routes?: LegRoutes;
}

/** What all legs of one stay in the engine share. */
interface Stay {
  context: Pick<Leg, 'cacheSalt' | 'adapter'>;
  signal: AbortSignal;
  labels(): Labels;
  emit(update: Update): void;
}

/** The W3C trace context, less any part that HTTP could not carry. */
function traceHeaders({ traceparent, tracestate }: v1.Submission): Record<string, string> {
  return Object.fromEntries(
    Object.entries({ traceparent, tracestate }).filter(([, value]) => /^[\t -~]+$/.test(value)),
  );
}

/**
 * One sequence on another engine. It decides for itself where the output ends, so engines cannot differ in that.
 *
 * A token joins the output only once all its columns are known. Those that still wait for a scoring pass, or for routed
 * experts, when the sequence leaves the engine are sampled again. So a token and its columns are always of the same weights.
 */
export class RemoteSequence {
  readonly attempt: number;
  readonly outputIds: number[];
  private readonly stops: Set<number>;
  private readonly stopsAtEos: boolean;
  private scoreFrom: number | null;
  private inputRowsFrom: number;
  private announced = false;
  /** Whether the present leg's tokens all wait for its end. */
  private heldWhole = false;
  /** How often unscored tokens were dropped, in such legs and in others. */
  private freshStarts = 0;
  private setbacks = 0;

  constructor(
    private readonly engine: RemoteEngine,
    readonly submission: v1.Submission,
    private readonly choice: v1.Sequence,
    readonly arrival: number,
  ) {
    this.attempt = choice.attempt;
    this.outputIds = [...choice.outputIds];
    this.scoreFrom = choice.scoreFrom;
    this.inputRowsFrom = choice.inputRowsFrom;
    this.stops = new Set(submission.sampling.stopTokenIds);
    this.stopsAtEos = engine.eosTokenIds.every((id) => this.stops.has(id));
  }

  /** Whether the engine could not go on with it from its output, in another request. */
  get boundToOutput(): boolean {
    return settingBoundToOutput(this.submission) !== undefined && new Course(this.submission, this.outputIds).bound;
  }

  /** Undoes its last updates, which nobody has seen. */
  takeBack(updates: Update[]): void {
    this.outputIds.length = updates[0]?.start ?? this.outputIds.length;
    const routes = updates.flatMap(({ columns }) => columns ?? []).find(({ name }) => name === 'routed_experts');
    this.inputRowsFrom = routes?.start ?? this.inputRowsFrom;
    if (updates.some(({ promptScores }) => promptScores)) this.scoreFrom = this.choice.scoreFrom;
    if (updates.some(({ cachedTokens }) => cachedTokens !== undefined)) this.announced = false;
  }

  /** Throws a `Refusal` unless the engine would go on from here with our meaning of every setting. */
  check(): void {
    const { submission, stopsAtEos } = this;
    const { sampling, grammar } = submission;
    const { dialect, name } = this.engine;
    const refuse = refuser(name);
    const setting = settingBoundToOutput(submission);
    const penalty = settingBoundToOutput({ sampling });
    const forced = sampling.forcedTokenIds.length;
    const scoresOnly = forced >= sampling.maxTokens;
    // Both engines count penalties, and start a grammar, where a request's output starts. So these cannot span two legs.
    const together = `together with ${setting}`;
    refuse(
      Boolean(setting) && forced > 0 && (!scoresOnly || modeOf(sampling) === 'processed'),
      'forced_token_ids',
      together,
    );
    if (!scoresOnly || modeOf(sampling) === 'processed') {
      const late = Boolean(grammar?.afterTokenIds.length);
      refuse(this.budget !== null && Boolean(penalty || (grammar && !late)), 'thinking_token_budget', together);
      refuse(late && Boolean(penalty), 'grammar', `that starts after reasoning, together with ${penalty}`);
      refuse(Boolean(grammar?.compact), 'grammar', 'with disable_any_whitespace');
      refuse(Boolean(grammar) && !stopsAtEos, 'grammar', 'together with ignore_eos');
      refuse(
        sampling.minTokens > 0 && this.stops.size > 0 && !stopsAtEos,
        'min_tokens',
        'together with ignore_eos and stop_token_ids',
      );
    }
    refuse(forced > 0 && wants(sampling, 'sampling_mask'), 'forced_token_ids', 'together with return_sampling_mask');
    dialect.check(submission, this.scoreFrom !== null);
    if (!this.boundToOutput) return;
    // The request is not at fault, and may well succeed if it is sent again.
    const message = `The sequence was interrupted, and a ${name} worker cannot continue one with ${setting}.`;
    throw new Refusal(message, setting, v1.ErrorCode.ERROR_CODE_INTERNAL);
  }

  /** Runs to the end, or until the signal. After the signal it emits nothing, so it can be run again. */
  async run(context: Stay['context'], signal: AbortSignal, labels: Stay['labels'], emit: Stay['emit']): Promise<void> {
    this.check();
    const stay = { context, signal, labels, emit };
    const { sampling, promptIds, grammar } = this.submission;
    if (this.scoreFrom !== null) await this.scorePrompt(stay, this.scoreFrom);
    if (this.outputIds.length === sampling.maxTokens) {
      const leg = this.shortened(this.leg(stay));
      const routes = this.routesOf(leg);
      await routes?.read(this.engine.dialect, leg.inputIds.slice(0, -1));
      signal.throwIfAborted();
      return emit(this.record([], new Columns(), { finishReason: FINISH_REASON_LENGTH, routes }));
    }

    const budget = this.budget;
    const closer =
      budget === null
        ? undefined
        : (await thinkingSpansIn(this.engine.folder)).closer(
            budget,
            promptIds,
            grammar?.afterTokenIds,
            sampling.reasoning,
          );
    const course = new Course(this.submission, this.outputIds, closer);
    signal.addEventListener('abort', () => {
      if (course.outputIds.length === this.outputIds.length) return;
      if (this.heldWhole) this.freshStarts++;
      else this.setbacks++;
    });
    let finished = false;
    while (!finished) finished = await this.runLeg(stay, course);
  }

  private async scorePrompt(stay: Stay, start: number): Promise<void> {
    const { sampling, promptIds } = this.submission;
    const scores = await this.engine.dialect.score({ ...this.leg(stay), inputIds: promptIds }, start);
    stay.signal.throwIfAborted();
    this.scoreFrom = null;
    const columns = new Columns(scoreColumns(sampling), start);
    for (const score of scores) columns.push({ ...cellsOf(score, sampling.promptLogprobs), ranks: score.rank ?? 0 });
    const promptScores = { start, columns: columns.toMessages() };
    stay.emit({ attempt: this.attempt, start: this.outputIds.length, promptScores });
  }

  /** Runs the present phase to its end, and returns whether that is the sequence's too. */
  private async runLeg(stay: Stay, course: Course): Promise<boolean> {
    const { dialect } = this.engine;
    const { phase } = course;
    const leg = this.shortened(this.leg(stay, phase));
    const routes = this.routesOf(leg);
    const logprobs = new LegLogprobs(dialect, leg.submission, phase, this.freshStarts < MOST_FRESH_STARTS);
    const drawn = phase === 'free' || phase === 'grammar';
    // Such a leg could not leave the engine once it had output, and so might meet new weights with tokens unscored.
    this.heldWhole =
      drawn && (logprobs.needsPass || Boolean(routes)) && settingBoundToOutput(leg.submission) !== undefined;
    const chunks: AsyncIterable<Chunk> | Chunk[] = drawn
      ? dialect.generate({ ...leg, submission: logprobs.draw })
      : [{ tokens: course.dictated.map((id) => ({ id })) }];

    const labelCheck = new LabelCheck(this.outputIds.length);
    const pending: SampledToken[] = [];
    let cachedTokens: number | undefined;
    let finishReason: v1.FinishReason | undefined;
    let over = false;
    const release = async () => {
      const tokens = pending.splice(0);
      const passes =
        logprobs.needsPass && tokens.length > 0 ? await logprobs.score(this.leg(stay, phase), tokens) : undefined;
      stay.signal.throwIfAborted();
      const columns = logprobs.columns(tokens, this.outputIds.length, passes);
      stay.emit(this.record(tokens, columns, { finishReason, cachedTokens, routes }));
    };
    let engineEnding: string | undefined;
    for await (const chunk of chunks) {
      routes?.add(chunk);
      engineEnding ??= chunk.finish;
      // What the engine has finished is read to its end, which keeps the connection open for another request.
      if (over) continue;
      stay.signal.throwIfAborted();
      labelCheck.add(chunk, stay.labels());
      cachedTokens ??= chunk.cachedTokens;
      for (const token of chunk.tokens) {
        if (finishReason || course.phase !== phase) break;
        pending.push(token);
        course.push(token.id);
        finishReason = this.ownFinish(course.outputIds);
      }
      const spent = Boolean(routes) && chunk.finish === 'length' && pending.length === leg.maxTokens;
      if (course.phase === phase && !spent) finishReason ??= engineFinish(chunk, phase);
      over = Boolean(finishReason) || course.phase !== phase || !drawn || spent;
      if (routes || (!over && logprobs.needsPass && (this.heldWhole || pending.length < this.passTokens()))) continue;
      await release();
      if (over && !chunk.finish) break;
    }
    if (!over || (routes && drawn && !engineEnding)) throw unavailable('The engine broke off its answer.');
    if (!routes) return Boolean(finishReason);

    if (!drawn) await routes.read(dialect, leg.inputIds.concat(pending.slice(0, -1).map(({ id }) => id)));
    if (engineEnding === 'abort') {
      // Neither engine has the experts of a request that it has aborted.
      pending.length = 0;
      finishReason = FINISH_REASON_ABORT;
    }
    await release();
    return Boolean(finishReason);
  }

  private routesOf(leg: Leg): LegRoutes | undefined {
    return leg.routesFrom === undefined ? undefined : new LegRoutes(leg, this.engine.routing ?? {});
  }

  /** Tokens that wait for routed experts are lost if the sequence leaves, so their legs are short where they can be. */
  private shortened(leg: Leg): Leg {
    if (!wants(leg.submission.sampling, 'routed_experts')) return leg;
    const usual = ROUTED_TOKENS[this.submission.tokensPerUpdate > 1 ? 'unwatched' : 'watched'];
    const most = settingBoundToOutput(leg.submission) ? Infinity : Math.ceil(usual / 4 ** this.setbacks);
    const maxTokens = Math.min(leg.maxTokens, Math.max(most, 1));
    return { ...leg, maxTokens, minTokens: Math.min(leg.minTokens, maxTokens), routesFrom: this.inputRowsFrom };
  }

  /** The thinking budget, unless the output ends before that could change it. */
  private get budget(): number | null {
    const { thinkingBudget, maxTokens } = this.submission.sampling;
    return (thinkingBudget ?? Infinity) < maxTokens ? thinkingBudget : null;
  }

  /** Each setback makes the passes shorter, so that a sequence gets on however often it is interrupted. */
  private passTokens(): number {
    const { tokensPerUpdate, promptIds } = this.submission;
    const share = this.engine.dialect.scoresFromCache ? 0 : (promptIds.length + this.outputIds.length) * PASS_SHARE;
    return Math.max(tokensPerUpdate > 1 ? PASS_TOKENS.unwatched : PASS_TOKENS.watched, share) / 4 ** this.setbacks;
  }

  /** The request that goes on from the output so far. */
  private leg({ context, signal }: Stay, phase?: Phase): Leg {
    const { submission, outputIds, stopsAtEos } = this;
    const { seed, seedDrawn, maxTokens, minTokens } = submission.sampling;
    // Choices must not share random numbers, and nor must the parts of an output that was interrupted.
    const draw = createHash('sha256').update(`${seed} ${this.choice.choiceIndex} ${outputIds.length}`).digest();
    const skipsSeed = seedDrawn && this.engine.skipDrawnSeeds && !this.engine.dialect.needsSeeds;
    return {
      ...context,
      submission: phase === 'grammar' ? submission : new v1.Submission({ ...submission, grammar: undefined }),
      inputIds: submission.promptIds.concat(outputIds),
      maxTokens: maxTokens - outputIds.length,
      // Without stop tokens it masks nothing here, where an engine would mask EOS.
      minTokens: this.stops.size > 0 ? Math.max(minTokens - outputIds.length, 0) : 0,
      seed: skipsSeed ? undefined : draw.readUInt32LE() >>> 1,
      stopsAtEos,
      call: { signal, headers: traceHeaders(submission) },
    };
  }

  private ownFinish(outputIds: number[]): v1.FinishReason | undefined {
    if (this.stops.has(outputIds.at(-1) as number)) return FINISH_REASON_STOP;
    return outputIds.length === this.submission.sampling.maxTokens ? FINISH_REASON_LENGTH : undefined;
  }

  private record(tokens: SampledToken[], columns: Columns, outcome: Outcome): Update {
    const { finishReason, cachedTokens = 0, routes } = outcome;
    if (routes && finishReason !== FINISH_REASON_ABORT) {
      const length = this.submission.promptIds.length + this.outputIds.length + tokens.length;
      this.inputRowsFrom = columns.add(routes.column(length - 1)).end;
    }
    const update: Update & { tokenIds: number[] } = {
      attempt: this.attempt,
      start: this.outputIds.length,
      tokenIds: tokens.map(({ id }) => id),
      columns: columns.toMessages(),
      finishReason,
    };
    if (!this.announced) update.cachedTokens = Math.min(cachedTokens, this.submission.promptIds.length);
    this.announced = true;
    for (const id of update.tokenIds) this.outputIds.push(id);
    return update;
  }
}

/** Why the engine has ended an output that has reached neither a stop token nor its budget. */
function engineFinish({ finish }: Chunk, phase: Phase): v1.FinishReason | undefined {
  if (!finish) return undefined;
  if (finish === 'length') return FINISH_REASON_LENGTH;
  if (finish === 'abort') return FINISH_REASON_ABORT;
  if (finish === 'stop' && phase === 'grammar') return FINISH_REASON_STOP;
  throw new Error(`The engine finished with "${finish}" and no stop token.`);
}
