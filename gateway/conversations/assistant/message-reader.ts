import { type Delta, textOf } from '../../generation/cursor.js';
import type { Finish, TokenRecord } from '../../generation/token-record.js';
import { MessageParser, type ParserOptions, type Part } from './message-parser.js';
import type { Ending } from './syntax/text-cursor.js';

function endingOf({ reason, matched }: Finish): Ending {
  if (reason !== 'stop') return 'cut';
  return typeof matched === 'string' ? 'string' : 'token';
}

/** One pass over an exchange's choices, which parses each one's text into an assistant's message. */
export class MessageReader {
  private readonly parsers: MessageParser[];
  private readonly reasoningEnds: number[] = [];

  constructor(
    exchangeId: string,
    private readonly records: TokenRecord[],
    options: ParserOptions,
  ) {
    this.parsers = records.map(
      ({ index }) => new MessageParser(options, (call) => `call_${exchangeId.slice(0, 20)}_${index}_${call}`),
    );
  }

  /** Each position of a record must be parsed once, and in order. */
  parse(delta: Delta): Part[] {
    return this.parserOf(delta.record).push(textOf(delta), delta.finish ? endingOf(delta.finish) : false);
  }

  /** What has been parsed so far. */
  message(record: TokenRecord): MessageParser['message'] {
    return this.parserOf(record).message;
  }

  isCallCut(record: TokenRecord): boolean {
    return this.parserOf(record).callCut;
  }

  /** The tokens through the one that closes the reasoning, over all choices. */
  get reasoningTokens(): number {
    return this.records.reduce((total, record) => {
      const { reasoningLength } = this.parserOf(record);
      if (reasoningLength === 0) return total;
      // The search goes on from where it ended. It goes back only when the end of an open span turns out to be calls.
      const { ends } = record.text;
      let position = this.reasoningEnds[record.index] ?? 0;
      while (position < ends.length && (ends[position] as number) < reasoningLength) position++;
      while (position > 0 && (ends[position - 1] as number) >= reasoningLength) position--;
      this.reasoningEnds[record.index] = position;
      return total + Math.min(position + 1, record.ids.length);
    }, 0);
  }

  private parserOf(record: TokenRecord): MessageParser {
    return this.parsers[record.index] as MessageParser;
  }
}
