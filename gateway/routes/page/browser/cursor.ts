import type { TokenPainter } from './tokens.js';

/** The token that the detail line is about. The mouse, the arrow keys and the jump to the least likely all move it. */
export class TokenCursor {
  private painter: TokenPainter | undefined;
  private current: Element | undefined;
  private jumps = 0;
  private readonly hint: string | null;

  constructor(
    tree: HTMLElement,
    private readonly detail: HTMLElement,
  ) {
    this.hint = detail.textContent;
    tree.onpointermove = ({ target }) => this.moveTo(target as Element);
    tree.addEventListener('focusin', ({ target }) => {
      const block = target as Element;
      if (block.matches('.tokens') && this.current?.parentElement !== block) this.moveTo(block.firstElementChild);
    });
    tree.onkeydown = (event) => {
      const block = event.target as Element;
      if (!block.matches('.tokens')) return;
      const moves: Record<string, Element | null | undefined> = {
        ArrowLeft: this.current?.previousElementSibling,
        ArrowRight: this.current?.nextElementSibling,
        Home: block.firstElementChild,
        End: block.lastElementChild,
      };
      if (!(event.key in moves)) return;
      event.preventDefault();
      this.moveTo(moves[event.key]);
      this.current?.scrollIntoView({ block: 'nearest' });
    };
  }

  follow(painter: TokenPainter): void {
    this.painter = painter;
    this.current = undefined;
    this.jumps = 0;
    this.detail.textContent = this.hint;
  }

  /** Each further call goes to the next least likely. */
  toLeastLikely(): void {
    const token = this.painter?.leastLikely(this.jumps++);
    if (!token) return;
    for (let fold = token.closest('details'); fold; fold = fold.parentElement?.closest('details') ?? null)
      fold.open = true;
    this.moveTo(token);
    token.parentElement?.focus({ preventScroll: true });
    token.scrollIntoView({ block: 'center', inline: 'center' });
  }

  private moveTo(token: Element | null | undefined): void {
    const text = token && this.painter?.describe(token);
    if (!token || !text) return;
    this.current?.classList.remove('current');
    this.current = token;
    token.classList.add('current');
    this.detail.textContent = text;
  }
}
