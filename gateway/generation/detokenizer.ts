import type { Token, Vocabulary } from '../../tokenizer/vocabulary.js';
import { LazyList } from '../ground/json/stringify.js';

/** Turns tokens into text one at a time, holding back the bytes of a character that is not yet complete. */
export class Detokenizer {
  /** Exists only while bytes may be held back, since nearly all tokens are whole characters. */
  private partial: InstanceType<typeof TextDecoder> | undefined;

  push(token: Token): string {
    if (token.text === '') return '';
    if (token.whole) return this.flush() + token.text;
    this.partial ??= new TextDecoder('utf-8', { ignoreBOM: true });
    return this.partial.decode(token.bytes, { stream: true });
  }

  /** What is held back, as U+FFFD. */
  flush(): string {
    const rest = this.partial?.decode() ?? '';
    this.partial = undefined;
    return rest;
  }
}

/** Each token's share of the text. A character that is split over several tokens goes to the one that completes it. */
export function textPerToken(ids: number[], vocabulary: Vocabulary): LazyList<number> {
  const detokenizer = new Detokenizer();
  return new LazyList(
    ids,
    (id, index) => detokenizer.push(vocabulary.token(id)) + (index === ids.length - 1 ? detokenizer.flush() : ''),
  );
}
