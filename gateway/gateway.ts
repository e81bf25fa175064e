// Wires the floors together. From the top: routes; conversations and fleet; generation; resources; ground.

import type { AddressInfo } from 'node:net';
import swagger from '@fastify/swagger';
import { jsonSchemaTransform } from 'fastify-type-provider-zod';
import type { Logger } from 'pino';
import { collectDefaultMetrics, Registry } from 'prom-client';
import { Conversations } from './conversations/conversations.js';
import { Listings } from './conversations/groups/listings.js';
import { Takes } from './conversations/groups/takes.js';
import { Sessions } from './conversations/sessions/sessions.js';
import { TokenTurns } from './conversations/token-turns.js';
import type { ServedModel } from './fleet/served-model.js';
import { ServedModels } from './fleet/served-models.js';
import { type GatewayOptions, gatewayDefaults } from './gateway-options.js';
import type { ModelNamed } from './generation/model.js';
import { Pipeline } from './generation/pipeline.js';
import { ApiError } from './ground/errors.js';
import { version } from './ground/version.js';
import type { Pool } from './resources/pool/pool.js';
import { openStore } from './resources/store/open-store.js';
import { TextThreads } from './resources/text/threads.js';
import { addControlRoutes } from './routes/control/control-routes.js';
import type { DialectContext } from './routes/dialects/context.js';
import * as dialects from './routes/dialects/dialects.js';
import { guardRoutes } from './routes/http/access.js';
import { Drain } from './routes/http/drain.js';
import { withModelChoice } from './routes/http/model-choice.js';
import { createServer } from './routes/http/server.js';
import { acceptSockets } from './routes/http/sockets/sockets.js';
import { addFleetRoutes } from './routes/information/fleet-routes.js';
import { addModelRoutes } from './routes/information/model-routes.js';
import { addStatusRoutes } from './routes/information/status-routes.js';
import { addPageRoutes } from './routes/page/routes.js';
import { addListingRoutes, addTakeRoutes } from './routes/sessions/group-routes.js';
import { addSessionRoutes } from './routes/sessions/routes.js';
import { addTrainerRoutes } from './routes/sessions/trainer-routes.js';

export interface Gateway {
  port: number;
  /** The first model's. */
  pool: Pool;
  models: ServedModels;
  /** Resolves once workers have described every model. Rejects if the gateway cannot serve one of them. */
  modelLoaded: Promise<unknown>;
  /** Drops readiness and lets running requests finish. Those that outlast `timeout` seconds get an error. */
  close(seconds?: { delay: number; timeout: number }): Promise<void>;
}

export async function startGateway(given: GatewayOptions, logger: Logger): Promise<Gateway> {
  const options = { ...gatewayDefaults, ...given };
  const registry = new Registry();
  collectDefaultMetrics({ register: registry, eventLoopMonitoringPrecision: 100 });
  const store = openStore(options, logger);
  const threads = new TextThreads();
  const models = new ServedModels(options, { store, threads, logger });
  const model: ModelNamed = (name, lenient) => models.model(name, lenient);
  const modelLoaded = models.loaded();
  const pipeline = new Pipeline(({ pool }) => models.named(pool) as ServedModel, logger);
  const server = await createServer(options, logger, registry, threads);
  const drain = new Drain(server, () => models.all.some(({ fleet }) => fleet.uploads.pending.length > 0));
  const stallMs = options.readTimeout * 1000;
  const context: DialectContext = {
    model,
    pipeline,
    conversations: new Conversations(pipeline, store, threads, model),
    tokenTurns: new TokenTurns(pipeline, store, threads),
    spellings: options.tokenIdFields,
    routesFormat: options.routedExpertsFormat,
    addSocketRoute: await acceptSockets(server, registry, { stallMs, drain }),
    stallMs,
    incrementalGenerate: options.incrementalStreamingOutput,
  };

  const openapi = { openapi: '3.1.0', info: { title: 'Tokenwire', version } };
  await server.register(swagger, { openapi, transform: jsonSchemaTransform });
  guardRoutes(server, options);
  for (const addDialect of Object.values(dialects)) addDialect(server, context);
  addModelRoutes(server, models, stallMs);
  const sessions = new Sessions(store, threads, (ids) => models.abort(ids));
  addSessionRoutes(server, sessions, context.stallMs);
  addTrainerRoutes(server, sessions, (name?: string) => models.model(name), context.stallMs);
  const ages = () => models.ages();
  addListingRoutes(server, sessions, new Listings(store, sessions, ages));
  addTakeRoutes(server, new Takes(store, sessions, ages), { stallMs, draining: () => drain.begun });
  await withModelChoice(server, models, 'acts', (scope) => addControlRoutes(scope, models));
  await withModelChoice(server, models, 'describes', (scope) => addFleetRoutes(scope, models));
  addStatusRoutes(server, { models, draining: () => drain.begun, registry });
  addPageRoutes(server, sessions, stallMs);
  await server.listen({ host: options.host, port: options.port, backlog: 16_384 });

  return {
    port: (server.server.address() as AddressInfo).port,
    pool: models.first.pool,
    models,
    modelLoaded,
    async close({ delay, timeout } = { delay: 0, timeout: 0 }) {
      await drain.run(delay * 1000, timeout * 1000, () => {
        pipeline.failAll(new ApiError('unavailable', 'The gateway shut down before the request finished'));
      });
      await Promise.all(models.all.map((served) => served.close()));
      await Promise.all([store.close(), threads.close()]);
    },
  };
}
