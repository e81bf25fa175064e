/** Draws a table of results as SVG: a group of bars for each case, with the median as the bar and the range as a line. */
import { median, rounded } from './results.js';

const WIDTH = 720;
const LABEL_WIDTH = 190;
const BAR_WIDTH = 460;
const LINE = 22;

const escaped = (text) => text.replace(/[<&]/g, (character) => `&#${character.codePointAt(0)};`);
const text = (x, y, content, attributes = '') => `<text x="${x}" y="${y}" ${attributes}>${escaped(content)}</text>`;

export function plot({ metric, rows }) {
  const shapes = [];
  let y = 0;
  for (const name of new Set(rows.map((row) => row.case))) {
    const group = rows.filter((row) => row.case === name);
    const scale = BAR_WIDTH / Math.max(...group.flatMap((row) => row.samples));
    y += 1.5 * LINE;
    shapes.push(text(12, y, `${metric}: ${name}`, 'font-weight="bold"'));
    for (const { contestant, samples } of group) {
      y += LINE;
      const [low, middle, high] = [Math.min(...samples), median(samples), Math.max(...samples)].map((value) =>
        Math.round(value * scale),
      );
      const colour = /tokenwire/i.test(contestant) ? '#3b7dd8' : '#b4bcc6';
      shapes.push(
        text(LABEL_WIDTH - 8, y, contestant, 'text-anchor="end"'),
        `<rect x="${LABEL_WIDTH}" y="${y - 13}" width="${middle}" height="16" fill="${colour}"/>`,
        `<path d="M${LABEL_WIDTH + low} ${y - 5}H${LABEL_WIDTH + high}" stroke="#111"/>`,
        text(LABEL_WIDTH + high + 6, y, rounded(median(samples))),
      );
    }
  }
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${y + LINE}" font-family="sans-serif" font-size="13">`,
    `<title>${escaped(metric)}</title>`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    ...shapes,
    '</svg>\n',
  ].join('\n');
}
