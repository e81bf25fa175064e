import type { Chunk } from './engine-dialect.js';

/** The names that we have given to one set of weights in the engine. */
export type Labels = ReadonlySet<string>;

/** The engine says that other weights sampled a request's tokens, from its output position `from` on. */
export class OtherWeights extends Error {
  constructor(
    label: string,
    readonly from: number,
  ) {
    super(`The engine sampled tokens under the version "${label}", which is not the one that they were labelled with.`);
  }
}

/** Holds the engine's own account of which weights sampled a request's tokens against ours, which goes by their arrival. */
export class LabelCheck {
  private readonly runs: { labels: Labels; start: number; end: number }[] = [];

  constructor(private position: number) {}

  /** Takes the request's next chunk, which has arrived under `labels`. */
  add({ tokens, label, spans = [] }: Chunk, labels: Labels): void {
    const start = this.position;
    this.position += tokens.length;
    const last = this.runs.at(-1);
    if (last?.labels === labels) last.end = this.position;
    else this.runs.push({ labels, start, end: this.position });

    const offset = this.runs[0]?.start ?? 0;
    for (const span of spans) {
      for (const run of this.runs) {
        const from = Math.max(offset + span.start, run.start);
        const overlaps = from < Math.min(offset + span.end, run.end);
        if (overlaps && !run.labels.has(span.version)) throw new OtherWeights(span.version, from);
      }
    }
    if (label !== undefined && tokens.length > 0 && !labels.has(label)) throw new OtherWeights(label, start);
  }
}
