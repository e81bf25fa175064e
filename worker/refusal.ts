import { v1 } from '../proto/contract.js';

/** Why the worker will not run a submission or load a checkpoint, in words that are meant for the client. */
export class Refusal extends Error {
  constructor(
    message: string,
    readonly param = '',
    readonly code = v1.ErrorCode.ERROR_CODE_INVALID,
  ) {
    super(message);
  }
}
