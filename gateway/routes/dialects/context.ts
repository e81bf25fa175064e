import type { Conversations } from '../../conversations/conversations.js';
import type { TokenTurns } from '../../conversations/token-turns.js';
import type { ModelNamed } from '../../generation/model.js';
import type { Pipeline } from '../../generation/pipeline.js';
import type { RoutesFormat } from '../formats/replay-data.js';
import type { Spelling } from '../formats/token-fields.js';
import type { AddSocketRoute } from '../http/sockets/sockets.js';

/** What the dialects' routes are given. Messages go to `conversations`, and prompts to `tokenTurns`, or to the `pipeline` where there are no sessions. */
export interface DialectContext {
  model: ModelNamed;
  pipeline: Pipeline;
  conversations: Conversations;
  tokenTurns: TokenTurns;
  addSocketRoute: AddSocketRoute;
  spellings: readonly Spelling[];
  /** How /inference/v1/generate spells routed experts. */
  routesFormat: RoutesFormat;
  /** How long a client may leave its reply unread. */
  stallMs: number;
  /** Whether /generate streams deltas. By default each chunk holds all so far, as SGLang's does. */
  incrementalGenerate: boolean;
}
