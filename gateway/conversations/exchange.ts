import { wholeDelta } from '../generation/cursor.js';
import type { Generation } from '../generation/generation.js';
import type { RawJson } from '../ground/json/stringify.js';
import { forEachInSlices } from '../ground/time-slices.js';
import type { ParserOptions } from './assistant/message-parser.js';
import { MessageReader } from './assistant/message-reader.js';
import { type Placement, turnId } from './sessions/session-format.js';

/** A conversation's next assistant message, in `n` versions: the generation, and what is parsed out of its text. */
export class Exchange {
  readonly createdAt = Math.floor(Date.now() / 1000);
  /**
   * Settles once the generation has ended, and its turns or its failure have been stored. The client must not see a finish before
   * this, as its next turn may go to any gateway.
   */
  readonly stored: Promise<void>;
  /** For a request that has a response object: that object, once `stored` has resolved. */
  response: RawJson | undefined;
  private finished: MessageReader | undefined;

  /** `id` cannot be guessed. A replayed exchange has its first ID again, and so the same tool-call IDs. */
  constructor(
    readonly id: string,
    /** The model's name, for the reply. */
    readonly model: string,
    readonly generation: Generation,
    private readonly placement: Placement | undefined,
    private readonly parser: ParserOptions,
    store: (exchange: Exchange) => Promise<void>,
  ) {
    this.stored = generation.over.then(() => store(this));
    // A client that has hung up is not there to hear of a failure.
    this.stored.catch(() => {});
  }

  /** What the reply says of its place in a session or in a chain of responses. */
  get session() {
    const turns = this.generation.records.map(({ index }) => turnId(this.id, index));
    return this.placement && { turns, ...this.placement };
  }

  /** A reader at the start of every choice. */
  reader(): MessageReader {
    return new MessageReader(this.id, this.generation.records, this.parser);
  }

  /** Makes `whole`, once the generation has finished. */
  async parseWhole(): Promise<void> {
    const reader = this.reader();
    await forEachInSlices(this.generation.records, (record) => reader.parse(wholeDelta(record)));
    this.finished = reader;
  }

  /** A reader at the end of every choice. It is there once `stored` has resolved, unless the reply is a plain stream. */
  get whole(): MessageReader {
    if (!this.finished) throw new Error('The exchange has not been parsed');
    return this.finished;
  }
}
