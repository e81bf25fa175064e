/** What one request may hold. docs/api.md states each of these. */
export const limits = {
  bodyBytes: 64 * 1024 * 1024,
  jsonDepth: 128,
  /** Strings, objects, lists and the like; numbers are bounded by the body's size alone. */
  jsonValues: 1_000_000,
  promptCharacters: 8 * 1024 * 1024,
  n: 1024,
  prompts: 4096,
  choices: 16_384,
  /** Prompt tokens times `n`, since a reply may repeat the prompt in every choice. */
  choicePromptTokens: 2 ** 25,
  /** Token IDs in `logit_bias` and the like, times the prompts of a batch. */
  settingTokens: 2 ** 21,
  stopStrings: 128,
  stopCharacters: 1024,
  tools: 512,
  nameCharacters: 256,
  metadataCharacters: 65_536,
  listedSessions: 1000,
} as const;
