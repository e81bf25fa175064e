import { element } from './dom.js';
import { count, phrases, versionName } from './format.js';
import type { Turn } from './replies.js';

/** The least probability of each shade, from the lightest. */
const SHADES = [0.9, 0.5, 0.1, 0.01, 0];
/** How many version colours episodes.css has. */
const VERSION_COLOURS = 6;

export interface Token {
  node: HTMLElement;
  /** Its turn and position, as a link has them. */
  place: string;
  /** Only if it was sampled. */
  logprob?: number;
  describe(): string;
}

export const isForced = ({ loss_mask, sampling }: Turn, index: number) =>
  loss_mask ? loss_mask[index] === 0 : index < (sampling.forced_token_ids?.length ?? 0);

/** The mark of a line's end comes from the style sheet, so that a copy has only the text. */
const withLineEnds = (text: string) =>
  text.split(/(\n)/).flatMap((part) => (part === '\n' ? element('span', 'newline', part) : part || []));

/** Draws tokens. Each gets the classes of all three shadings, and the style sheet shows the chosen one. */
export class TokenPainter {
  private readonly versions: string[] = [];
  private readonly tokens = new WeakMap<Element, Token>();

  /** The tokens that a turn added, the first of which is at `offset` in its trajectory. */
  paint(turn: Turn, offset: number): HTMLElement {
    const block = Object.assign(element('div', 'tokens'), { tabIndex: 0 });
    let position = offset;
    const add = (id: number, classes: string, facts: () => string, logprob?: number) => {
      const at = position++;
      const text = turn.texts?.[at - offset];
      const node = block.appendChild(element('span', `token ${classes}`, ...withLineEnds(text ?? `${id} `)));
      const title = () => (text === '' ? 'part of a character' : JSON.stringify(text));
      const describe = () => phrases(title(), `ID ${id}`, `position ${at}`, facts());
      this.tokens.set(node, { node, place: `${turn.id}:${at}`, logprob, describe });
    };

    const addPrompt = (end?: number) => {
      for (const id of turn.prompt_token_ids.slice(position - offset, end)) add(id, 'given', () => 'loss mask 0');
    };
    // An image stands in for its tokens, which are many and alike.
    for (const { id, start, end, file } of turn.images ?? []) {
      addPrompt(start);
      const alt = phrases(`image ${id.slice(0, 8)}`, `${file?.width} × ${file?.height}`, count(end - start, 'token'));
      const positions = `positions ${offset + start} to ${offset + end - 1}`;
      const picture = Object.assign(element('img', ''), { src: file?.url, alt });
      const node = block.appendChild(element('figure', 'token given', picture, element('figcaption', '', positions)));
      const describe = () => phrases(alt, positions, 'loss mask 0');
      this.tokens.set(node, { node, place: `${turn.id}:${position}`, describe });
      position = offset + end;
    }
    addPrompt();

    for (const [index, id] of turn.token_ids.entries()) {
      const logprob = turn.logprobs[index] ?? 0;
      const span = turn.weight_versions.find(({ end }) => index < end);
      const version = span ? versionName(span) : '';
      const shade = SHADES.findIndex((least) => Math.exp(logprob) >= least);
      const forced = isForced(turn, index);
      const other = (kind: 'tempered' | 'raw') =>
        turn[`${kind}_logprobs`]?.[index]?.toFixed(4).replace(/^/, `${kind} `);
      const facts = () =>
        phrases(
          `loss mask ${forced ? '0 (forced)' : block.closest('.untrained') ? '0 (untrained turn)' : 1}`,
          `logprob ${logprob.toFixed(4)} (${(Math.exp(logprob) * 100).toPrecision(3)}%)`,
          other('tempered'),
          other('raw'),
          `version ${version}`,
          span?.context_version && `context from ${span.context_version}`,
        );
      const classes = `${forced ? 'forced' : 'sampled'} shade-${shade} ${this.versionClass(version)}`;
      add(id, classes, facts, forced ? undefined : logprob);
    }
    return block;
  }

  /** The token that was painted as this node, or around it. */
  tokenAt(node: Element | null | undefined): Token | undefined {
    const painted = node?.closest('.token');
    return painted ? this.tokens.get(painted) : undefined;
  }

  legends(): HTMLElement[] {
    const sampled = (classes: string, label: string) => element('span', `sampled ${classes}`, label);
    const shades = SHADES.map((least, shade) => sampled(`shade-${shade}`, least ? `≥ ${least * 100}%` : 'less'));
    const versions = this.versions.map((version) => sampled(this.versionClass(version), version));
    return [
      element('div', 'for-logprob', ...shades, element('span', 'forced', 'forced')),
      element('div', 'for-mask', sampled('', '1: trained'), element('span', 'given', '0: prompt, forced or untrained')),
      element('div', 'for-version', ...versions),
    ];
  }

  private versionClass(version: string): string {
    if (!this.versions.includes(version)) this.versions.push(version);
    return `version-${this.versions.indexOf(version) % VERSION_COLOURS}`;
  }
}
