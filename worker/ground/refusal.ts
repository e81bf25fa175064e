import { v1 } from '../../proto/contract.js';

/** Why the worker will not run a submission or load a checkpoint, in words that are meant for the client. */
export class Refusal extends Error {
  constructor(
    message: string,
    readonly param = '',
    readonly code = v1.ErrorCode.ERROR_CODE_INVALID,
  ) {
    super(message);
  }

  /** The fields of the update that ends a sequence with it. */
  get ending() {
    const { code, message, param } = this;
    return { finishReason: v1.FinishReason.FINISH_REASON_ERROR, error: { code, message, param } };
  }
}

/** Another worker may do better. */
export const unavailable = (message: string) => new Refusal(message, '', v1.ErrorCode.ERROR_CODE_UNAVAILABLE);

/** The request is not at fault. */
export const internal = (message: string) => new Refusal(message, '', v1.ErrorCode.ERROR_CODE_INTERNAL);

export function asRefusal(error: unknown): Refusal {
  return error instanceof Refusal ? error : internal(error instanceof Error ? error.message : String(error));
}
