// Chooses, among the turns that a request's assistant messages could be, the line that it goes on from.
import type { Message } from '../../resources/text/conversation.js';
import { digest, reasoningDigest, verbatimDigest } from './history.js';
import type { Resemblance } from './likeness.js';
import type { TurnHead } from './session-format.js';

/** A turn that has a message's text after the same history, or else resembles it after the same outline. */
export interface Candidate {
  head: TurnHead;
  resemblance?: Resemblance & { context: string };
}

/** An assistant's message, and its candidates, oldest first. */
export interface Level {
  /** Its place among the messages. */
  index: number;
  message: Message;
  candidates: Candidate[];
  /** What must stay the same of it if it is no stored turn. */
  foreign(): string;
}

/** A candidate whose ancestors all match too. */
export interface Link extends Candidate {
  index: number;
  depth: number;
  before: Link | undefined;
  /** Over the whole line: how many tool-call IDs agree, and how many turns only resemble their messages. */
  sameCalls: number;
  resembling: number;
  /** Some message of the line has other tool-call IDs than its turn, or differs from it in any way. */
  renamed: boolean;
  loose: boolean;
}

export interface Lineage {
  parent: Link;
  ambiguous: boolean;
}

/** A digest of all that the agent has written in the assistant's name between `parent` and the level at `depth`. */
export function contextOf(levels: Level[], parent: Link | undefined, depth: number): string {
  const between = levels.slice((parent?.depth ?? -1) + 1, depth);
  return digest([parent?.resemblance?.tail.trim() ?? '', between.map((level) => level.foreign())]);
}

/** The IDs of the turns from the root through this one. */
export function pathTo(last: Link): string[] {
  const path: string[] = [];
  for (let link: Link | undefined = last; link; link = link.before) path.unshift(...link.head.begunBy, link.head.id);
  return path;
}

const tailLength = (link: Link) => link.resemblance?.tail.length ?? 0;

/** Below 0 if `a` is the better match. */
const compare = (a: Link, b: Link) =>
  b.sameCalls - a.sameCalls || tailLength(a) - tailLength(b) || a.resembling - b.resembling;

/**
 * Chooses the deepest turn that matches. Among several, it prefers the one that the client named, then the line that
 * agrees on most tool-call IDs, then the closest. Of equal texts it takes the newest, and says that this was ambiguous.
 * Between turns that only resemble a message it does not guess. Reasoning may be left out, but not changed.
 */
export function findLineage(levels: Level[], named: string | undefined): Lineage | undefined {
  const viable = new Map<string | null, Link>();
  let deepest: Lineage | undefined;
  const given = levels.map(({ message }) => message.reasoning?.trim() && reasoningDigest(message));
  for (const [depth, { index, message, candidates }] of levels.entries()) {
    const verbatim = candidates.length > 0 && verbatimDigest(message);
    const links = candidates.flatMap(({ head, resemblance }): Link | [] => {
      const before = viable.get(head.parent);
      if (head.parent !== null && !before) return [];
      // A resemblance has compared the message's own reasoning.
      const sent = given.slice(depth + 1 - head.reasoning.length, resemblance ? depth : depth + 1);
      if (sent.some((each, at) => each && each !== head.reasoning[at])) return [];
      if (resemblance && resemblance.context !== contextOf(levels, before, depth)) return [];
      const sameCalls = message.toolCalls?.filter((call) => head.callIds.includes(call.id)).length ?? 0;
      return {
        ...{ head, resemblance, index, depth, before },
        sameCalls: (before?.sameCalls ?? 0) + sameCalls,
        resembling: (before?.resembling ?? 0) + Number(Boolean(resemblance)),
        renamed: Boolean(before?.renamed) || sameCalls < head.callIds.length,
        loose: Boolean(before?.loose) || (head.verbatim ?? verbatim) !== verbatim,
      };
    });
    for (const link of links) viable.set(link.head.id, link);
    const chosen = links.find(({ head }) => head.id === named);
    const parent = chosen ?? links.toSorted((a, b) => compare(b, a)).at(-1);
    if (!parent) continue;
    const ambiguous =
      !chosen && links.some((link) => compare(link, parent) === 0 && link.head.tokens !== parent.head.tokens);
    if (!ambiguous || parent.resembling === 0) deepest = { parent, ambiguous };
  }
  return deepest;
}
