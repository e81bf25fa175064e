// What SkyRL calls: its own form of vLLM's token-level route, vLLM's renderer, and its router's end of an episode.
import { z } from 'zod';
import { resolvePrompts } from '../../../generation/pipeline.js';
import { replayFieldsOf } from '../../../generation/settings/replay-fields.js';
import { ApiError, invalid } from '../../../ground/errors.js';
import { unsupported } from '../../../ground/validation.js';
import { headerFields } from '../../formats/header-fields.js';
import { skyrlReplay } from '../../formats/replay-data.js';
import { requestIdOf } from '../../http/caller.js';
import type { HttpServer } from '../../http/server.js';
import { chatRequest, toConversation, toOutputRequest, wantedLogprobs } from '../chat/request.js';
import type { DialectContext } from '../context.js';
import { generateRequest, generateTokens } from '../vllm/routes.js';

const renderRequest = chatRequest.extend({ return_token_offsets: unsupported() });

const packedRequest = generateRequest.extend({
  return_sample_support: z.boolean().optional().describe('Return sampling masks'),
  return_sample_support_logprobs: z.boolean().optional().describe("Return the logprobs of all of each mask's tokens"),
  stream: unsupported(),
});

export function addSkyrlRoutes(server: HttpServer, context: DialectContext): void {
  const packed = { summary: "SkyRL's token-level generation, with masks and routed experts", body: packedRequest };
  server.post('/skyrl/v1/generate', { schema: packed, ...headerFields }, async ({ body, document }, reply) => {
    const { return_sample_support: support, return_sample_support_logprobs: supportLogprobs } = body;
    if (supportLogprobs && !support) throw invalid('return_sample_support_logprobs', 'needs return_sample_support');
    const { sampling_params: params } = body;
    // No field asks for routed experts, but SkyRL comes here only for them or for masks.
    const routed = params.routed_experts_prompt_start !== undefined || !(support || body.return_sampling_mask);
    const translated = {
      ...body,
      stream: false,
      return_sampling_mask: support ?? body.return_sampling_mask ?? false,
      sampling_logprobs_mode: supportLogprobs ? ('support' as const) : undefined,
      return_routed_experts: body.return_routed_experts ?? (routed || undefined),
      sampling_params: { logprobs: support ? 0 : undefined, ...params },
    };
    return generateTokens(context, translated, document, reply, skyrlReplay);
  });

  const render = { summary: 'Turn a chat request into one for /inference/v1/generate', body: renderRequest };
  server.post('/v1/chat/completions/render', { schema: render }, async (request) => {
    const { body, document } = request;
    const model = await context.model(body.model);
    const name = model.resolveName(body.model);
    const { grammar, toolChoice } = toOutputRequest(body, document);
    // A chat's grammar may begin only after the reasoning, which the token-level route has no way to say.
    if (grammar || toolChoice === 'required') {
      const message = 'Structured output and required tool calls cannot be rendered. Use /v1/chat/completions.';
      throw new ApiError('invalid', message);
    }
    const { ids, images } = await model.promptOf(
      toConversation(body, document),
      body,
      request.loan,
      model.roomFor(body),
    );
    const requestId = requestIdOf(request, body);
    const [prompt] = resolvePrompts(model, [ids], body, {
      requestId,
      name,
      images: [images],
      defaults: model.defaultsFor({ rollout: true }),
    });
    return {
      request_id: requestId,
      model: name,
      token_ids: prompt?.ids,
      sampling_params: {
        ...prompt?.settings,
        // A drawn seed would make every use of the rendered request the same sample.
        seed: body.seed === undefined || body.seed === -1 ? undefined : prompt?.settings.seed,
        ...replayFieldsOf(body),
        n: body.n,
        logprobs: wantedLogprobs(body),
        prompt_logprobs: body.prompt_logprobs,
        logprob_token_ids: body.logprob_token_ids,
      },
      content_parts: images?.placed.map(({ url }) => ({ type: 'image_url', url })),
      features: null,
      stream: body.stream,
      stream_options: body.stream_options,
      cache_salt: prompt?.cacheSalt || undefined,
      priority: body.priority,
    };
  });

  // SkyRL's router counts open episodes. Ours hashes X-Session-ID and keeps nothing, and /sessions is another matter.
  const finish = { summary: 'Accept the end of an X-Session-ID', querystring: z.object({ session_id: z.string() }) };
  server.post('/finish_session', { schema: finish }, async () => ({ status: 'ok' }));
}
