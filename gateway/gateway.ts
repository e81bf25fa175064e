// Wires a gateway together. A request goes: dialect, prompt, pool, token record, dialect.
import type { AddressInfo } from 'node:net';
import swagger from '@fastify/swagger';
import { jsonSchemaTransform } from 'fastify-type-provider-zod';
import type { Logger } from 'pino';
import { collectDefaultMetrics, Registry } from 'prom-client';
import { addChatRoutes } from './dialects/chat/routes.js';
import { addCompletionRoutes } from './dialects/completions.js';
import type { DialectContext } from './dialects/context.js';
import { addResponseRoutes } from './dialects/responses/routes.js';
import { addSglangRoutes } from './dialects/sglang/generate.js';
import { addTokenizerRoutes } from './dialects/tokenizer-routes.js';
import { addVllmRoutes } from './dialects/vllm-generate.js';
import { ApiError } from './errors.js';
import { addControlRoutes } from './fleet/control-routes.js';
import { Fleet } from './fleet/fleet.js';
import { addInformationRoutes } from './fleet/information-routes.js';
import { GenerationMetrics } from './generation/metrics.js';
import { Pipeline } from './generation/pipeline.js';
import { guardRoutes } from './http/access.js';
import { Drain } from './http/drain.js';
import { createServer } from './http/server.js';
import { addStatusRoutes } from './http/status-routes.js';
import { ModelSource } from './model/model-source.js';
import { type GatewayOptions, gatewayDefaults } from './options.js';
import { Pool } from './pool/pool.js';
import { addSessionRoutes } from './sessions/routes.js';
import { openStore } from './store/open-store.js';
import { TextThreads } from './text-threads.js';
import { uiRoutes } from './ui/routes.js';
import { version } from './version.js';

export interface Gateway {
  port: number;
  pool: Pool;
  /** Resolves once a worker has described the model. Rejects if the gateway cannot serve that model. */
  modelLoaded: Promise<unknown>;
  /** Drops readiness and lets running requests finish. Those that outlast `timeout` seconds get an error. */
  close(seconds?: { delay: number; timeout: number }): Promise<void>;
}

export async function startGateway(given: GatewayOptions, logger: Logger): Promise<Gateway> {
  const options = { ...gatewayDefaults, ...given };
  const registry = new Registry();
  collectDefaultMetrics({ register: registry, eventLoopMonitoringPrecision: 100 });
  const store = openStore(options, logger);
  const pool = new Pool(options, { logger, registry });
  const fleet = new Fleet(options, { pool, store, logger, registry });
  const threads = new TextThreads();
  const models = new ModelSource(pool.model, options, threads);
  const pipeline = new Pipeline(pool, new GenerationMetrics(registry));
  const context: DialectContext = {
    model: () => models.get(),
    pipeline,
    store,
    spellings: options.tokenIdFields,
    stallMs: options.readTimeout * 1000,
    incrementalGenerate: options.incrementalStreamingOutput,
  };

  const server = createServer(options, logger);
  const drain = new Drain(server);
  const openapi = { openapi: '3.1.0', info: { title: 'Tokenwire', version } };
  await server.register(swagger, { openapi, transform: jsonSchemaTransform });
  guardRoutes(server, options);
  addChatRoutes(server, context);
  addCompletionRoutes(server, context);
  addResponseRoutes(server, context);
  addSglangRoutes(server, context);
  addVllmRoutes(server, context);
  addTokenizerRoutes(server, context);
  addSessionRoutes(server, store, threads);
  addControlRoutes(server, { fleet });
  addInformationRoutes(server, { fleet, pool, model: context.model });
  addStatusRoutes(server, { draining: () => drain.begun, serving: () => pool.ready && models.loaded }, registry);
  uiRoutes(server);
  await server.listen({ host: options.host, port: options.port, backlog: 16_384 });

  return {
    port: (server.server.address() as AddressInfo).port,
    pool,
    modelLoaded: models.model,
    async close({ delay, timeout } = { delay: 0, timeout: 0 }) {
      await drain.run(delay * 1000, timeout * 1000, () => {
        pipeline.failAll(new ApiError('unavailable', 'The gateway shut down before the request finished'));
      });
      fleet.close();
      pool.close();
      await Promise.all([store.close(), threads.close()]);
    },
  };
}
