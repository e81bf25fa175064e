// An engine gives one kind of logprob with a draw. The other kinds come from scoring the same tokens again.
import { Columns, outputColumns, wants } from '../../../proto/columns.js';
import type { v1 } from '../../../proto/contract.js';
import { isForced } from '../../model/constraints/forced-token.js';
import type { Phase } from './course.js';
import {
  cellsOf,
  type EngineDialect,
  isLogprob,
  type Leg,
  possible,
  type SampledToken,
  type TokenScores,
  topLogprobs,
  withSampling,
} from './engine-dialect.js';
import { afterFilters, listForFilters, withinMask } from './filtered-logprobs.js';
import { type Mode, modeOf, type Stage, sameLogprobs, stagesByMode, stagesUsed } from './logprob-kinds.js';
import { noLists, prefill, replay } from './scoring-passes.js';

/** Where logprobs come from. A token that the thinking budget forces is `certain`. */
type Source = 'draw' | 'certain' | 'prefill' | 'replay';
/** `reply` is the logprobs of the request's own mode. */
type Kind = 'reply' | 'raw' | 'tempered' | 'ranks';
type Passes = Partial<Record<Kind, TokenScores[]>>;

/** All that one leg's tokens are to have besides their IDs. */
export class LegLogprobs {
  /** What to ask of the engine for the draw. */
  readonly draw: v1.Submission;
  /** Whether `score` must come before `columns`. */
  readonly needsPass: boolean;
  private readonly sources = new Map<Kind, Source>();
  /** The submission has filters, and the engine's logprobs come after them, or before them. */
  private readonly filters?: 'included' | 'left out';

  /** `submission` has a grammar only if that holds in this phase. Without `columns`, only the reply gets a pass. */
  constructor(
    private readonly dialect: EngineDialect,
    private readonly submission: v1.Submission,
    private readonly phase: Phase,
    columns = true,
  ) {
    const { sampling } = submission;
    const { sources } = this;
    const mode = modeOf(sampling);
    if (stagesUsed(submission).filters)
      this.filters = dialect.stagesOf(sampling).includes('filters') ? 'included' : 'left out';
    const readsMasks = wants(sampling, 'loss_mask') && phase === 'grammar';
    if (wants(sampling, 'raw_logprobs')) sources.set('raw', this.sourceOf('raw'));
    if (wants(sampling, 'tempered_logprobs')) sources.set('tempered', this.sourceOf('tempered'));
    if (readsMasks && this.filters === 'included') sources.set('ranks', 'prefill');
    for (const [column, source] of sources) {
      if (source !== 'draw' && (!columns || (dialect.masksAll && source === 'replay'))) sources.delete(column);
    }
    if (mode) sources.set('reply', this.sourceOf(mode, sampling.givenTokenIds.length > 0));

    const lists = sources.get('reply') === 'draw' ? this.replyLists : noLists;
    const logprobs =
      readsMasks || this.masked || this.uses('draw') ? Math.max(lists.logprobs, readsMasks ? 2 : 0) : null;
    this.draw = withSampling(submission, { ...lists, logprobs });
    this.needsPass = this.uses('prefill') || this.uses('replay');
  }

  /** Asks the engine for what the draws of `tokens` lack. They follow the input of `leg`. */
  async score(leg: Leg, tokens: SampledToken[]): Promise<Passes> {
    const { dialect, sources } = this;
    const ids = tokens.map(({ id }) => id);
    const listed = sources.get('reply') === 'prefill' ? this.replyLists.logprobs : 0;
    const prefilled = this.uses('prefill') ? prefill(dialect, leg, ids, listed) : undefined;
    const pass = (column: Kind, source: Source) => {
      if (source !== 'replay') return source === 'prefill' ? prefilled : undefined;
      if (column !== 'reply') return replay(dialect, leg, ids, 'tempered', noLists);
      return replay(dialect, leg, ids, modeOf(this.submission.sampling) as Mode, this.replyLists);
    };
    return Object.fromEntries(await Promise.all([...sources].map(async (each) => [each[0], await pass(...each)])));
  }

  /** The output columns of `tokens`, which stand from the output position `start` on. */
  columns(tokens: SampledToken[], start: number, passes: Passes = {}): Columns {
    const { sampling } = this.submission;
    if (this.draw.sampling.logprobs !== null) checkDrawn(tokens, this.draw.sampling);
    const read = (column: Kind) => {
      const source = this.sources.get(column);
      if (source === 'certain') return tokens.map(({ id }) => certain(id, sampling));
      return source === 'draw' ? tokens : passes[column];
    };
    const logprobsOf = (column: Kind) => read(column)?.map(({ logprob }) => possible(logprob));
    const drawn = this.sources.get('reply') === 'draw';
    const filtered = (each: TokenScores, at: number) =>
      this.masked ? withinMask(tokens[at] as SampledToken, sampling) : afterFilters(each, sampling, drawn);
    const reply = this.appliesFilters ? read('reply')?.map(filtered) : read('reply');
    const raw = logprobsOf('raw');
    const tempered = logprobsOf('tempered');
    const columns = new Columns(outputColumns(sampling), start);
    for (const [at, token] of tokens.entries()) {
      const mask = this.phase === 'closing' ? { ids: [token.id], logprob: 0, logprobs: [0] } : token.mask;
      columns.push({
        sampling_mask: mask?.ids,
        sampling_logprobs: mask?.logprob,
        sampling_mask_logprobs: mask?.logprobs,
        ...(reply && cellsOf(reply[at] as TokenScores, sampling.logprobs ?? 0)),
        raw_logprobs: raw?.[at],
        tempered_logprobs: tempered?.[at],
        loss_mask: Number(columns.has('loss_mask') && !this.isForced(token, start + at, passes.ranks?.[at]?.rank)),
      });
    }
    return columns;
  }

  private uses(source: Source): boolean {
    return [...this.sources.values()].includes(source);
  }

  /** Whether the draws come with their sampling masks. */
  private get masked(): boolean {
    return wants(this.submission.sampling, 'sampling_mask') && this.phase !== 'closing';
  }

  private get appliesFilters(): boolean {
    return this.filters === 'left out' && modeOf(this.submission.sampling) === 'processed' && this.phase !== 'closing';
  }

  private get replyLists() {
    const { sampling } = this.submission;
    const logprobs = Math.max(
      sampling.logprobs ?? 0,
      this.appliesFilters && !this.masked ? listForFilters(sampling) : 0,
    );
    return { logprobs, givenTokenIds: sampling.givenTokenIds };
  }

  private sourceOf(mode: Mode, givenTokens = false): Source {
    const { dialect, submission, phase } = this;
    const same = (stages: Stage[]) => sameLogprobs(submission, stagesByMode[mode], stages);
    if (phase === 'closing' && mode === 'processed') return 'certain';
    const blind = dialect.masksAll && submission.sampling.temperature === 0;
    const drawn = (phase === 'free' || phase === 'grammar') && !blind;
    if (drawn && (mode === 'processed' || same(dialect.stagesOf(submission.sampling)))) return 'draw';
    return same([]) && !givenTokens ? 'prefill' : 'replay';
  }

  /**
   * The engine's grammar shows only in its alternatives. Where those have passed filters, a token that is alone may just
   * be likely, so it counts as forced only if the model itself ranks another higher.
   */
  private isForced({ alternatives = [] }: SampledToken, position: number, rank = 1): boolean {
    if (this.phase === 'closing' || isForced(this.submission.sampling, position)) return true;
    const alone = this.phase === 'grammar' && topLogprobs(alternatives, 2).tokenIds.length === 1;
    return alone && (this.filters !== 'included' || rank > 1);
  }
}

function certain(id: number, { givenTokenIds }: v1.Sampling): TokenScores {
  return { logprob: 0, alternatives: [[id, 0]], given: givenTokenIds.map((each) => (each === id ? 0 : -Infinity)) };
}

function checkDrawn(tokens: SampledToken[], sampling: v1.Sampling): void {
  const { logprobs, givenTokenIds } = sampling;
  if (wants(sampling, 'sampling_mask') && !tokens.every(({ id, mask }) => mask?.ids.includes(id))) {
    throw new Error('The engine sent a token that is not in its sampling mask.');
  }
  const whole = ({ logprob, alternatives, given = [] }: SampledToken) =>
    Number.isFinite(logprob) && (alternatives || !logprobs) && given.length === givenTokenIds.length;
  if (!tokens.every(whole)) throw new Error('The engine sent a token without its logprobs.');
  if (!tokens.every(({ logprob }) => isLogprob(logprob))) {
    throw new Error('The engine sampled a token that has no probability. Its logits may be NaN.');
  }
}
