// Where a request stands in its session's tree, and the heads by which later requests find its turns.
import type { Finish, TokenRecord } from '../../generation/token-record.js';
import { forEachInSlices } from '../../ground/time-slices.js';
import { type Conversation, type Message, withAnswer } from '../../resources/text/conversation.js';
import { digest, extendHash, hashChain, outlineChain, reasoningDigest, verbatimDigest } from './history.js';
import { comparer, foreignDigest, likenessOf } from './likeness.js';
import { contextOf, findLineage, type Level, type Lineage } from './lineage.js';
import { rejoin } from './rejoin.js';
import { type OutlinedHead, type Placement, type TurnHead, turnId } from './session-format.js';
import { routesEnd } from './stored-routes.js';

export interface Search {
  /** The chat template's source. */
  template: string;
  /** The request's stop strings. */
  stops: string[];
  /** The turn that the client said it goes on from. */
  named: string | undefined;
  /** Reads lists of the session's record. */
  read(lists: string[]): Promise<string[][]>;
}

export class Position {
  lineage: Lineage | undefined;
  private readonly levels: Level[];
  /** The place that the answer takes among the messages. */
  private readonly own: number;
  private rejoined = false;
  private readonly hasImages: boolean;

  static async find(conversation: Conversation, search: Search): Promise<Position> {
    const asSent = await Position.of(conversation, search);
    if (asSent.complete) return asSent;
    const messages = await rejoin(conversation, {
      start: asSent.outline[0] as string,
      to: async (outline) => asSent.parseHeads((await search.read([`outline:${outline}`]))[0]),
    });
    const other = messages && (await Position.of({ ...conversation, messages }, search));
    if (!other?.complete) return asSent;
    other.rejoined = true;
    return other;
  }

  private static async of(conversation: Conversation, search: Search): Promise<Position> {
    const chain = await hashChain(search.template, conversation);
    const position = new Position(conversation, chain, await outlineChain(chain, conversation.messages));
    if (position.levels.length === 0) return position;
    await position.addEquals(search);
    // Other call IDs may be those of a sibling, which an agent that drops text has made look like this turn.
    if (!position.complete || position.lineage?.parent.renamed) await position.addResembling(search);
    return position;
  }

  private constructor(
    /** The request's, with any reply that was split put together again. */
    readonly conversation: Conversation,
    private readonly chain: string[],
    private readonly outline: string[],
  ) {
    const { messages, ending, tools } = conversation;
    this.own = ending === 'continue' ? messages.length - 1 : messages.length;
    this.hasImages = messages.some(({ parts }) => parts);
    this.levels = messages.flatMap((message, index) => {
      let known: string | undefined;
      const foreign = () => (known ??= foreignDigest(message, tools));
      return message.role === 'assistant' ? { index, message, candidates: [], foreign } : [];
    });
  }

  /** Whether the request goes on with the very message that its parent began. */
  get resumes(): boolean {
    return this.lineage?.parent.index === this.own;
  }

  get placement(): Placement {
    const { parent, ambiguous = false } = this.lineage ?? {};
    return {
      parent: parent?.head.id ?? null,
      match: this.unmatched.length > 0 ? (parent ? 'partial' : 'unknown') : parent ? 'continued' : 'new',
      ambiguous,
      loose: this.rejoined || Boolean(parent?.loose),
    };
  }

  /** The record's items for an exchange's turns. `added` is what its prompt has after the parent's last token. */
  async heads(
    id: string,
    added: number[],
    records: TokenRecord[],
    answers: Message[],
    strays: (number | undefined)[],
  ): Promise<Map<string, string>> {
    const { own, levels } = this;
    const { messages, ending, tools } = this.conversation;
    const parent = this.lineage?.parent;
    const begun = this.resumes ? parent?.head : undefined;
    const before = begun ? parent?.before : parent;
    const earlier = levels.filter(({ index }) => index < own);
    const earlierReasoning =
      begun?.reasoning.slice(0, -1) ??
      earlier.slice((before?.depth ?? -1) + 1).map(({ message }) => reasoningDigest(message));
    const context = contextOf(levels, before, earlier.length);
    const prompt = digest([parent?.head.tokens, added]);

    const lists = new Map<string, TurnHead[]>();
    const add = (list: string, head: TurnHead | OutlinedHead) => lists.get(list)?.push(head) ?? lists.set(list, [head]);
    await forEachInSlices(records, ({ index, ids, finish }) => {
      const message = withAnswer(messages.slice(own), answers[index] as Message, ending)[0] as Message;
      const callIds = message.toolCalls?.map((call) => call.id) ?? [];
      const head = {
        id: turnId(id, index),
        parent: before?.head.id ?? null,
        begunBy: begun ? [...begun.begunBy, begun.id] : [],
        cut: finish?.reason !== 'stop' && message.content !== '' && callIds.length === 0,
        callIds,
        reasoning: [...earlierReasoning, reasoningDigest(message)],
        verbatim: verbatimDigest(message),
        tokens: digest([prompt, ids]),
        routesEnd: routesEnd(records[index] as TokenRecord, parent?.head.routesEnd) || undefined,
        stray: begun?.stray || strays[index] !== undefined || undefined,
      };
      add(`history:${extendHash(this.chain[own] as string, message, tools)}`, head);
      add(`outline:${this.outline[own]}`, { ...head, context, likeness: likenessOf(message, finish as Finish, tools) });
    });
    return new Map([...lists].map(([list, heads]) => [list, JSON.stringify(heads)]));
  }

  private get unmatched(): Level[] {
    return this.levels.slice((this.lineage?.parent.depth ?? -1) + 1);
  }

  /** Whether the last assistant's message is the parent. */
  private get complete(): boolean {
    return this.unmatched.length === 0;
  }

  /** Beside images, an engine or a trainer would take a sampled image token for one of theirs. */
  private parseHeads<Head extends TurnHead>(items: string[] = []): Head[] {
    return items.flatMap((item): Head[] => JSON.parse(item)).filter(({ stray }) => !(stray && this.hasImages));
  }

  private async addEquals({ read, named }: Search): Promise<void> {
    const found = await read(this.levels.map(({ index }) => `history:${this.chain[index + 1]}`));
    for (const [depth, level] of this.levels.entries()) {
      const heads = this.parseHeads(found[depth]);
      level.candidates = heads.filter((head) => level.index < this.own || head.cut).map((head) => ({ head }));
    }
    this.lineage = findLineage(this.levels, named);
  }

  private async addResembling({ read, named, stops }: Search): Promise<void> {
    const found = await read(this.levels.map(({ index }) => `outline:${this.outline[index]}`));
    for (const [depth, { index, message, candidates }] of this.levels.entries()) {
      const equal = new Set(candidates.map(({ head }) => head.id));
      const heads = this.parseHeads<OutlinedHead>(found[depth]);
      const others = heads.filter(({ id }) => !equal.has(id));
      if (others.length === 0) continue;
      const compare = comparer(message, this.conversation.tools, stops);
      await forEachInSlices(others, (head) => {
        const resemblance = compare(head.likeness);
        // The policy can go on inside a message only if that has all of the text that its tokens spell.
        if (!resemblance || (index === this.own && !resemblance.restored)) return;
        candidates.push({ head, resemblance: { ...resemblance, context: head.context } });
      });
    }
    this.lineage = findLineage(this.levels, named);
  }
}
