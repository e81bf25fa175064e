const kinds = {
  invalid: [400, 'invalid_request_error'],
  unauthorized: [401, 'authentication_error'],
  forbidden: [403, 'permission_error'],
  notFound: [404, 'not_found_error'],
  stalled: [408, 'timeout_error'],
  conflict: [409, 'conflict_error'],
  tooLarge: [413, 'invalid_request_error'],
  unsupportedMedia: [415, 'invalid_request_error'],
  unprocessable: [422, 'invalid_request_error'],
  overloaded: [429, 'rate_limit_error'],
  internal: [500, 'server_error'],
  unsupported: [501, 'not_implemented_error'],
  unavailable: [503, 'service_unavailable_error'],
  timeout: [504, 'timeout_error'],
  storeFull: [507, 'insufficient_storage_error'],
} as const;

export type ErrorKind = keyof typeof kinds;

/** An error whose message is meant for the client. Any other error is logged and hidden behind a 500. */
export class ApiError extends Error {
  constructor(
    readonly kind: ErrorKind,
    message: string,
    readonly param: string | null = null,
    readonly code: string | null = null,
  ) {
    super(message);
  }

  get status(): number {
    return kinds[this.kind][0];
  }

  /** OpenAI's error shape. */
  get body() {
    return { error: { message: this.message, type: kinds[this.kind][1], param: this.param, code: this.code } };
  }
}

/** A 400 that names the request field at fault. */
export function invalid(param: string, problem: string): ApiError {
  return new ApiError('invalid', `${param}: ${problem}`, param);
}
