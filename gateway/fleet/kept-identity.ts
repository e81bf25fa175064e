import { z } from 'zod';
import { ApiError } from '../ground/errors.js';
import type { Roster } from '../resources/pool/roster.js';
import type { Store } from '../resources/store/store.js';

/** A model's own register. The first model's have no suffix, as in a store that was written for one model. */
export const registerOf = ({ name }: Pick<Roster, 'name'>, register: string) =>
  name ? `${register}:${name}` : register;

export const storedProbe = z.object({
  tokenIds: z.array(z.uint32()),
  logprobs: z.array(z.number()),
  tolerance: z.number(),
});

/** How workers compute the digests is part of the format. */
const stored = z.object({
  format: z.literal(1),
  arithmetic: z.string(),
  precision: z.string(),
  startingWeights: z.string(),
  startingProbe: storedProbe.optional(),
  label: z.string(),
});

/** Keeps the pool's identity in the store, so that all gateways admit the same workers, also after a restart. */
export class KeptIdentity {
  /** What the register held when this gateway last read or wrote it. */
  private known: string | undefined;

  constructor(
    private readonly store: Store,
    private readonly roster: Roster,
  ) {}

  /** What another gateway has written outranks this one's own. The roster must have the store's state by now. */
  async sync(): Promise<void> {
    const text = await this.store.getRegister(registerOf(this.roster, 'pool'));
    if (text !== undefined && text !== this.known) {
      const { data } = stored.safeParse(JSON.parse(text));
      if (!data)
        throw new ApiError(
          'internal',
          "The pool's identity in the store has a format that this gateway does not know.",
        );
      this.known = text;
      this.roster.adoptIdentity(data);
    }
    const { identity } = this.roster;
    const own = identity && JSON.stringify(stored.parse({ format: 1, ...identity }));
    if (!own || own === text) return;
    if (await this.store.swapRegister(registerOf(this.roster, 'pool'), text, own)) this.known = own;
    else await this.sync();
  }
}
