// A record's logprobs in the shapes of OpenAI and vLLM.
import type { Delta } from '../generation/cursor.js';
import { Detokenizer } from '../generation/detokenizer.js';
import type { Alternatives, PromptRecord } from '../generation/prompt-record.js';
import { RawJson } from '../json/stringify.js';
import type { Vocabulary } from '../model/vocabulary.js';

/** The best `count` alternatives, or all of them. */
export function pairsOf(top: Alternatives | undefined, count?: number): [id: number, logprob: number][] {
  return top?.tokenIds.slice(0, count).map((id, rank) => [id, top.logprobs[rank] as number]) ?? [];
}

export class LogprobsFormat {
  /** With `asIds`, tokens are named `token_id:N`. */
  constructor(
    private readonly vocabulary: Vocabulary,
    private readonly asIds = false,
  ) {}

  /** The entries of chat and responses. */
  content({ record, start, end }: Delta) {
    const entry = (id: number, logprob: number) => ({
      token: this.name(id),
      logprob,
      bytes: Array.from(this.vocabulary.token(id).bytes),
    });
    return record.ids.slice(start, end).map((id, offset) => ({
      ...entry(id, record.logprobs[start + offset] as number),
      top_logprobs: pairsOf(record.alternatives[start + offset]).map((pair) => entry(...pair)),
    }));
  }

  /** The parallel lists of completions. `echoed` is the prompt's text, if the reply starts with it. */
  lists({ record, start, end }: Delta, echoed: string | undefined) {
    const lists = {
      tokens: [] as string[],
      token_logprobs: [] as (number | null)[],
      top_logprobs: [] as (Record<string, number> | null)[],
      text_offset: [] as number[],
    };
    const add = (id: number, offset: number, logprob: number | undefined, top: Alternatives | undefined) => {
      lists.tokens.push(this.name(id));
      lists.token_logprobs.push(logprob ?? null);
      lists.top_logprobs.push(
        logprob === undefined ? null : this.byName([...pairsOf(top, record.prompt.logprobs), [id, logprob]]),
      );
      lists.text_offset.push(offset);
    };
    if (echoed !== undefined && start === 0) {
      const { scores } = record.input;
      const offsets = this.offsetsIn(echoed, record.prompt.ids);
      record.prompt.ids.forEach((id, position) => {
        const score = scores?.[position - 1];
        add(id, offsets[position] as number, score?.logprob, score?.top);
      });
    }
    for (let position = start; position < end; position++) {
      const offset = (echoed?.length ?? 0) + (record.textEnds[position - 1] ?? 0);
      add(record.ids[position] as number, offset, record.logprobs[position], record.alternatives[position]);
    }
    return lists;
  }

  /** vLLM's `prompt_logprobs`. Some clients take each entry's first value, so the prompt's own token comes first. */
  prompt({ prompt, scores }: PromptRecord, count: number | undefined): RawJson | null | undefined {
    if (count === undefined) return undefined;
    if (!scores) return null;
    const field = (id: number, logprob: number, rank: number) =>
      `"${id}":${JSON.stringify({ logprob, rank, decoded_token: this.name(id) })}`;
    const entries = scores.map(({ logprob, rank, top }, index) => {
      const own = prompt.ids[index + 1] as number;
      const others = pairsOf(top, count).flatMap(([id, value], place) =>
        id === own ? [] : field(id, value, place + 1),
      );
      return `{${[field(own, logprob, rank), ...others]}}`;
    });
    return new RawJson(`[${['null', ...entries]}]`);
  }

  /** Where each token starts in the text that it came from. What the tokenizer added, such as a BOS, takes no room. */
  private offsetsIn(text: string, ids: number[]): number[] {
    const detokenizer = new Detokenizer();
    let end = 0;
    return ids.map((id) => {
      const start = end;
      const token = this.vocabulary.token(id);
      const piece = detokenizer.push(token);
      if (text.startsWith(piece, start)) end += piece.length;
      else if (!token.special) end = Math.min(text.length, start + piece.trimStart().length);
      return start;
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
