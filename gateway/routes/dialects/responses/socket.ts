// Responses over a WebSocket: each `response.create` is a streamed request, and each event a message.
import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import { nameField } from '../../../generation/settings/fields.js';
import { ApiError } from '../../../ground/errors.js';
import { isObject } from '../../../ground/json/document.js';
import { ignoredFields, validate } from '../../../ground/validation.js';
import { headerFields } from '../../formats/header-fields.js';
import { callerFor } from '../../http/caller.js';
import { hasBegun, streamView, type View } from '../../http/delivery.js';
import type { SocketDialect } from '../../http/sockets/connection.js';
import { line, type SocketEvents } from '../../http/sockets/socket-events.js';
import type { DialectContext } from '../context.js';
import { answeringModel, createResponse, type History, storedHistory, withInput } from './create.js';
import { echoedFields, responseRequest } from './request.js';
import type { Memory } from './unkept-responses.js';
import { blankResponse, ResponseView } from './view.js';

const laneField = z.object({ stream_id: nameField.min(1).optional() });

const eventType = z.object({ type: z.literal('response.create', 'only response.create is supported') });

const createEvent = responseRequest.extend({
  ...eventType.shape,
  ...laneField.shape,
  generate: z.boolean().default(true),
});

type CreateEvent = z.infer<typeof createEvent>;

export class ResponseSocket implements SocketDialect {
  constructor(
    private readonly context: DialectContext,
    private readonly memory: Memory,
  ) {}

  laneOf(message: unknown): string | undefined {
    return validate(laneField, message).stream_id;
  }

  errorEvent(error: ApiError, lane: string | undefined) {
    const { type, message, param, code } = error.body.error;
    const retry = error.kind === 'overloaded' || error.kind === 'unavailable';
    return {
      type: 'error',
      status: error.status,
      error: { type, code: code ?? type, message, param },
      headers: retry ? { 'retry-after': '1' } : undefined,
      stream_id: lane,
    };
  }

  close(): void {
    this.memory.close();
  }

  async answer(request: FastifyRequest, events: SocketEvents, hangUp: AbortSignal): Promise<void> {
    // Codex says this after each response, and expects no answer.
    if (isObject(request.body) && request.body.type === 'response.processed') return events.end('');
    validate(eventType, request.body);
    await headerFields.preValidation(request);
    const { generate, ...fields } = validate(createEvent, request.body);
    const body = { ...fields, stream: true };
    const ignored = ignoredFields(request.body, { ...body, generate });
    const frame = (event: { type: string }) => {
      const named = event.type === 'response.created' && ignored.length > 0 ? ignored : undefined;
      return line({ ...event, stream_id: body.stream_id, ignored_fields: named });
    };
    // The specification has a response forgotten once an attempt to go on from it fails.
    const forget = () => this.memory.delete(body.previous_response_id ?? '');
    try {
      const history = await this.recall(request, body.previous_response_id);
      if (!generate) return events.end((await this.prepare(request, body, history)).map(frame).join(''));

      const caller = callerFor(request, body, hangUp);
      const { exchange, options, unkept } = await createResponse(this.context, request, body, { caller, history });
      if (!(await hasBegun(exchange))) return events.end('');
      const response = new ResponseView(exchange, body, { ...options, frame });
      const view: View = {
        whole: () => response.whole(),
        open: () => response.open(),
        frames: (delta) => response.frames(delta),
        close: () => {
          this.memory.set(body.stream_id, `resp_${exchange.id}`, unkept());
          return response.close();
        },
        // One event ends a response, or a client would take the second for the next one's.
        fail: (error) => {
          forget();
          return line({ ...this.errorEvent(error, body.stream_id), response: response.failed(error) });
        },
        lastFrame: '',
      };
      streamView(events, request.log, exchange, view);
    } catch (error) {
      forget();
      throw error;
    }
  }

  private async recall(request: FastifyRequest, id: string | undefined): Promise<History> {
    try {
      return this.memory.get(id ?? '') ?? (await storedHistory(this.context, request, id));
    } catch (error) {
      if (!(error instanceof ApiError && error.kind === 'notFound')) throw error;
      const message = `There is no response "${id}" in the store or on this connection. Send the whole input.`;
      throw new ApiError('invalid', message, 'previous_response_id', 'previous_response_not_found');
    }
  }

  /** The events of a response that samples nothing, and only holds its input for the next. */
  private async prepare(request: FastifyRequest, body: Omit<CreateEvent, 'generate'>, history: History) {
    const { name: model } = await answeringModel(this.context, request, body);
    const id = `resp_${request.id}`;
    this.memory.set(body.stream_id, id, await withInput(this.context, request, body, history));
    const facts = { id, model, echoed: echoedFields(body, request.document) };
    return [
      { type: 'response.created', sequence_number: 0, response: blankResponse(facts, 'in_progress') },
      { type: 'response.completed', sequence_number: 1, response: blankResponse(facts, 'completed') },
    ];
  }
}
