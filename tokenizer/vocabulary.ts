import { isUtf8 } from 'node:buffer';
import { z } from 'zod';
import type { LoadedTokenizer, NativeTokenizer } from './native.js';

const decoderStep = z.object({
  type: z.string(),
  pattern: z.object({ String: z.string() }).optional(),
  content: z.string().optional(),
  replacement: z.string().optional(),
});

const decoderSchema = decoderStep.extend({ decoders: z.array(decoderStep).optional() });

/** Byte-level BPE spells a printable Latin-1 byte as itself, and the others as U+0100 onwards, in order. */
const byteOfCharacter = new Map<string, number>();
for (let byte = 0, spare = 0x100; byte < 256; byte++) {
  const printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);
  byteOfCharacter.set(String.fromCharCode(printable ? byte : spare++), byte);
}

function fromByteLevel(piece: string): Buffer {
  const bytes = Array.from(piece, (character) => byteOfCharacter.get(character));
  return bytes.includes(undefined) ? Buffer.from(piece) : Buffer.from(bytes as number[]);
}

export interface Token {
  bytes: Buffer;
  /** The bytes as text, with U+FFFD for a part of a character. */
  text: string;
  /** Whether the bytes are whole characters. */
  whole: boolean;
  special: boolean;
}

/**
 * What each token stands for in the middle of a text, by the decoder in tokenizer.json. The native decoder is no use
 * for one token: it loses a part of a character, and may strip a leading space.
 */
export class Vocabulary {
  private readonly tokens: Token[];
  /**
   * The bytes of the tokens met so far, side by side, where a long text finds them in the processor's cache. Each
   * token's place is its start, negated if it is special, and its end. No start is 0.
   */
  private packed = Buffer.alloc(0);
  private packedLength = 1;
  private readonly places: Int32Array;
  readonly special: ReadonlySet<number>;
  private readonly native: NativeTokenizer;
  private readonly steps: z.infer<typeof decoderStep>[];

  /** `size` is the model's. A token that the model has and the tokenizer lacks is empty. */
  constructor(
    tokenizer: LoadedTokenizer,
    readonly size: number,
  ) {
    const decoder = decoderSchema.safeParse(tokenizer.decoder).data;
    if (!decoder) throw new Error('tokenizer.json has no decoder, or one that is not supported');
    this.tokens = new Array(size);
    this.places = new Int32Array(2 * size);
    this.native = tokenizer.native;
    this.special = tokenizer.special;
    this.steps = decoder.decoders ?? [decoder];
    const known = ['ByteLevel', 'ByteFallback', 'Replace', 'Metaspace', 'Fuse', 'Strip'];
    const unknown = this.steps.find((step) => !known.includes(step.type));
    if (unknown) throw new Error(`tokenizer.json uses the decoder ${unknown.type}, which is not supported`);
  }

  token(id: number): Token {
    let token = this.tokens[id];
    if (!token) {
      const bytes = this.bytesOf(this.native.idToToken(id) ?? '');
      token = { bytes, text: bytes.toString(), whole: isUtf8(bytes), special: this.special.has(id) };
      this.tokens[id] = token;
    }
    return token;
  }

  /** The text of a run of tokens, with those of the special ones that are `shown`. */
  text(ids: readonly number[], shown: (special: Token) => boolean = () => true): string {
    const { places } = this;
    let output = Buffer.allocUnsafe(8 * ids.length);
    let length = 0;
    for (const id of ids) {
      if (places[2 * id] === 0) this.pack(id);
      const start = places[2 * id] as number;
      const end = places[2 * id + 1] as number;
      if (start < 0 && !shown(this.token(id))) continue;
      const { packed } = this;
      if (length + end - Math.abs(start) > output.length)
        output = Buffer.concat([output], 2 * length + end - Math.abs(start));
      for (let at = Math.abs(start); at < end; at++) output[length++] = packed[at] as number;
    }
    return output.toString('utf8', 0, length);
  }

  private pack(id: number): void {
    const { bytes, special } = this.token(id);
    const start = this.packedLength;
    const end = this.packedLength + bytes.length;
    if (end > this.packed.length) this.packed = Buffer.concat([this.packed], 2 * end);
    this.packed.set(bytes, start);
    this.places.set([special ? -start : start, end], 2 * id);
    this.packedLength = end;
  }

  private bytesOf(piece: string): Buffer {
    for (const { type, pattern, content = '', replacement } of this.steps) {
      if (type === 'ByteLevel') return fromByteLevel(piece);
      if (type === 'ByteFallback' && /^<0x[0-9A-F]{2}>$/.test(piece)) return Buffer.from(piece.slice(3, 5), 'hex');
      if (type === 'Replace' && pattern) piece = piece.replaceAll(pattern.String, content);
      if (type === 'Metaspace' && replacement) piece = piece.replaceAll(replacement, ' ');
    }
    return Buffer.from(piece);
  }
}
