// Keeps a copy of the chosen episodes. A look costs a listing, and turns are read only when there are new ones.
import { fetchSessions, fetchTurns, NoAccess, NotFound, Outage } from './api.js';
import type { Session, Turn } from './replies.js';
import { addTexts } from './texts.js';

/** Some sessions, or a group: that of one folder, or else all of that name under the prefix. */
export interface Choice {
  ids: string[];
  group: string | undefined;
  folder: string | undefined;
  prefix: string;
}

export class Episode {
  session: Session | undefined;
  /** It is not in the store. What was read of it stays, since a trainer deletes episodes while someone reads them. */
  gone = true;
  turns: Turn[] = [];
  /** Why its turns cannot be read. */
  problem: string | undefined;
  private read: string | undefined;

  constructor(readonly id: string) {}

  async readTurns(): Promise<void> {
    const stamp = `${this.session?.created} ${this.session?.turns}`;
    if (this.gone || stamp === this.read) return;
    try {
      const known = new Map(this.turns.map((turn) => [turn.id, turn]));
      const turns = await fetchTurns(this.id);
      await addTexts(turns.filter(({ id }) => !known.has(id)));
      this.turns = turns.map((turn) => known.get(turn.id) ?? turn);
      this.read = stamp;
      this.problem = undefined;
    } catch (error) {
      if (error instanceof Outage || error instanceof NoAccess) throw error;
      if (error instanceof NotFound) this.gone = true;
      else this.problem = (error as Error).message;
    }
  }
}

export class Episodes {
  private readonly known: Map<string, Episode>;

  constructor(readonly choice: Choice) {
    this.known = new Map(choice.ids.map((id) => [id, new Episode(id)]));
  }

  async list(): Promise<Episode[]> {
    const sessions = await this.sessions();
    for (const episode of this.known.values()) episode.gone = true;
    for (const session of sessions) {
      const episode = this.known.get(session.id) ?? new Episode(session.id);
      this.known.set(session.id, Object.assign(episode, { session, gone: false }));
    }
    return [...this.known.values()];
  }

  private async sessions(): Promise<Session[]> {
    const { ids, group, folder, prefix } = this.choice;
    // An ID comes first among those that start with it.
    const named = await Promise.all(ids.map((id) => fetchSessions({ prefix: id, limit: 1 })));
    const found = named.flatMap(({ sessions }) => sessions.filter(({ id }) => ids.includes(id)));
    for (let after: string | null = ''; group !== undefined && after !== null; ) {
      const { sessions, next } = await fetchSessions({ prefix: folder ?? prefix, group, after, limit: 1000 });
      found.push(...sessions.filter(({ id }) => folder === undefined || !id.includes('/', folder.length)));
      after = next;
    }
    return found;
  }
}
