// Sets of tokens in the layout of `Restriction.mask`. Each function changes the mask that it is given, and returns it.

export function allow(mask: Uint32Array, ids: Iterable<number>): Uint32Array {
  for (const id of ids) mask[id >> 5] = (mask[id >> 5] as number) | (1 << (id % 32));
  return mask;
}

export function intersect(mask: Uint32Array, other: Uint32Array): Uint32Array {
  for (let word = 0; word < mask.length; word++) mask[word] = (mask[word] as number) & (other[word] as number);
  return mask;
}
