import type { Store } from './store.js';

/** Writes what `change` makes of a register's text, unless that is the same. It runs again if another gateway has written meanwhile. */
export async function changeRegister(
  store: Store,
  name: string,
  change: (stored: string | undefined) => string | undefined,
): Promise<void> {
  for (;;) {
    const stored = await store.getRegister(name);
    const next = change(stored);
    if (next === undefined || next === stored || (await store.swapRegister(name, stored, next))) return;
  }
}
