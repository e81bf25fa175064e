// What drafts cost, as multiples of a step without any. That depends on the device and the model: a dense model's second
// row is nearly free and a mixture's is not, and a CUDA graph cannot replay a step with drafts. So it is measured.
//
// A step of r rows is taken to cost the larger of 1 and r / ridge, with the corner rounded off, and `surcharge` times as
// much if it has drafts. The two numbers are fitted to pairs of neighbouring steps, so a machine or a context that slows
// down all steps changes nothing.

export interface TimedStep {
  /** Its number. */
  step: number;
  sequences: number;
  drafted: number;
  ms: number;
}

interface Fit {
  ridge: number;
  surcharge: number;
}

const prior: Fit = { ridge: 8, surcharge: 1 };
const ridges = Array.from({ length: 33 }, (_, at) => 2 ** (at / 4));
const surcharges = [1, 1.1, 1.25, 1.5, 2, 3, 5];
/** What a token from the int8 copy is taken to cost until that is measured. */
const coarsePrior = 0.6;

/** How many measurements count, and for how many steps. What was too dear is tried again after that. */
const mostSamples = 48;
const lifetime = 2000;
/** A fit takes a while, so it waits for so many new pairs, and for a third of them to be new. */
const pairsPerFit = 4;

function costOf({ ridge, surcharge }: Fit, { sequences, drafted }: Pick<TimedStep, 'sequences' | 'drafted'>): number {
  return (1 + ((sequences + drafted) / ridge) ** 4) ** (1 / 4) * (drafted > 0 ? surcharge : 1);
}

const distance = (a: number, b: number) => Math.abs(Math.log(a / b));

export class StepCosts {
  /** The last step that was measured. */
  last?: TimedStep;
  private fit = prior;
  private pairs: [TimedStep, TimedStep][] = [];
  private newPairs = 0;
  private coarse: { step: number; cost: number }[] = [];

  /** Whether the next step should have no drafts, so that there is something to compare those with. */
  get wantsPlainStep(): boolean {
    if (!this.last?.drafted) return false;
    return this.pairs.filter(([a, b]) => a.drafted === 0 || b.drafted === 0).length < pairsPerFit;
  }

  /** Steps of so many sequences with 0, 1, … `most` drafted rows. */
  curve(sequences: number, most: number): number[] {
    return Array.from({ length: most + 1 }, (_, drafted) => this.relative({ sequences, drafted }));
  }

  /** One token for each sequence from the int8 copy. */
  coarseToken(): number {
    const costs = [coarsePrior, coarsePrior, ...this.coarse.map(({ cost }) => cost)];
    return costs.sort((a, b) => a - b)[(costs.length - 1) >> 1] as number;
  }

  /** `coarseMs` is how long the int8 copy took to make the step's drafts, if it did. */
  note(timed: TimedStep, coarseMs?: number): void {
    const { last } = this;
    const { step, sequences, drafted, ms } = timed;
    if (!(ms > 0)) return;
    this.last = timed;
    if (coarseMs !== undefined && drafted > 0) {
      this.coarse.push({ step, cost: (coarseMs * sequences) / drafted / (ms / this.relative(timed)) });
    }
    this.coarse = this.coarse.slice(-mostSamples / 4).filter((sample) => sample.step > step - lifetime);

    if (last?.step === step - 1 && last.sequences === sequences && last.drafted !== drafted) {
      this.pairs.push([last, timed]);
      this.newPairs++;
    }
    const expired = (this.pairs[0]?.[0].step ?? step) <= step - lifetime;
    if (!expired && this.newPairs < Math.max(pairsPerFit, this.pairs.length / 3)) return;
    this.pairs = this.pairs.slice(-mostSamples).filter(([first]) => first.step > step - lifetime / 2);
    this.newPairs = 0;
    this.refit();
  }

  private relative(rows: Pick<TimedStep, 'sequences' | 'drafted'>): number {
    return costOf(this.fit, rows) / costOf(this.fit, { sequences: rows.sequences, drafted: 0 });
  }

  /** Absolute errors let no step that was held up count for much. The prior weighs as much as two or three pairs. */
  private refit(): void {
    let least = Infinity;
    for (const ridge of ridges) {
      for (const surcharge of surcharges) {
        const fit = { ridge, surcharge };
        let error = 0.7 * distance(ridge, prior.ridge) + 2.5 * distance(surcharge, prior.surcharge);
        for (const [a, b] of this.pairs) error += distance(b.ms / a.ms, costOf(fit, b) / costOf(fit, a));
        if (error < least) [least, this.fit] = [error, fit];
      }
    }
  }
}
