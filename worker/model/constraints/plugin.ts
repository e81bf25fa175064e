// The interface of a logits-processor plug-in, which the package exports as `tokenwire/plugin`.

/** A module's default export. It is called once when the worker starts; an exception stops the start. */
export type Plugin = (model: Model) => Processor | Promise<Processor>;

/** Called once for each choice of a request that names the plug-in. An exception is a 400 with its message. */
export type Processor = (request: Request) => Step | Promise<Step>;

/**
 * Called before each token with the whole output so far. The result must depend on nothing but the request and
 * `outputIds`: after a failover, another worker's first call already has many of them. An exception fails the request.
 */
export type Step = (outputIds: readonly number[]) => Steering | undefined | Promise<Steering | undefined>;

export interface Steering {
  /** The next token is one of these. */
  allow?: Iterable<number>;
  /** The next token is none of these. */
  ban?: Iterable<number>;
  /** Pairs of a token and a finite number that is added to its logit. */
  bias?: Iterable<readonly [number, number]>;
}

export interface Model {
  /** The folder that holds config.json and tokenizer.json. */
  folder: string;
  /** Each token's text, by ID. Part of a character reads as U+FFFD, and an ID without a token as "". */
  tokens: readonly string[];
  /** The IDs of control tokens, such as EOS. */
  special: ReadonlySet<number>;
}

export interface Request {
  promptIds: readonly number[];
  /** The request's `vllm_xargs`, which all of its plug-ins share. */
  arguments: Readonly<Record<string, Scalar | Scalar[]>>;
  /** What the model writes around its reasoning, such as `<think>` and `</think>`. */
  reasoning: Markers;
}

export interface Markers {
  open: string;
  close: string;
}

export type Scalar = string | number | boolean;
