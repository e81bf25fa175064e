// Lets the routes that act on one model, or describe one, take `model` in their query or their body.
import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import type { ServedModel } from '../../fleet/served-model.js';
import type { ServedModels } from '../../fleet/served-models.js';
import { invalid } from '../../ground/errors.js';
import { isObject } from '../../ground/json/document.js';
import type { HttpServer } from './server.js';

declare module 'fastify' {
  interface FastifyRequest {
    /** The model that a control or information route is about, and the name that chose it. */
    served: ServedModel;
    modelName: string | undefined;
  }
}

const model = z.string().optional().describe('Which model; the first by default. It may also go in a body.');

/** The field leaves the body, which may be passed on to an engine. */
function takeName({ query, body, routeOptions }: FastifyRequest): string | undefined {
  const holders = [query, routeOptions.schema?.body && body].filter(isObject);
  const [name, ...others] = new Set(
    holders.flatMap(({ model }) => (model === undefined || model === null ? [] : [model])),
  );
  for (const holder of holders) delete holder.model;
  if (name === undefined || (name && typeof name === 'string' && others.length === 0)) return name;
  throw invalid('model', "expected one model's name");
}

/** A route that `acts` on a model takes no adapter's or snapshot's name, since it would reach the weights beside them. */
export async function withModelChoice(
  server: HttpServer,
  models: ServedModels,
  purpose: 'acts' | 'describes',
  addRoutes: (scope: HttpServer) => void,
): Promise<void> {
  await server.register(async (scope: HttpServer) => {
    scope.decorateRequest('served');
    scope.decorateRequest('modelName');
    scope.addHook('onRoute', (route) => {
      const { querystring = z.looseObject({}) } = route.schema ?? {};
      if (querystring instanceof z.ZodObject)
        route.schema = { ...route.schema, querystring: querystring.extend({ model }) };
    });
    scope.addHook('preValidation', async (request) => {
      request.served = models.first;
      if (purpose === 'describes' && models.sole) return;
      const name = takeName(request);
      request.modelName = name;
      request.served = await models.expect(name);
      if (purpose === 'acts' && name && request.served.variants.includes(name)) {
        throw invalid('model', `"${name}" is an adapter or a snapshot, and this route acts on a whole model`);
      }
    });
    addRoutes(scope);
  });
}
