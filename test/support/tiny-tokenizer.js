/** Small tokenizers in the two styles that checkpoints ship, as tokenizer.json objects. */

const WORDS = `the a an and of to in is it you that he was for on are with as I they be at one have this from or by not
what all we when your can said there each which do how if will up out many then so some time two more day cat dog sat mat
good morning world hello weather city name answer question number helpful assistant user system tool`.split(/\s+/);
const PIECES = 'Good Hello The What You user assistant system tool name ing ed er ly es th re on at an in'.split(' ');
const MARKERS = ['<think>', '</think>', '<tool_call>', '</tool_call>'];
const BYTES = Array.from({ length: 256 }, (_, byte) => byte);

/**
 * Byte-level: <|endoftext|> 0 (also the BOS), <|im_start|> 1, <|im_end|> 2, then byte b at 3 + b, then merges.
 * SentencePiece, as Llama 2's: <unk> 0, <s> 1, </s> 2, then byte b at 3 + b, then pieces, <|im_start|> and <|im_end|>.
 * With `markers`, the reasoning and tool-call markers come last, as added tokens that are not special. `controls`
 * are more special tokens.
 */
export function tinyTokenizer({
  style = 'byte-level',
  addBos = style === 'sentencepiece',
  markers = true,
  controls = [],
} = {}) {
  const { specials, bos, alphabet, space, modelOptions, pipeline } = STYLES[style];
  const merges = learnMerges([...WORDS.map((word) => space + word), ...PIECES]);
  const tokens = [...new Set([...specials, ...alphabet, ...merges.map((pair) => pair.join(''))])];
  const vocab = Object.fromEntries(tokens.map((token, id) => [token, id]));

  const added = [...new Set([...specials, '<|im_start|>', '<|im_end|>', ...(markers ? MARKERS : []), ...controls])];
  let nextId = tokens.length;
  return {
    version: '1.0',
    truncation: null,
    padding: null,
    added_tokens: added.map((content) => ({
      id: vocab[content] ?? nextId++,
      content,
      single_word: false,
      lstrip: false,
      rstrip: false,
      normalized: false,
      special: !MARKERS.includes(content),
    })),
    ...pipeline,
    post_processor: addBos ? bosTemplate(bos, vocab[bos]) : null,
    model: { type: 'BPE', ...modelOptions, vocab, merges },
  };
}

const BYTE_LEVEL = { type: 'ByteLevel', add_prefix_space: false, trim_offsets: true, use_regex: true };

const STYLES = {
  'byte-level': {
    specials: ['<|endoftext|>', '<|im_start|>', '<|im_end|>'],
    bos: '<|endoftext|>',
    alphabet: byteLevelAlphabet(),
    space: 'Ġ',
    modelOptions: { unk_token: null, fuse_unk: false, byte_fallback: false },
    pipeline: { normalizer: null, pre_tokenizer: BYTE_LEVEL, decoder: BYTE_LEVEL },
  },
  sentencepiece: {
    specials: ['<unk>', '<s>', '</s>'],
    bos: '<s>',
    alphabet: [
      ...BYTES.map((byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, '0')}>`),
      '▁',
      ...BYTES.slice(0x21, 0x7f).map((byte) => String.fromCharCode(byte)),
    ],
    space: '▁',
    modelOptions: { unk_token: '<unk>', fuse_unk: true, byte_fallback: true },
    pipeline: {
      normalizer: {
        type: 'Sequence',
        normalizers: [
          { type: 'Prepend', prepend: '▁' },
          { type: 'Replace', pattern: { String: ' ' }, content: '▁' },
        ],
      },
      pre_tokenizer: null,
      decoder: {
        type: 'Sequence',
        decoders: [
          { type: 'Replace', pattern: { String: '▁' }, content: ' ' },
          { type: 'ByteFallback' },
          { type: 'Fuse' },
          { type: 'Strip', content: ' ', start: 1, stop: 0 },
        ],
      },
    },
  },
};

/** Visible bytes stand for themselves; the others take the code points from 256 up. */
function byteLevelAlphabet() {
  const visible = (byte) => (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);
  let next = 256;
  return BYTES.map((byte) => String.fromCharCode(visible(byte) ? byte : next++));
}

/** Merges that make each word one token. A later merge has a lower priority, so it cannot split an earlier word. */
function learnMerges(words) {
  const merges = [];
  for (const word of words) {
    const parts = [...word];
    while (parts.length > 1) {
      const positionOf = ([left, right]) => parts.findIndex((part, i) => part === left && parts[i + 1] === right);
      const known = merges.find((pair) => positionOf(pair) >= 0);
      const pair = known ?? parts.slice(0, 2);
      if (!known) merges.push(pair);
      parts.splice(positionOf(pair), 2, pair.join(''));
    }
  }
  return merges;
}

function bosTemplate(bos, id) {
  const segment = (name, type) => [
    { SpecialToken: { id: bos, type_id: type } },
    { Sequence: { id: name, type_id: type } },
  ];
  return {
    type: 'TemplateProcessing',
    single: segment('A', 0),
    pair: [...segment('A', 0), ...segment('B', 1)],
    special_tokens: { [bos]: { id: bos, ids: [id], tokens: [bos] } },
  };
}
