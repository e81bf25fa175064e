// A record's logprobs in the shapes of OpenAI and vLLM.

import type { Alternatives } from '../../../proto/columns.js';
import type { Vocabulary } from '../../../tokenizer/vocabulary.js';
import { countCodePoints } from '../../generation/code-points.js';
import type { Delta } from '../../generation/cursor.js';
import { Detokenizer } from '../../generation/detokenizer.js';
import type { Prompt, PromptRecord } from '../../generation/prompt-record.js';
import type { TokenRecord } from '../../generation/token-record.js';
import { LazyList, RawJson } from '../../ground/json/stringify.js';

/** The best `count` alternatives, or all of them. */
export function pairsOf(top: Alternatives | undefined, count?: number): [id: number, logprob: number][] {
  return top?.tokenIds.slice(0, count).map((id, rank) => [id, top.logprobs[rank] as number]) ?? [];
}

export const givenPairs = ({ given }: Prompt, top: Alternatives | undefined): [id: number, logprob: number][] =>
  given.map((id, at) => [id, top?.givenLogprobs?.[at] as number]);

/** What is listed beside an output token: the best ones, or vLLM's `logprob_token_ids`. */
export const listedPairs = (prompt: Prompt, top: Alternatives | undefined) =>
  prompt.listsGiven ? givenPairs(prompt, top) : pairsOf(top, prompt.logprobs);

/** A prompt's text, where a reply repeats it. */
export interface Echo {
  text: string;
  codePoints: number;
}

export class LogprobsFormat {
  /** With `asIds`, tokens are named `token_id:N`. */
  constructor(
    private readonly vocabulary: Vocabulary,
    private readonly asIds = false,
  ) {}

  /** One output position's entry, on chat and responses. */
  entry(record: TokenRecord, position: number) {
    const spell = (id: number, logprob: number) => ({
      token: this.name(id),
      logprob,
      bytes: Array.from(this.vocabulary.token(id).bytes),
    });
    const top_logprobs = listedPairs(record.prompt, record.alternatives(position)).map((pair) => spell(...pair));
    return Object.assign(spell(record.ids[position] as number, record.logprob(position)), { top_logprobs });
  }

  content({ record, start, end }: Delta) {
    return new LazyList(record.ids.slice(start, end), (_id, offset) => this.entry(record, start + offset));
  }

  /** The parallel lists of completions. `echoed` is the prompt's text, if the reply starts with it. */
  lists({ record, start, end }: Delta, echoed: Echo | undefined) {
    const { prompt, input } = record;
    const promptRows = (echoed && start === 0 ? this.offsetsIn(echoed.text, prompt.ids) : []).map(
      (offset, position) => {
        return { id: prompt.ids[position] as number, offset, logprob: input.scores?.logprob(position - 1) };
      },
    );
    const outputRows = record.ids.slice(start, end).map((id, index) => {
      const position = start + index;
      const offset = (echoed?.codePoints ?? 0) + (record.text.ends[position - 1] ?? 0);
      return { id, offset, logprob: record.logprob(position) };
    });
    const rows = promptRows.concat(outputRows);
    const topOf = (row: number) =>
      row < promptRows.length ? input.scores?.get(row - 1)?.top : record.alternatives(start + row - promptRows.length);
    return {
      tokens: rows.map(({ id }) => this.name(id)),
      token_logprobs: rows.map(({ logprob }) => logprob ?? null),
      top_logprobs: new LazyList(rows, ({ id, logprob }, row) =>
        logprob === undefined ? null : this.byName([...listedPairs(prompt, topOf(row)), [id, logprob]]),
      ),
      text_offset: rows.map(({ offset }) => offset),
    };
  }

  /** vLLM's `prompt_logprobs`. Some clients take each entry's first value, so the prompt's own token comes first. */
  prompt({ prompt, scores }: PromptRecord, count: number | undefined) {
    if (count === undefined) return undefined;
    if (!scores) return null;
    const field = (id: number, logprob: number, rank: number) =>
      `"${id}":${JSON.stringify({ logprob, rank: rank || null, decoded_token: this.name(id) })}`;
    return new LazyList(prompt.ids, (own, position) => {
      const score = scores.get(position - 1);
      if (!score) return null;
      const others = pairsOf(score.top, count).flatMap(([id, value], place) =>
        id === own ? [] : field(id, value, place + 1),
      );
      return new RawJson(`{${[field(own, score.logprob, score.rank), ...others]}}`);
    });
  }

  /** Where each token starts in the text that it came from. What the tokenizer added, such as a BOS, takes no room. */
  private offsetsIn(text: string, ids: number[]): number[] {
    const detokenizer = new Detokenizer();
    let end = 0;
    let codePoints = 0;
    return ids.map((id) => {
      const start = end;
      const offset = codePoints;
      const token = this.vocabulary.token(id);
      const piece = detokenizer.push(token);
      if (text.startsWith(piece, start)) end += piece.length;
      else if (!token.special) end += piece.trimStart().length;
      codePoints += countCodePoints(text.slice(start, end));
      return offset;
    });
  }

  /** A part of a character is named by its bytes, as OpenAI does, so that two such tokens keep two names. */
  private name(id: number): string {
    if (this.asIds) return `token_id:${id}`;
    const { text, whole, bytes } = this.vocabulary.token(id);
    return whole ? text : `bytes:${bytes.toString('hex').replace(/../g, '\\x$&')}`;
  }

  /** Of two tokens with one name, the likelier is kept. */
  private byName(pairs: [number, number][]): Record<string, number> {
    const named = new Map<string, number>();
    for (const [id, logprob] of pairs) if (!named.has(this.name(id))) named.set(this.name(id), logprob);
    return Object.fromEntries(named);
  }
}
