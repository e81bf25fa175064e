/** Generated folders of vision models, and images for them. Their weights are a tiny Llama's, which only mocks load. */
import { createHash } from 'node:crypto';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import sharp from 'sharp';
import { tinyCheckpoint } from './tiny-checkpoint.js';

export const VISION_CONFIG = { vocab_size: 704 };

const QWEN_TOKENS = ['<|vision_start|>', '<|vision_end|>', '<|image_pad|>', '<|video_pad|>'];

const TEMPLATE = `{% for message in messages %}<|im_start|>{{ message.role }}:
{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}{% elif message.role != 'system' %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}
{%- endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}`;

/**
 * By default a Qwen2-VL, which has a token for each 28 × 28 pixels and whose template shows no system's image. `tokens` are
 * added as special ones, and `plainTokens` as others. `files` are written as JSON, over what the folder has. The result has
 * the `folder`, and the `ids` of added tokens.
 */
export function visionModel({
  modelType = 'qwen2_vl',
  tokens = QWEN_TOKENS,
  plainTokens = [],
  chatTemplate = TEMPLATE,
  files = { 'preprocessor_config.json': {} },
  ...options
} = {}) {
  const folder = tinyCheckpoint({ config: VISION_CONFIG, chatTemplate, configStyle: 5, ...options });
  const read = (name) => JSON.parse(readFileSync(join(folder, name), 'utf8'));
  const tokenizer = read('tokenizer.json');
  const added = tokenizer.added_tokens;
  for (const content of [...tokens, ...plainTokens]) {
    const id = tokenizer.model.vocab[content] ?? Math.max(...added.map((token) => token.id)) + 1;
    added.push({ ...added[0], id, content, special: tokens.includes(content) });
  }
  const written = {
    ...files,
    'tokenizer.json': tokenizer,
    'config.json': { ...read('config.json'), model_type: modelType },
    'tokenizer_config.json': {
      ...read('tokenizer_config.json'),
      pad_token: added[0].content,
      ...files['tokenizer_config.json'],
    },
  };
  for (const [name, value] of Object.entries(written)) writeFileSync(join(folder, name), JSON.stringify(value));
  return { folder, ids: Object.fromEntries(added.map(({ content, id }) => [content, id])) };
}

export function imageOf(bytes, format = 'png') {
  const base64 = bytes.toString('base64');
  const url = `data:image/${format};base64,${base64}`;
  const id = createHash('sha256').update(bytes).digest('hex');
  return { bytes, base64, url, id, part: { type: 'image_url', image_url: { url } } };
}

/** An image of one colour. `orientation` is EXIF's. */
export async function picture(width, height, background = 'red', { format = 'png', channels = 3, orientation } = {}) {
  const image = sharp({ create: { width, height, channels, background } }).toFormat(format);
  return imageOf(await (orientation ? image.withMetadata({ orientation }) : image).toBuffer(), format);
}
