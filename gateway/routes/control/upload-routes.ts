// Weights and adapters over HTTP, for a trainer that shares no disk with the gateway.
import { Readable } from 'node:stream';
import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import type { ServedModels } from '../../fleet/served-models.js';
import type { Upload } from '../../fleet/upload.js';
import { invalid } from '../../ground/errors.js';
import type { HttpServer } from '../http/server.js';
import { lora_name } from './adapter-routes.js';
import { errorHandler, label, noQuery, only } from './fields.js';
import { probeField, probeResult, readProbe } from './probe-field.js';
import { declaredBytes, forward, hasPass, originOf } from './upload-forwarding.js';

const UPLOAD = '/weights/uploads/:id';

const params = z.object({ id: z.string().regex(/^[0-9a-f]{32}$/, "expected an upload's ID") });
const sha256 = z.hash('sha256', { error: "expected the file's SHA-256, in hexadecimal" }).toLowerCase();
const file = z.object({ name: z.string(), bytes: z.int(), sha256: z.string() });
const described = z.object({
  id: z.string(),
  lora_name: z.string().optional(),
  committed: z.boolean(),
  files: z.array(file),
});

const describe = ({ id, adapter, committed, files }: Upload) => ({
  id,
  lora_name: adapter,
  committed,
  files: [...files].map(([name, { bytes, sha256 }]) => ({ name, bytes, sha256 })),
});

export function addUploadRoutes(server: HttpServer, models: ServedModels): void {
  /** An ID names its model, so only the call that opens an upload has to. */
  const find = (request: FastifyRequest) => {
    const { id } = request.params as z.infer<typeof params>;
    const served = models.all.find(({ fleet }) => fleet.uploads.get(id)) ?? models.first;
    const { uploads } = served.fleet;
    return { served, uploads, upload: uploads.get(id) };
  };
  const config = {
    access: 'admin',
    admits: (request: FastifyRequest) => hasPass(request, find(request).uploads),
  } as const;
  const common = { params, querystring: noQuery };

  const open = {
    summary: "Open an upload of the model's weights, or of an adapter",
    querystring: noQuery,
    body: only({ lora_name: lora_name.optional() }),
    response: { 200: described },
  };
  server.post('/weights/uploads', { config: { access: 'admin' }, schema: open }, async (request) => {
    const name = request.body.lora_name;
    const { fleet, pool } = request.served;
    if (name) await models.expectFree(name, 'lora_name', pool.roster.state.adapters);
    return describe(await fleet.uploads.open(originOf(request), name));
  });

  const show = { ...common, summary: 'List the files that have arrived', response: { 200: described } };
  server.get(UPLOAD, { config, schema: show }, async (request, reply) => {
    const { upload, uploads } = find(request);
    return upload ? describe(upload) : forward(reply, uploads);
  });

  const remove = { ...common, summary: 'Give an upload up', response: { 200: z.object({ deleted: z.boolean() }) } };
  server.delete(UPLOAD, { config, schema: remove }, async (request, reply) => {
    const { upload, uploads } = find(request);
    if (!upload) return forward(reply, uploads);
    await uploads.delete(upload);
    return { deleted: true };
  });

  const put = {
    summary: 'Stream one file into an upload',
    params: params.extend({ file: z.string() }),
    querystring: only({ sha256 }),
    response: { 200: file },
  };
  server.put(`${UPLOAD}/:file`, { config: { ...config, streamsBody: true }, schema: put }, async (request, reply) => {
    const { params, query } = request;
    const chunks = server.bodies.intake.stream(reply, (request.body as Readable | undefined) ?? Readable.from([]));
    const { upload, uploads } = find(request);
    if (!upload) return forward(reply, uploads, chunks);
    const name = params.file;
    const { bytes, sha256 } = await upload.put({ name, sha256: query.sha256, bytes: declaredBytes(request), chunks });
    return { name, bytes, sha256 };
  });

  const commit = {
    ...common,
    summary: 'Switch the whole pool to the files of an upload',
    body: only({
      weight_version: label.optional(),
      base_version: label.optional(),
      abort_all_requests: z.boolean().optional(),
      probe: probeField,
    }),
    response: {
      200: z.object({ success: z.literal(true), message: z.string(), weight_version: z.string(), probe: probeResult }),
    },
  };
  server.post(`${UPLOAD}/commit`, { config, errorHandler, schema: commit }, async (request, reply) => {
    const { body, modelName } = request;
    const { upload, uploads, served } = find(request);
    if (!upload) return forward(reply, uploads, JSON.stringify({ ...body, model: modelName }));
    if (modelName && request.served !== served)
      throw invalid(
        'model',
        `the upload was opened for "${served.name || 'default'}". Name the model when you open it`,
      );
    const { adapter: name } = upload;
    const abort = body.abort_all_requests;
    if (name && abort) throw invalid('abort_all_requests', 'is not for an adapter');
    const base = body.base_version?.toString();
    if (name && base) throw invalid('base_version', 'is not for an adapter, which is sent whole');
    return upload.commit(async () => {
      const { fleet, pool, model } = served;
      if (name) await models.expectFree(name, 'lora_name', pool.roster.state.adapters);
      const probe = await readProbe(body.probe, model);
      const source = base ? fleet.patching.ofUpload(upload, base) : uploads.sourceOf(upload);
      const update = { source, label: body.weight_version?.toString(), probe };
      const version = await (name
        ? fleet.adapters.load({ ...update, name })
        : fleet.updateWeights({ ...update, abort }));
      const message = `Every serving worker has version ${version}${name ? ' of the adapter' : ''}.`;
      return { success: true, message, weight_version: version, probe: probe?.result } as const;
    });
  });
}
