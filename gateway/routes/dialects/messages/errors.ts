import type { ApiError, ErrorKind } from '../../../ground/errors.js';

const types: Record<ErrorKind, string> = {
  invalid: 'invalid_request_error',
  unauthorized: 'authentication_error',
  forbidden: 'permission_error',
  notFound: 'not_found_error',
  conflict: 'conflict_error',
  tooLarge: 'request_too_large',
  unsupportedMedia: 'invalid_request_error',
  unprocessable: 'invalid_request_error',
  overloaded: 'rate_limit_error',
  internal: 'api_error',
  unsupported: 'api_error',
  unavailable: 'overloaded_error',
  timeout: 'timeout_error',
  stalled: 'timeout_error',
  storeFull: 'api_error',
};

/** Anthropic's error shape. Its clients tell an overflow by the words "prompt is too long", and shorten their history. */
export function errorBody({ kind, message, param, code }: ApiError, requestId: string) {
  const lead = code === 'context_length_exceeded' ? 'The prompt is too long. ' : '';
  // The SDKs' tool runners ask the server to hold the history, and on this answer send it themselves.
  const details = param === 'thread' ? { error_code: 'thread_unsupported_request' } : undefined;
  return { type: 'error', error: { type: types[kind], message: lead + message, details }, request_id: requestId };
}
