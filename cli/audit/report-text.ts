import type { AuditReport, TurnAudit } from './audit.js';

/** The report as a table with one row a turn, then what needs explaining, then the verdict. */
export function reportText(report: AuditReport): string {
  const rows = [['turn', 'result', 'version', 'checked', 'max gap', 'mean gap', 'drift'], ...report.turns.map(row)];
  const width = (column: number) => rows.reduce((most, cells) => Math.max(most, cells[column]?.length ?? 0), 0);
  const widths = rows[0]?.map((_, column) => width(column)) ?? [];
  const table = rows.map((cells) => cells.map((cell, column) => cell.padEnd(widths[column] ?? 0)).join('  '));
  return [
    table,
    report.turns.flatMap(remarks),
    report.lost ? ['The store has lost some of this session: it was evicted or expired, or Redis lost data.'] : [],
    report.running ? [`${report.running} more turns were still running.`] : [],
    [verdict(report)],
  ]
    .filter((lines) => lines.length > 0)
    .map((lines) => lines.map((line) => printable(line.trimEnd())).join('\n'))
    .join('\n\n');
}

function row({ id, status, weight_versions, checked_tokens, tokens, gap, drift }: TurnAudit): string[] {
  return [
    id,
    status.replace('_', ' '),
    weight_versions.join(',') || '-',
    `${checked_tokens}/${tokens}`,
    gap?.max.toExponential(1) ?? '-',
    gap?.mean.toExponential(1) ?? '-',
    drift ? `at ${drift.position}` : '-',
  ];
}

function remarks({ id, status, reason, gap, differences, drift }: TurnAudit): string[] {
  const lines = reason ? [reason] : [];
  if (status === 'mismatch') lines.push(`the largest gap is at token ${gap?.position}, in ${gap?.column}`);
  for (const [name, { positions, differing }] of Object.entries(differences)) {
    if (differing > 0) lines.push(`its ${name} differs at ${differing} of ${positions} positions`);
  }
  if (drift) {
    const [sampled, retokenized] = [drift.sampled, drift.retokenized].map((side) => JSON.stringify(side.token_strs));
    lines.push(`from token ${drift.position}, ${sampled} would be tokenized again as ${retokenized}`);
  }
  return lines.map((line) => `${id}: ${line}`);
}

function verdict({ turns, outcome, tolerance, served_weight_version }: AuditReport): string {
  const having = (status: TurnAudit['status']) => turns.filter((turn) => turn.status === status).length;
  const sum = (field: 'tokens' | 'checked_tokens') => turns.reduce((total, turn) => total + turn[field], 0);
  const incomplete = having('ok') > 0 ? 'INCOMPLETE' : 'NOTHING WAS CHECKED';
  const heading = { passed: 'Passed', failed: 'FAILED', incomplete }[outcome];
  return (
    `${heading}: ${having('ok')} of ${turns.length} turns within ${tolerance} on version ${served_weight_version}, ` +
    `${having('mismatch')} past it, ${having('refused')} refused, ${having('not_checked')} not checked. ` +
    `${turns.filter((turn) => turn.drift).length} would have drifted as text. ` +
    `${sum('checked_tokens')} of ${sum('tokens')} tokens were checked.`
  );
}

/** Keeps a model's text from steering the terminal. */
function printable(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}]/gu, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`);
}
