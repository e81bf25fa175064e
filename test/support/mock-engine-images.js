/** How both engines read a Qwen2-VL's images, for sizes that need no scaling: a pad for each 28 × 28 pixels. */
import sharp from 'sharp';

/**
 * Gives a mock engine its `read`. `engine.readings` then has the `ids` and `urls` of every request with images, and
 * `engine.misread`, if set, changes the IDs that it reads.
 */
export function showImages(engine, pad) {
  engine.readings = [];
  engine.read = async (body) => {
    const urls = body.content_parts?.map(({ url }) => url) ?? body.image_data;
    if (!urls) return body;
    const sizes = await Promise.all(urls.map((url) => sharp(Buffer.from(url.split(',')[1], 'base64')).metadata()));
    const field = body.token_ids ? 'token_ids' : 'input_ids';
    const expanded = body[field].flatMap((id) => {
      const size = id === pad && sizes.shift();
      return size ? Array((size.width / 28) * (size.height / 28)).fill(pad) : id;
    });
    const ids = engine.misread?.(expanded) ?? expanded;
    engine.readings.push({ ids, urls });
    const asked = field === 'token_ids' ? body.return_token_ids : body.return_prompt_token_ids;
    return { ...body, [field]: ids, echo: asked && !engine.silent ? { prompt_token_ids: ids } : undefined };
  };
}
