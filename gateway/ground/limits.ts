/** What one request may hold. docs/api.md states each of these. */
export const limits = {
  bodyBytes: 64 * 1024 * 1024,
  jsonDepth: 128,
  /** All but the numbers in lists, which are bounded by the body's size and by `listItems`. */
  jsonValues: 2 ** 18,
  listItems: 2 ** 22,
  /** In any object but `logit_bias`, which may name a whole vocabulary. */
  objectMembers: 2 ** 14,
  promptCharacters: 8 * 1024 * 1024,
  n: 1024,
  prompts: 4096,
  choices: 16_384,
  /** Prompt tokens times `n`, since a reply may repeat the prompt in every choice. */
  choicePromptTokens: 2 ** 25,
  /** What a request's records could come to: the sum of its choices' `max_tokens`, and of all their alternatives. */
  recordEntries: 2 ** 27,
  /** Tokens and alternatives in the stored turns of one request. */
  turnEntries: 2 ** 22,
  /** The top tokens and candidates of all positions that one call of /score scores. */
  scoredEntries: 2 ** 24,
  /** The sampling masks and routed experts of one request: their bytes in its records, and their values in its turns. */
  replayBytes: 2 ** 30,
  turnReplayValues: 2 ** 26,
  /** Routed experts for one prompt, which a worker sends in one message. */
  promptRoutes: 10 ** 8,
  detokenized: 2 ** 20,
  /** Token IDs in `logit_bias` and the like, times the prompts of a batch. */
  settingTokens: 2 ** 21,
  stopStrings: 128,
  stopCharacters: 1024,
  tools: 512,
  images: 256,
  imageBytes: 20 * 1024 * 1024,
  imagePixels: 2 ** 26,
  /** Of all of a request's images. A small file can hold many pixels, and an engine decodes them all. */
  allImages: { bytes: 48 * 1024 * 1024, pixels: 2 ** 29 },
  nameCharacters: 256,
  metadataCharacters: 65_536,
  listedSessions: 1000,
  /** A worker takes no step while it scores them. */
  probeTokens: 1024,
  /** Uploads of weights that are open on one gateway, and the files of each. */
  openUploads: 64,
  uploadFiles: 8192,
} as const;
