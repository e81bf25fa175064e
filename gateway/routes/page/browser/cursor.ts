import { field, remember } from './address.js';
import { setText } from './dom.js';
import type { Token, TokenPainter } from './tokens.js';

/** The token that the detail line is about. A click, the arrow keys and the jump choose it, and the mouse borrows the line. */
export class TokenCursor {
  private painter: TokenPainter | undefined;
  private chosen: Token | undefined;
  private pointed: Token | undefined;
  private jumps = 0;
  private readonly hint: string;

  constructor(
    private readonly tree: HTMLElement,
    private readonly detail: HTMLElement,
  ) {
    this.hint = detail.textContent ?? '';
    const at = (target: EventTarget | null) => this.painter?.tokenAt(target as Element | null);
    const shown = (block: Element) => [...block.children].filter((node) => node.checkVisibility());
    tree.onpointermove = ({ target }) => this.point(at(target));
    tree.onpointerleave = () => this.point(undefined);
    tree.onclick = ({ target }) => this.choose(at(target));
    tree.onkeydown = (event) => {
      const block = event.target as Element;
      if (!block.matches('.tokens') || event.altKey || event.metaKey) return;
      const nodes = shown(block);
      const now = nodes.indexOf(this.chosen?.node as Element);
      const next = { ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: nodes.length - 1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      this.choose(at(nodes[Math.max(0, next)] ?? null));
      this.chosen?.node.scrollIntoView({ block: 'nearest' });
    };
  }

  follow(painter: TokenPainter): void {
    this.painter = painter;
    this.chosen = undefined;
    this.jumps = 0;
    this.point(undefined);
  }

  /** Goes to the token that the address names, once that is drawn. */
  restore(): void {
    const place = field('token');
    if (place && place !== this.chosen?.place) {
      const turn = this.tree.querySelector(`[data-turn="${CSS.escape(place.replace(/:\d+$/, ''))}"]`);
      this.reveal(this.tokensIn(turn).find((token) => token.place === place));
    }
    this.point(this.pointed);
  }

  /** Each further call goes to the next least likely of the sampled tokens. */
  toLeastLikely(): void {
    const sampled = this.tokensIn(this.tree).filter(({ logprob }) => logprob !== undefined);
    this.reveal(sampled.sort((a, b) => (a.logprob ?? 0) - (b.logprob ?? 0))[this.jumps++ % sampled.length]);
  }

  private tokensIn(root: Element | null): Token[] {
    return [...(root?.querySelectorAll('.token') ?? [])].flatMap((node) => this.painter?.tokenAt(node) ?? []);
  }

  private reveal(token: Token | undefined): void {
    if (!token) return;
    for (let fold = token.node.closest('details'); fold; fold = fold.parentElement?.closest('details') ?? null)
      fold.open = true;
    this.choose(token);
    token.node.parentElement?.focus({ preventScroll: true });
    token.node.scrollIntoView({ block: 'center', inline: 'center' });
  }

  private choose(token: Token | undefined): void {
    if (!token) return;
    this.chosen?.node.classList.remove('current');
    this.chosen = token;
    token.node.classList.add('current');
    this.point(undefined);
    remember({ token: token.place });
  }

  private point(token: Token | undefined): void {
    this.pointed = token;
    setText(this.detail, (token ?? this.chosen)?.describe() ?? this.hint);
  }
}
