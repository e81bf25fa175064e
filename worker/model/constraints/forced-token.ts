import type { v1 } from '../../../proto/contract.js';

/**
 * Whether the request forces the token at this output position, or masks leave the policy only one. `mask` is that of the
 * grammar and the plug-ins. Temperature and filters do not count, since the policy's own logits decide what they keep.
 */
export function isForced(sampling: v1.Sampling, position: number, mask?: Uint32Array): boolean {
  const { allowedTokenIds, stopTokenIds, minTokens, forcedTokenIds } = sampling;
  if (position < forcedTokenIds.length) return true;
  const candidates = allowedTokenIds.length > 0 ? allowedTokenIds : mask && tokensOf(mask);
  let only: number | undefined;
  for (const id of candidates ?? []) {
    if (mask && !((mask[id >> 5] ?? 0) & (1 << (id % 32)))) continue;
    if (position < minTokens && stopTokenIds.includes(id)) continue;
    if (only !== undefined && id !== only) return false;
    only = id;
  }
  return only !== undefined;
}

function* tokensOf(mask: Uint32Array): Iterable<number> {
  for (let at = 0; at < mask.length; at++) {
    for (let word = mask[at] as number; word !== 0; word &= word - 1) yield 32 * at + 31 - Math.clz32(word & -word);
  }
}
