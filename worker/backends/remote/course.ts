import type { v1 } from '../../../proto/contract.js';
import { readModelFacts } from '../../ground/hub/model-facts.js';
import { type Closer, type ThinkingSpans, thinkingSpansOf } from '../../model/constraints/thinking-span.js';
import { readTokenTable } from '../../model/constraints/token-table.js';

/**
 * What decides the next token: `forced_token_ids`, the thinking budget, or a draw without or with the grammar. An engine
 * holds one set of rules for a whole request, so each phase is a leg of its own.
 */
export type Phase = 'forced' | 'closing' | 'free' | 'grammar';

const spansByFolder = new Map<string, Promise<ThinkingSpans>>();

/** A model's vocabulary is read only once a request has a thinking budget. */
export function thinkingSpansIn(folder: string): Promise<ThinkingSpans> {
  const read = async () => thinkingSpansOf(await readTokenTable(folder, (await readModelFacts(folder)).vocabSize));
  const spans = spansByFolder.get(folder) ?? read();
  spansByFolder.set(folder, spans);
  return spans;
}

/** Follows an output through its phases, a token at a time. */
export class Course {
  readonly outputIds: number[] = [];
  private inGrammar: boolean;
  private grammarTokens = 0;

  constructor(
    private readonly submission: v1.Submission,
    outputIds: readonly number[],
    private readonly closer?: Closer,
  ) {
    this.inGrammar = submission.grammar?.afterTokenIds.length === 0;
    for (const id of outputIds) this.push(id);
  }

  get phase(): Phase {
    if (this.outputIds.length < this.submission.sampling.forcedTokenIds.length) return 'forced';
    if (this.inGrammar) return 'grammar';
    return this.closer?.(this.outputIds) === undefined ? 'free' : 'closing';
  }

  /** The next tokens, in a phase that has no draw. */
  get dictated(): number[] {
    if (this.phase === 'forced') return this.submission.sampling.forcedTokenIds.slice(this.outputIds.length);
    return [this.closer?.(this.outputIds) as number];
  }

  /** Whether an engine would give the next token other rules if it read the output so far as prompt. */
  get bound(): boolean {
    const { presencePenalty, frequencyPenalty } = this.submission.sampling;
    return (
      this.phase !== 'forced' &&
      this.outputIds.length > 0 &&
      (Boolean(presencePenalty || frequencyPenalty) || this.grammarTokens > 0)
    );
  }

  push(id: number): void {
    const { outputIds } = this;
    if (this.inGrammar) this.grammarTokens++;
    outputIds.push(id);
    const awaited = this.submission.grammar?.afterTokenIds;
    this.inGrammar ||= awaited?.every((each, at) => outputIds.at(at - awaited.length) === each) ?? false;
  }
}
