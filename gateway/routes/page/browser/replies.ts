// The gateway's replies, as far as the page reads them. Times are Unix seconds.

export interface Worker {
  address: string;
  condition: string;
  problem: string | null;
  lacked_snapshots: string[];
  device: string | null;
  weight_version: string | null;
  slots: number;
  running: number;
  queued: number;
  token_usage: number;
  max_total_num_tokens: number;
  num_preemptions: number;
}

/** One model's. */
export interface Fleet {
  workers: Worker[];
  /** The mode, while the fleet is paused. */
  pause: string | null;
  asleep: boolean;
  /** Sequences that wait in the gateway. */
  held: number;
  adapters: { name: string; version: string }[];
  snapshots: { name: string; version: string }[];
  /** All of the gateway's, from the first. */
  models: string[];
}

export interface ImageFile {
  id: string;
  url: string;
  width: number;
  height: number;
}

export interface Span {
  version: string;
  start: number;
  end: number;
  model?: string;
  adapter?: string;
  base_version?: string;
  context_version?: string;
}

export interface Turn {
  id: string;
  parent: string | null;
  route: string;
  model: string | null;
  match: string;
  ambiguous: boolean;
  loose: boolean;
  /** Only those that this turn added. */
  prompt_token_ids: number[];
  /** Those among these IDs. The page adds the session's `file` for each. */
  images?: { id: string; start: number; end: number; file?: ImageFile }[];
  token_ids: number[];
  loss_mask?: number[];
  logprobs: number[];
  tempered_logprobs?: number[];
  raw_logprobs?: number[];
  weight_versions: Span[];
  finish_reason: string;
  sampling: Record<string, unknown> & { forced_token_ids?: number[] };
  message: { content?: string | null };
  /** Added by the page: the text of each prompt token, then of each later one. Absent if no tokenizer reads them. */
  texts?: string[];
}

interface Times {
  created: number | null;
  updated: number | null;
}

export interface Session extends Times {
  id: string;
  group: string | number | null;
  reward: number | null;
  rewards?: Record<string, number>;
  turn_rewards?: Record<string, number>;
  untrained_turns?: string[];
  metadata: object;
  sampling: object;
  model: string | null;
  weight_version?: string;
  min_weight_version?: string | number;
  turns: number;
  closed: boolean;
  taken?: boolean;
  running: number;
  lost: boolean;
  errors: { code: string; message: string }[];
}

export interface Group extends Times, Record<'count' | 'closed' | 'finished' | 'taken' | 'lost', number> {
  group: string | number;
  prefix: string;
  min_reward: number | null;
  mean_reward: number | null;
  max_reward: number | null;
  weight_version: string | null;
  staleness: number | null;
}

export interface VersionRewards extends Record<'count' | 'min_reward' | 'mean_reward' | 'max_reward', number> {
  weight_version: string;
  model: string | null;
  adapter: string | null;
}

export interface Paged {
  next: string | null;
  total?: number;
}
