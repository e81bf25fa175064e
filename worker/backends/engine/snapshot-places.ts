// Where a hybrid's sequence leaves snapshots on its way. A chunk ends at each, as only a span's last state is kept.
//
//   prompt  before the prompt's last token, where its other samples start
//   fork    where its prompt parts from another's, as after a shared system prompt
//   trail   at intervals, in an output that may turn out to have ended a few tokens ago, at a stop string
import { commonLength } from './prefix-index.js';
import type { Sequence } from './sequence.js';
import type { SnapshotKind } from './state-cache.js';

export class SnapshotPlaces {
  /** The first sequence of the latest prompt to arrive, until it leaves. */
  private latest?: Sequence;
  /** Where the next prompt to arrive parts from a sequence's. */
  private readonly forks = new Map<Sequence, number>();

  /** `spacing` is the tokens between a trail's snapshots. A fork must save twice as many. */
  constructor(private readonly spacing: number) {}

  /** A fork that is known before anything is computed saves the second prompt from computing its way there again. */
  arrive(sequence: Sequence): void {
    const { latest } = this;
    const { promptIds } = sequence.submission;
    if (latest?.submission === sequence.submission) return;
    if (latest?.salt === sequence.salt) {
      const common = commonLength(latest.submission.promptIds, promptIds);
      if (common === promptIds.length && common === latest.submission.promptIds.length) return;
      this.forks.set(latest, common);
    }
    this.latest = sequence;
  }

  leave(sequence: Sequence): void {
    this.forks.delete(sequence);
    if (this.latest === sequence) this.latest = undefined;
  }

  /** Where the sequence's next span must end at the latest. */
  nextStop(sequence: Sequence): number {
    const { table, submission } = sequence;
    if (!table?.recurrence || table.salt === undefined) return Infinity;
    const promptEnd = submission.promptIds.length - 1;
    const least = Math.max(table.length + 1, table.recurrence.savedAt + 2 * this.spacing);
    const forks = [this.forks.get(sequence) ?? 0, table.known].filter((position) => position >= least);
    return table.length < promptEnd ? Math.min(promptEnd, ...forks) : Infinity;
  }

  /** The snapshot that is due if the sequence's next span ends at `end`. */
  dueAt(sequence: Sequence, end: number): SnapshotKind | undefined {
    const { promptIds, mayBeCut } = sequence.submission;
    if (end === this.nextStop(sequence)) return end === promptIds.length - 1 ? 'prompt' : 'fork';
    const savedAt = sequence.table?.recurrence?.savedAt ?? Infinity;
    return mayBeCut && end >= promptIds.length && end - savedAt >= this.spacing ? 'trail' : undefined;
  }
}
