import { createHash } from 'node:crypto';
import { settingBoundToOutput, v1 } from '../../proto/contract.js';
import { Refusal, unavailable } from '../refusal.js';
import { type Chunk, type EngineDialect, isLogprob, type Leg, refuser, topLogprobs } from './engine-dialect.js';
import { LabelCheck, type Labels } from './label-check.js';

const { FINISH_REASON_ABORT, FINISH_REASON_LENGTH, FINISH_REASON_STOP } = v1.FinishReason;

export interface RemoteEngine {
  name: string;
  dialect: EngineDialect;
  eosTokenIds: number[];
}

export type Update = v1.SequenceUpdate.$Properties;

/** The W3C trace context, less any part that HTTP could not carry. */
function traceHeaders({ traceparent, tracestate }: v1.Submission): Record<string, string> {
  return Object.fromEntries(
    Object.entries({ traceparent, tracestate }).filter(([, value]) => /^[\t -~]+$/.test(value)),
  );
}

/** One sequence on another engine. It decides for itself where the output ends, so engines cannot differ in that. */
export class RemoteSequence {
  readonly attempt: number;
  readonly outputIds: number[];
  private readonly stops: Set<number>;
  private readonly stopsAtEos: boolean;
  private scoreFrom: number | null;
  private announced = false;

  constructor(
    private readonly engine: RemoteEngine,
    readonly submission: v1.Submission,
    private readonly choice: v1.Sequence,
    readonly arrival: number,
  ) {
    this.attempt = choice.attempt;
    this.outputIds = [...choice.outputIds];
    this.scoreFrom = choice.scoreFrom;
    this.stops = new Set(submission.sampling.stopTokenIds);
    this.stopsAtEos = engine.eosTokenIds.every((id) => this.stops.has(id));
  }

  /** Whether the engine could not go on with it from its output, in another request. */
  get boundToOutput(): boolean {
    return settingBoundToOutput(this.submission) !== undefined;
  }

  /** Undoes its last updates, which nobody has seen. */
  takeBack(updates: Update[]): void {
    this.outputIds.length = updates[0]?.start ?? this.outputIds.length;
    if (updates.some(({ promptScores }) => promptScores)) this.scoreFrom = this.choice.scoreFrom;
    if (updates.some(({ cachedTokens }) => cachedTokens !== undefined)) this.announced = false;
  }

  /** Throws a `Refusal` unless the engine would go on from here with our meaning of every setting. */
  check(): void {
    const { sampling, grammar } = this.submission;
    const refuse = refuser(this.engine.name);
    refuse(sampling.forcedTokenIds.length > 0, 'forced_token_ids');
    refuse(sampling.givenTokenIds.length > 0, 'logprob_token_ids');
    refuse((sampling.thinkingBudget ?? Infinity) + 1 < sampling.maxTokens, 'thinking_token_budget');
    refuse(this.scoreFrom !== null && !this.engine.dialect.score, 'prompt_logprobs');
    refuse(sampling.minTokens > 0 && !this.stopsAtEos, 'min_tokens', 'together with ignore_eos');
    if (grammar) {
      refuse(grammar.afterTokenIds.length > 0, 'grammar', 'that starts after reasoning');
      refuse(grammar.compact, 'grammar', 'with disable_any_whitespace');
      refuse(!this.stopsAtEos, 'grammar', 'together with ignore_eos');
    }
    this.engine.dialect.check(this.submission);
    const setting = this.outputIds.length > 0 && settingBoundToOutput(this.submission);
    if (!setting) return;
    // The request is not at fault, and may well succeed if it is sent again.
    const message = `The sequence was interrupted, and a ${this.engine.name} worker cannot continue one with ${setting}.`;
    throw new Refusal(message, setting, v1.ErrorCode.ERROR_CODE_INTERNAL);
  }

  /** Runs to the end, or until the signal. After the signal it emits nothing, so it can be run again. */
  async run(
    context: Pick<Leg, 'cacheSalt' | 'adapter'>,
    signal: AbortSignal,
    labels: () => Labels,
    emit: (update: Update) => void,
  ): Promise<void> {
    this.check();
    const { dialect } = this.engine;
    const leg = { ...this.leg(signal), ...context };
    if (this.scoreFrom !== null) {
      const promptScores = await dialect.score?.(leg, this.scoreFrom);
      signal.throwIfAborted();
      this.scoreFrom = null;
      emit({ attempt: this.attempt, start: this.outputIds.length, promptScores });
    }
    if (leg.maxTokens === 0) return emit(this.record({ tokens: [], finish: 'length' }));

    const labelCheck = new LabelCheck(this.outputIds.length);
    let finished = false;
    for await (const chunk of dialect.generate(leg)) {
      // What the engine has finished is read to its end, which keeps the connection open for another request.
      if (finished) continue;
      signal.throwIfAborted();
      labelCheck.add(chunk, labels());
      const update = this.record(chunk);
      finished = Boolean(update.finishReason);
      emit(update);
      if (finished && !chunk.finish) return;
    }
    if (!finished) throw unavailable('The engine broke off its answer.');
  }

  private leg(signal: AbortSignal): Leg {
    const { submission, outputIds, stopsAtEos } = this;
    const { seed, maxTokens, minTokens } = submission.sampling;
    // Choices must not share random numbers, and nor must the parts of an output that was interrupted.
    const draw = createHash('sha256').update(`${seed} ${this.choice.choiceIndex} ${outputIds.length}`).digest();
    return {
      submission,
      inputIds: submission.promptIds.concat(outputIds),
      maxTokens: maxTokens - outputIds.length,
      minTokens: Math.max(minTokens - outputIds.length, 0),
      seed: draw.readUInt32LE() >>> 1,
      stopsAtEos,
      call: { signal, headers: traceHeaders(submission) },
    };
  }

  private record({ tokens, cachedTokens = 0, finish }: Chunk): Update {
    const { sampling, promptIds } = this.submission;
    const start = this.outputIds.length;
    const stop = tokens.findIndex(({ id }) => this.stops.has(id));
    const kept = tokens.slice(0, Math.min(stop < 0 ? Infinity : stop + 1, sampling.maxTokens - start));
    const update: Update = { attempt: this.attempt, start, tokenIds: kept.map(({ id }) => id) };
    if (sampling.logprobs !== null) {
      const count = sampling.logprobs;
      if (kept.some(({ logprob, alternatives }) => !Number.isFinite(logprob) || (count > 0 && !alternatives))) {
        throw new Error('The engine sent a token without its logprobs.');
      }
      if (!kept.every(({ logprob }) => isLogprob(logprob))) {
        throw new Error('The engine sampled a token that has no probability. Its logits may be NaN.');
      }
      update.logprobs = kept.map(({ logprob }) => logprob as number);
      if (count > 0) update.topLogprobs = kept.map(({ alternatives = [] }) => topLogprobs(alternatives, count));
    }

    if (stop >= 0 && stop < kept.length) update.finishReason = FINISH_REASON_STOP;
    else if (start + kept.length === sampling.maxTokens || finish === 'length')
      update.finishReason = FINISH_REASON_LENGTH;
    else if (finish === 'abort') update.finishReason = FINISH_REASON_ABORT;
    else if (finish === 'stop' && this.submission.grammar) update.finishReason = FINISH_REASON_STOP;
    else if (finish) throw new Error(`The engine finished with "${finish}" and no stop token.`);

    if (!this.announced) update.cachedTokens = Math.min(cachedTokens, promptIds.length);
    this.announced = true;
    for (const { id } of kept) this.outputIds.push(id);
    return update;
  }
}
