// The trainer's side of sessions. An agent that holds an API key must not list other episodes or set its own reward.
import { z } from 'zod';
import type { Sessions } from '../../conversations/sessions/sessions.js';
import type { Model } from '../../generation/model.js';
import { nameField, samplingFields, topLogprobsField } from '../../generation/settings/fields.js';
import { guardFields } from '../../generation/settings/guard.js';
import { resolveSettings } from '../../generation/settings/settings.js';
import { invalid } from '../../ground/errors.js';
import { RawJson, stringifyJson } from '../../ground/json/stringify.js';
import { limits } from '../../ground/limits.js';
import { validate } from '../../ground/validation.js';
import type { HttpServer } from '../http/server.js';
import { peekField, sendDownload } from './download.js';

const config = { access: 'admin' } as const;
const prefix = nameField.describe('Plain text, never a pattern');
const object = z.record(z.string(), z.unknown());

/** A mistyped key would leave a group unpinned without a word. The session builds the prompt, and `model` names adapters. */
const pinned = z.strictObject({ ...samplingFields, top_logprobs: topLogprobsField.optional() }).omit({
  truncate_prompt_tokens: true,
  lora_path: true,
  // These only spell a reply, which a pin does not add to.
  sampling_logprobs_mode: true,
  return_flat_raw_sampling_mask: true,
  return_flat_raw_sampling_mask_b64: true,
  routed_experts_prompt_start: true,
  routed_experts_start_len: true,
});

const rewardField = z.union([z.number(), z.boolean()], 'expected a finite number').transform(Number);
const rewardsField = z.record(nameField, rewardField);

const patch = z
  .strictObject({
    reward: rewardField,
    rewards: rewardsField.describe('Parts of the reward, by name. They add to those that the session has.'),
    turn_rewards: rewardsField.describe('The same, by turn ID'),
    untrained_turns: z.array(nameField).describe('The IDs of all turns that are to carry no loss'),
    ...guardFields,
    group: z.union([nameField, z.int()], 'expected a string or an integer'),
    metadata: object,
    sampling: object.describe("Sampling parameters that override the agent's"),
    model: nameField.describe("Overrides the agent's"),
    closed: z.boolean(),
  })
  .partial();

export function addTrainerRoutes(
  server: HttpServer,
  sessions: Sessions,
  model: (name?: string) => Promise<Model>,
  stallMs: number,
): void {
  const params = z.object({ session: nameField.min(1) });
  server.patch(
    '/sessions/:session',
    {
      config,
      schema: {
        summary: 'Create a session, or set its rewards, group, metadata, sampling, model or end',
        params,
        querystring: z.strictObject({}),
        body: patch,
      },
    },
    async (request) => {
      const { params, body, document } = request;
      const metadata = document.source(['metadata'])?.text;
      if (metadata && metadata.length > limits.metadataCharacters) {
        throw invalid('metadata', `exceeds the limit of ${limits.metadataCharacters} characters`);
      }
      const fields = body.sampling && validate(pinned, body.sampling);
      if (fields || body.model) resolveSettings(await model(body.model), fields ?? {}, {}, body.model);
      const most = fields?.top_logprobs ? (await model(body.model)).maxLogprobs : 0;
      if ((fields?.top_logprobs ?? 0) > most)
        throw invalid('top_logprobs', `exceeds the limit of ${most} (--max-logprobs)`);
      const sampling =
        fields &&
        stringifyJson({ ...fields, seed: fields.seed === undefined ? undefined : new RawJson(`${fields.seed}`) });
      const { turn_rewards: turnRewards, untrained_turns: untrainedTurns, ...rest } = body;
      const summary = await sessions.update(params.session, {
        ...rest,
        turnRewards,
        untrainedTurns,
        metadata,
        sampling,
      });
      return { ...summary, key: request.sessionKey(params.session) };
    },
  );

  server.get(
    '/trajectories',
    {
      config,
      exposeHeadRoute: false,
      schema: {
        summary: "Stream sessions' exports as JSON Lines",
        querystring: z.strictObject({ prefix: prefix.default(''), peek: peekField }),
      },
    },
    ({ query: { prefix, peek } }, reply) =>
      sendDownload(reply.type('application/x-ndjson'), sessions.exportAll(prefix), { peek, stallMs }),
  );

  server.delete(
    '/sessions',
    {
      config,
      schema: { summary: 'Delete the sessions under a prefix', querystring: z.strictObject({ prefix: prefix.min(1) }) },
    },
    async ({ query }) => ({ deleted: await sessions.deleteAll(query.prefix) }),
  );
}
