import { randomUUID } from 'node:crypto';
import { z } from 'zod';
import { readNpy } from '../../proto/npy.js';
import { isMixedAt, type RecordedTurn, versionAt, versionSpans } from './trajectories.js';

const tokenIds = z.array(z.number());
const errorReply = z.object({ error: z.object({ message: z.string(), param: z.string().nullish() }) });
const decodedReply = z.object({
  choices: z.tuple([
    z.object({
      logprobs: z.object({ token_logprobs: z.array(z.number()) }).nullable(),
      sampling_mask: z.array(tokenIds).optional(),
      routed_experts: z.string().optional(),
    }),
  ]),
  metadata: z.object({ weight_versions: versionSpans }),
});

export interface Score {
  logprob: number;
  /** Undefined if no one version gave it. */
  version: string | undefined;
}

/** The gateway answered with an error. */
export class GatewayError extends Error {
  constructor(
    readonly status: number,
    message: string,
    readonly param?: string | null,
  ) {
    super(message);
  }
}

/** The public routes that an audit uses. */
export class GatewayClient {
  private readonly base: string;
  /** Keeps the scores independent of whatever the rollout left in the prefix cache. */
  private readonly cacheSalt = randomUUID();

  /** `url` may be an OpenAI base URL. */
  constructor(
    url: string,
    private readonly apiKey?: string,
  ) {
    this.base = (url.includes('://') ? url : `http://${url}`).replace(/(\/v1)?\/*$/, '');
  }

  /** As no export, which would let the store evict a session that its trainer has yet to read. */
  exportSession(id: string): Promise<unknown> {
    return this.call(`/sessions/${encodeURIComponent(id)}/trajectories?peek=true`, z.unknown());
  }

  /** Of the base model, or of an adapter. */
  async servedVersion(adapter?: unknown): Promise<string> {
    const reply = z.object({ metadata: z.object({ weight_versions: versionSpans }) });
    const body = { prompt: [0], max_tokens: 1, return_token_ids: true, lora_path: adapter };
    return versionAt((await this.call('/v1/completions', reply, body)).metadata.weight_versions, 0) as string;
  }

  /** How the model scores each of the turn's tokens. */
  async score(turn: RecordedTurn, mode: string): Promise<Score[]> {
    const { logprobs, versions } = await this.decode(turn, { logprobs: 0, logprobs_mode: mode });
    return logprobs.map((logprob, index) => ({ logprob, version: versions[index] }));
  }

  /** Has the model decode the turn's own tokens under the turn's settings. `fields` say what to return. */
  async decode(turn: RecordedTurn, fields: object) {
    // None of these shapes the distribution, and the last two have already cut the record.
    const { seed, stop, truncate_prompt_tokens, ...sampling } = turn.sampling;
    const { choices, metadata } = await this.call('/v1/completions', decodedReply, {
      ...sampling,
      prompt: turn.prompt(),
      image_data: turn.images,
      forced_token_ids: turn.output,
      max_tokens: turn.output.length,
      min_tokens: Math.min(Number(sampling.min_tokens ?? 0), turn.output.length),
      return_routed_experts: false,
      return_token_ids: true,
      cache_salt: this.cacheSalt,
      ...fields,
    });
    const [{ logprobs, sampling_mask, routed_experts }] = choices;
    const { weight_versions: spans } = metadata;
    return {
      logprobs: logprobs?.token_logprobs ?? [],
      masks: sampling_mask,
      routes: routed_experts === undefined ? undefined : readNpy(routed_experts).values,
      versions: turn.output.map((_, index) => (isMixedAt(spans, index) ? undefined : versionAt(spans, index))),
    };
  }

  /** The IDs that these tokens' text is tokenized to. */
  async retokenize(tokens: number[]): Promise<number[]> {
    const { prompt } = await this.call('/detokenize', z.object({ prompt: z.string() }), {
      tokens,
      skip_special_tokens: false,
    });
    return (await this.call('/tokenize', z.object({ tokens: tokenIds }), { prompt, add_special_tokens: false })).tokens;
  }

  async tokenStrings(tokens: number[]): Promise<string[]> {
    const reply = z.object({ token_strs: z.array(z.string()) });
    return (await this.call('/detokenize', reply, { tokens, return_token_strs: true })).token_strs;
  }

  private async call<Reply>(path: string, schema: z.ZodType<Reply>, body?: object): Promise<Reply> {
    // Every command loads this file, and the others would start later for it.
    const { request } = await import('undici');
    const reply = await request(this.base + path, {
      method: body ? 'POST' : 'GET',
      headers: { 'content-type': body && 'application/json', authorization: this.apiKey && `Bearer ${this.apiKey}` },
      body: JSON.stringify(body),
      // Scoring takes as long as generating did.
      headersTimeout: 0,
    }).catch((error) => {
      throw new Error(`No gateway answers at ${this.base} (${error.code ?? error.message}). Name it with --url.`);
    });
    const json = await reply.body.json().catch(() => undefined);
    if (reply.statusCode !== 200) {
      const error = errorReply.safeParse(json).data?.error;
      throw new GatewayError(reply.statusCode, error?.message ?? `HTTP ${reply.statusCode} from ${path}`, error?.param);
    }
    const parsed = schema.safeParse(json);
    if (!parsed.success) throw new Error(`${this.base}${path} did not answer as a Tokenwire gateway does.`);
    return parsed.data;
  }
}
