/** A grammar may take this long for each call, and is slow once it has overrun that by `MOST_DEBT_MS` in all. */
const ALLOWANCE_MS = 25;
const MOST_DEBT_MS = 200;

interface Account {
  /** The reading of `clock` at which the grammar's next call is due. */
  due: number;
  debtMs: number;
}

/**
 * Calls that wait for one thread. Each grammar's stay in order, and the grammar that has had the least of the thread's
 * time goes next. So many sequences under one grammar do not hold up the few under another.
 */
export class FairQueue<Call extends { grammar: number }> {
  private readonly waiting = new Map<number, Call[]>();
  private readonly accounts = new Map<number, Account>();
  /** Follows the calls that are taken, so that a grammar saves up no time while it is idle. */
  private clock = 0;

  add(call: Call): void {
    const calls = this.waiting.get(call.grammar) ?? [];
    calls.push(call);
    this.waiting.set(call.grammar, calls);
  }

  /** The next call. One that is `last` is taken only when no other kind is ready. */
  take(last: (call: Call) => boolean): Call | undefined {
    const rank = (call: Call) => (last(call) ? Infinity : this.account(call.grammar).due);
    let next: Call | undefined;
    for (const [call] of this.waiting.values()) if (call && (!next || rank(call) < rank(next))) next = call;
    if (!next) return undefined;
    const calls = this.waiting.get(next.grammar) as Call[];
    if (calls.length === 1) this.waiting.delete(next.grammar);
    this.clock = Math.max(this.clock, this.account(next.grammar).due);
    return calls.shift();
  }

  charge(grammar: number, ms: number): void {
    const debtMs = Math.max(0, this.account(grammar).debtMs + ms - ALLOWANCE_MS);
    this.accounts.set(grammar, { due: this.clock + ms, debtMs });
  }

  isSlow(grammar: number): boolean {
    return this.account(grammar).debtMs > MOST_DEBT_MS;
  }

  forget(grammar: number): void {
    this.accounts.delete(grammar);
  }

  private account(grammar: number): Account {
    return this.accounts.get(grammar) ?? { due: 0, debtMs: 0 };
  }
}
