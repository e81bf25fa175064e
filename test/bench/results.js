/** Samples, by metric, case and contestant, in the order in which each first appeared. */
import { cpus } from 'node:os';

export function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export const rounded = (value) => (value >= 100 ? value.toFixed(0) : value.toPrecision(3));

export class Results {
  version = 1;
  machine = `${cpus().length} × ${cpus()[0].model}, Node ${process.versions.node}`;
  /** `{metric, rows: [{case, contestant, samples}]}` */
  tables = [];
  /** Sentences that follow the tables. */
  remarks = [];
  #numerators = [];

  /** Adds a column to every table for each of these contestants: its median over the row's, in the same case. */
  compare(contestants) {
    this.#numerators = contestants;
  }

  /** Records one sample of each of the metrics, and shows it as progress. */
  add(name, contestant, metrics) {
    for (const [metric, value] of Object.entries(metrics)) {
      if (!this.#rows(metric)) this.tables.push({ metric, rows: [] });
      if (!this.#row(metric, name, contestant)) this.#rows(metric).push({ case: name, contestant, samples: [] });
      this.#row(metric, name, contestant).samples.push(value);
    }
    const shown = Object.entries(metrics).map(([metric, value]) => `${metric}: ${rounded(value)}`);
    console.error(`${name}, ${contestant}. ${shown.join('; ')}`);
  }

  /** NaN where nothing was measured. */
  median(metric, name, contestant) {
    return median(this.#row(metric, name, contestant)?.samples ?? []);
  }

  toMarkdown() {
    return [...this.tables.map((table) => this.#markdownTable(table)), ...this.remarks, this.machine].join('\n\n');
  }

  #markdownTable({ metric, rows }) {
    const numerators = rows.every((row) => row.contestant === rows[0].contestant) ? [] : this.#numerators;
    const cases = rows.map((row) => row.case);
    const header = [metric, '', 'Median', 'Range', ...numerators.map((name) => `${name} ÷ this`)];
    const body = rows
      .toSorted((a, b) => cases.indexOf(a.case) - cases.indexOf(b.case))
      .map(({ case: name, contestant, samples }) => [
        name,
        contestant,
        rounded(median(samples)),
        `${rounded(Math.min(...samples))}–${rounded(Math.max(...samples))}`,
        ...numerators.map((other) => (this.median(metric, name, other) / median(samples)).toFixed(2)),
      ]);
    const widths = header.map((_, column) => Math.max(3, ...[header, ...body].map((cells) => cells[column].length)));
    return [header, widths.map((width) => '-'.repeat(width)), ...body]
      .map((cells) => `| ${cells.map((cell, column) => cell.padEnd(widths[column])).join(' | ')} |`)
      .join('\n');
  }

  #rows(metric) {
    return this.tables.find((table) => table.metric === metric)?.rows;
  }

  #row(metric, name, contestant) {
    return this.#rows(metric)?.find((row) => row.case === name && row.contestant === contestant);
  }
}
