import type { Vocabulary } from '../../tokenizer/vocabulary.js';
import { countCodePoints } from './code-points.js';
import { Detokenizer } from './detokenizer.js';
import type { Prompt } from './prompt-record.js';
import { StopStrings } from './stop-strings.js';

/** The text of one choice's output, token by token. */
export class OutputText {
  /** The text that each token made certain, which lags behind while a character or a stop string is incomplete. */
  readonly released: string[] = [];
  /** The length of the decoded text after each token, in code points. */
  readonly ends: number[] = [];
  private tail: string | undefined;
  private length = 0;
  private readonly detokenizer = new Detokenizer();
  private readonly stopStrings: StopStrings;

  constructor(
    private readonly prompt: Prompt,
    private readonly stopTokens: ReadonlySet<number>,
    private readonly vocabulary: Vocabulary,
  ) {
    this.stopStrings = new StopStrings(prompt.settings.stop, prompt.settings.include_stop_str_in_output);
  }

  get matchedStop(): string | undefined {
    return this.stopStrings.matched;
  }

  /** Decodes those of the output's IDs that it has not yet. */
  catchUp(ids: readonly number[]): this {
    const { settings, markers } = this.prompt;
    for (let position = this.released.length; position < ids.length; position++) {
      const id = ids[position] as number;
      const token = this.vocabulary.token(id);
      const armed = position >= settings.min_tokens;
      const trimmed = this.stopTokens.has(id) && !settings.include_stop_str_in_output;
      const skipped = token.special && settings.skip_special_tokens && !markers.includes(token.text);
      const text = trimmed || skipped ? '' : this.detokenizer.push(token);
      this.length += countCodePoints(text);
      this.ends.push(this.length);
      // A skipped token counts for a stop string that spells it out.
      const hidden = skipped && !this.stopTokens.has(id) && this.stopStrings.mentions(token.text);
      this.released.push(this.stopStrings.push(hidden ? token.text : text, armed, hidden));
    }
    return this;
  }

  /** All of a finished output's text. Without stop strings it needs no step for each token. */
  whole(ids: readonly number[]): string {
    const { settings, markers } = this.prompt;
    if (settings.stop.length > 0) return this.catchUp(ids).released.join('') + this.finish();
    const trimmed = this.stopTokens.has(ids.at(-1) as number) && !settings.include_stop_str_in_output;
    return this.vocabulary.text(
      trimmed ? ids.slice(0, -1) : ids,
      ({ text }) => !settings.skip_special_tokens || markers.includes(text),
    );
  }

  /** What is still held back when the output has ended. */
  finish(): string {
    this.tail ??= this.matchedStop === undefined ? this.stopStrings.flush() + this.detokenizer.flush() : '';
    return this.tail;
  }
}
