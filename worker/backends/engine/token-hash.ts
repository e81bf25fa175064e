// Hashes of texts, for guesses alone: a collision may cost time, and can never change a token.

export function mix(hash: number, value: number): number {
  const product = Math.imul(hash ^ value, 0x9e3779b1);
  return Math.imul(product ^ (product >>> 15), 0x85ebca6b) ^ (product >>> 13);
}

/** The hash of an empty text under this cache salt. */
export const hashOfSalt = (salt: string) => Buffer.from(salt).reduce(mix, 1);
