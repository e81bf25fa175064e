import type { Turn } from './api.js';
import { count, element } from './dom.js';

/** The least probability of each shade, from the lightest. */
const SHADES = [0.9, 0.5, 0.1, 0.01, 0];
/** How many version colours style.css has. */
const VERSION_COLOURS = 6;

export const versionName = ({ version, adapter, base_version }: Turn['weight_versions'][number]) =>
  adapter ? `${adapter} ${version} on ${base_version}` : version;

/** Draws a session's tokens. Each gets the classes of all three shadings, and the style sheet shows the chosen one. */
export class TokenPainter {
  private readonly versions: string[];
  private readonly details = new WeakMap<EventTarget, () => string>();
  private readonly sampled: { token: HTMLElement; logprob: number }[] = [];

  constructor(turns: Turn[]) {
    this.versions = [...new Set(turns.flatMap((turn) => turn.weight_versions.map(versionName)))];
  }

  /** The tokens that a turn added, the first of which is at `offset` in its trajectory. */
  paint(turn: Turn, offset: number): HTMLElement {
    const block = Object.assign(element('div', 'tokens'), { tabIndex: 0 });
    let position = offset;
    const add = (id: number, classes: string, facts: () => string) => {
      const text = turn.texts[position - offset] ?? '';
      // A dot stands for a token that has no text of its own, such as the first bytes of a character.
      const token = element('span', `token ${classes}`, text.replaceAll('\n', '↵\n') || '·');
      const at = position++;
      this.details.set(token, () => `${JSON.stringify(text)} · ID ${id} · position ${at} · ${facts()}`);
      return block.appendChild(token);
    };

    const addPrompt = (end?: number) => {
      for (const id of turn.prompt_token_ids.slice(position - offset, end)) add(id, 'given', () => 'loss mask 0');
    };
    // An image stands in for its tokens, which are many and alike.
    for (const { id, start, end, file } of turn.images ?? []) {
      addPrompt(start);
      const alt = `image ${id.slice(0, 8)} · ${file?.width} × ${file?.height} · ${count(end - start, 'token')}`;
      const picture = Object.assign(element('img', 'token given'), { src: file?.url, alt });
      this.details.set(block.appendChild(picture), () => `${alt} · position ${offset + start} · loss mask 0`);
      position = offset + end;
    }
    addPrompt();
    turn.token_ids.forEach((id, index) => {
      const logprob = turn.logprobs[index] ?? 0;
      const probability = Math.exp(logprob);
      const span = turn.weight_versions.find(({ end }) => index < end);
      const version = span ? versionName(span) : '';
      const shade = SHADES.findIndex((least) => probability >= least);
      const forced = index < (turn.sampling.forced_token_ids?.length ?? 0);
      const token = add(id, `sampled ${forced ? 'forced' : ''} shade-${shade} ${this.versionClass(version)}`, () => {
        const percent = (probability * 100).toPrecision(3);
        return `loss mask ${forced ? '0 (forced)' : 1} · logprob ${logprob.toFixed(4)} (${percent}%) · version ${version}`;
      });
      if (!forced) this.sampled.push({ token, logprob });
    });
    return block;
  }

  /** A line about the token that was painted as this node, if it is one. */
  describe(node: EventTarget | null): string | undefined {
    return node ? this.details.get(node)?.() : undefined;
  }

  /** Of the sampled tokens, counting from 0 and round again. */
  leastLikely(rank: number): HTMLElement | undefined {
    return this.sampled.sort((a, b) => a.logprob - b.logprob)[rank % this.sampled.length]?.token;
  }

  legends(): HTMLElement[] {
    const sampled = (classes: string, label: string) => element('span', `sampled ${classes}`, label);
    const shades = SHADES.map((least, shade) => sampled(`shade-${shade}`, least ? `≥ ${least * 100}%` : 'less'));
    const versions = this.versions.map((version) => sampled(this.versionClass(version), version));
    return [
      element('div', 'for-logprob', 'Probability', ...shades),
      element('div', 'for-mask', sampled('', '1: sampled'), element('span', 'given', '0: prompt, template and forced')),
      element('div', 'for-version', 'Version', ...versions),
    ];
  }

  private versionClass(version: string): string {
    return `version-${this.versions.indexOf(version) % VERSION_COLOURS}`;
  }
}
