import type { ModelFiles } from '../../../../tokenizer/model-files.js';
import { invalid } from '../../../ground/errors.js';
import type { Image, ImageSource } from '../../../ground/image.js';
import type { Loan } from '../../../ground/loan.js';
import { imageSources, type Message } from '../conversation.js';
import type { Tokenizer } from '../tokenizer.js';
import { IMAGE_MODEL_TYPES, imageLayout, mediaTokens } from './image-layouts.js';
import { ImageReader } from './image-reader.js';
import { ImageTokens, type PromptImages } from './image-tokens.js';

export interface ImageOptions {
  modelType: string;
  /** The hosts that images may be fetched from. */
  allowedMediaDomains?: string[];
}

export interface PlacedPrompt {
  ids: number[];
  images: PromptImages | undefined;
}

/** How a request's images become part of a model's prompt. A model that takes none refuses them here. */
export class ModelImages {
  /** The tokens that only an image may bring. Undefined if the model takes no images. */
  readonly reserved: string[] | undefined;
  private readonly tokens: ImageTokens | undefined;
  private readonly reader: ImageReader;

  constructor(
    files: ModelFiles,
    tokenizer: Tokenizer,
    private readonly options: ImageOptions,
  ) {
    const layout = imageLayout(options.modelType, files);
    this.reserved = layout && mediaTokens(layout);
    this.tokens = layout && new ImageTokens(layout, tokenizer);
    this.reader = new ImageReader(options.allowedMediaDomains ?? []);
  }

  /** `sources` are all of one request's. */
  async read(sources: ImageSource[], param: string, loan: Loan): Promise<Image[]> {
    if (sources.length === 0) return [];
    if (this.tokens) return this.reader.read(sources, param, loan);
    throw invalid(
      param,
      `has an image, which this model (${this.options.modelType}) does not take here. Images need a vLLM or SGLang ` +
        `worker (--engine), and a model with an image processor whose type is one of ${IMAGE_MODEL_TYPES.join(', ')}`,
    );
  }

  /** Reads the messages' images. Each source becomes its image, so every copy of a message has it, such as one to store. */
  async readIn(messages: Message[], loan: Loan): Promise<Image[]> {
    const sources = imageSources(messages);
    const images = await this.read(sources, 'messages', loan);
    return sources.map((source, index) => Object.assign(source, images[index]));
  }

  /** Gives each image its tokens, unless it has them already. */
  async place(ids: number[], images: Image[], param: string): Promise<PlacedPrompt> {
    return this.tokens && images.length > 0 ? this.tokens.place(ids, images, param) : { ids, images: undefined };
  }

  /** The same for a prompt that is a client's own, who may have left its images out. */
  async placeGiven(ids: number[], images: Image[], param: string): Promise<PlacedPrompt> {
    if (images.length === 0) this.tokens?.expectNone(ids, param);
    return this.place(ids, images, param);
  }

  /** Where an output first has a reserved token, if it has one. */
  strayIn(output: ArrayLike<number>): number | undefined {
    return this.tokens?.firstIn(output);
  }
}
