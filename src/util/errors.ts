// Every error that a caller can act on has a stable `code`, which docs/api.md lists. Messages may change.

/** The user's arguments, settings or files cannot be used, and a retry will not help. The command line exits with 2. */
export class InputError extends Error {
  override name = "InputError";
  readonly code: string = "ERR_INVALID_INPUT";
}

/** A setting, flag or option is unknown, has an invalid value or contradicts another. */
export class SettingError extends InputError {
  override readonly code = "ERR_INVALID_SETTING";
}

/** A file, directory, model, revision or run does not exist. */
export class NotFoundError extends InputError {
  override readonly code = "ERR_NOT_FOUND";
}

/** A file is malformed, ambiguous or corrupt. */
export class FormatError extends InputError {
  override readonly code = "ERR_INVALID_FORMAT";
}

/** A valid model, file or device needs a feature that is not implemented or not installed. */
export class UnsupportedError extends InputError {
  override readonly code = "ERR_UNSUPPORTED";
}

/** The input exceeds a documented limit, a model's context or the available memory. */
export class LimitError extends InputError {
  override readonly code = "ERR_LIMIT_EXCEEDED";
}

/** The output path holds other data, was started with other settings, or is locked by another process. */
export class ConflictError extends InputError {
  override readonly code = "ERR_OUTPUT_CONFLICT";
}

/** A server rejects the key, the model name or the route. */
export class ServerSetupError extends InputError {
  override readonly code = "ERR_SERVER_SETUP";
}

/** A server no longer holds the weights being trained, as after its restart. Checkpoints are intact. */
export class RemoteStateLostError extends Error {
  override name = "RemoteStateLostError";
  readonly code = "ERR_REMOTE_STATE_LOST";
}

export function getErrorMessage(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** For a `code` that is only known at run time, such as one received from a child process. */
export function createInputError(code: string, message: string, options?: ErrorOptions): InputError {
  return Object.assign(new InputError(message, options), { code });
}

/** An `InputError` with `message` and the code of `cause`, for adding context to an error. */
export function wrapInputError(cause: InputError, message: string): InputError {
  return createInputError(cause.code, message, { cause });
}
