// Randomness as a pure function of seed, choice and position, so that any worker can continue any sequence.

/** Names one random draw. */
export interface DrawKey {
  seed: { low: number; high: number };
  choiceIndex: number;
  position: number;
}

const rotations = Uint8Array.of(13, 15, 26, 6, 17, 29, 16, 24);

/** Threefry-2x32 with 20 rounds: encrypts the two words of `block` in place. */
export function threefry(key0: number, key1: number, block: Uint32Array): void {
  let [first, second, third] = [key0 | 0, key1 | 0, key0 ^ key1 ^ 0x1bd11bda];
  let x = ((block[0] as number) + first) | 0;
  let y = ((block[1] as number) + second) | 0;
  for (let round = 0; round < 20; round++) {
    const bits = rotations[round & 7] as number;
    x = (x + y) | 0;
    y = ((y << bits) | (y >>> (32 - bits))) ^ x;
    if ((round & 3) === 3) {
      const used = first;
      first = second;
      second = third;
      third = used;
      x = (x + first) | 0;
      y = (y + second + (round >> 2) + 1) | 0;
    }
  }
  block[0] = x;
  block[1] = y;
}

/** Fills `target` with standard Gumbel noise. Each `level` of a draw is independent of the others. */
export function fillGumbel(target: Float32Array, { seed, choiceIndex, position }: DrawKey, level: number): void {
  const block = Uint32Array.of(choiceIndex, position);
  threefry(seed.low, seed.high, block);
  const [key0 = 0, key1 = 0] = block;
  for (let at = 0; at < target.length; at++) {
    if (at % 2 === 0) {
      block[0] = at;
      block[1] = level;
      threefry(key0, key1, block);
    }
    target[at] = -Math.log(-Math.log(((block[at % 2] as number) + 0.5) / 2 ** 32));
  }
}
