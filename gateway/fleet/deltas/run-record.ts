// What the gateways remember of a trainer's run of deltas, so that any of them can take its next call, also after a restart.
import { z } from 'zod';
import { ApiError } from '../../ground/errors.js';
import type { Roster } from '../../resources/pool/roster.js';
import { changeRegister } from '../../resources/store/change-register.js';
import type { Store } from '../../resources/store/store.js';
import { registerOf } from '../kept-identity.js';
import { publisher } from './publishers.js';

const run = z.object({
  id: z.string(),
  by: publisher,
  /** Where the versions are published. SkyRL says so only with the first. */
  folder: z.string().optional(),
  /** What slime calls the weights that it has pulled. Nothing is read or written there. */
  alias: z.string().optional(),
  /** The version that needs no delta: the weights in `baseFolder`, or else the workers' starting weights. */
  baseVersion: z.int(),
  baseFolder: z.string().optional(),
  /** Whether an earlier run has built on the same `baseVersion`. */
  baseUsed: z.boolean().optional(),
  startingWeights: z.string(),
  /** The version that the next update is to. */
  target: z.int().optional(),
  /** Versions that have been made into kept sets: the last that served, and the last that was made. */
  served: z.object({ version: z.int(), digest: z.string() }).optional(),
  made: z.object({ version: z.int(), digest: z.string() }).optional(),
});
export type Run = z.infer<typeof run>;

const stored = z.object({ format: z.literal(1), run: run.optional() });

export class RunRecord {
  private readonly register: string;

  constructor(
    private readonly store: Store,
    private readonly roster: Roster,
  ) {
    this.register = registerOf(roster, 'deltas');
  }

  get startingWeights(): string {
    return this.roster.identity?.startingWeights ?? '';
  }

  async read(): Promise<Run | undefined> {
    return this.parse(await this.store.getRegister(this.register));
  }

  /** `decide` runs again if another gateway has written meanwhile. */
  async change<Next extends Run | undefined>(decide: (run?: Run) => Next): Promise<Next> {
    let run: Next | undefined;
    await changeRegister(this.store, this.register, (text) => {
      run = decide(this.parse(text));
      return run || text ? JSON.stringify({ format: 1, run }) : text;
    });
    return run as Next;
  }

  /** A run ends with the pool that it began on. */
  private parse(text: string | undefined): Run | undefined {
    if (text === undefined) return undefined;
    const { data } = stored.safeParse(JSON.parse(text));
    if (!data)
      throw new ApiError('internal', "The store's record of deltas has a format that this gateway does not know.");
    const [then, now] = [data.run?.startingWeights, this.startingWeights];
    return then && now && then !== now ? undefined : data.run;
  }
}
