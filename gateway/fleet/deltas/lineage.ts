/** A worker that is further behind gets the whole set, which is less work for it than so many passes over its disk. */
const MOST_STEPS = 4;

/** Digests of kept sets. An empty `base` is the workers' starting weights. */
export interface Step {
  base: string;
  delta: string;
  result: string;
}

/** The last deltas that this gateway has applied. Forgetting them costs a worker a whole transfer, and nothing else. */
export class Lineage {
  private steps: Step[] = [];

  get deltas(): string[] {
    return this.steps.map(({ delta }) => delta);
  }

  add(step: Step): void {
    if (step.base !== step.result) this.steps = [...this.steps, step].slice(-MOST_STEPS);
  }

  /** The steps that lead from one set to another, or none. */
  between(from: string, to: string): Step[] {
    const path: Step[] = [];
    for (const step of this.steps.toReversed()) {
      if (step.result !== (path[0]?.base ?? to)) continue;
      path.unshift(step);
      if (step.base === from) return path;
    }
    return [];
  }
}
