import { isUtf8 } from "node:buffer";
import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { resolve } from "node:path";
import { Readable } from "node:stream";
import { writeFile } from "atomically";
import { z } from "zod";
import { FormatError, getErrorMessage, InputError, NotFoundError, wrapInputError } from "./errors.ts";
import { validateContent } from "./validation.ts";

/** The text of a file, or undefined if there is no such file. Invalid UTF-8, as in a truncated log, becomes U+FFFD. */
export async function readOptionalText(file: string): Promise<string | undefined> {
  return (await readOptionalBytes(file))?.toString();
}

/** As `readOptionalText`, for settings such as recipes, rubrics and templates: invalid UTF-8 is an `InputError`. */
export async function readOptionalUtf8(file: string): Promise<string | undefined> {
  const bytes = await readOptionalBytes(file);
  return bytes && decodeUtf8(bytes, file);
}

export function decodeUtf8(bytes: Buffer, file: string): string {
  if (isUtf8(bytes)) return bytes.toString();
  throw new FormatError(`${file}: not valid UTF-8; save the file with the UTF-8 encoding`);
}

async function readOptionalBytes(file: string): Promise<Buffer | undefined> {
  try {
    return await readFile(file);
  } catch (cause) {
    if ((cause as NodeJS.ErrnoException).code === "ENOENT") return undefined;
    throw new InputError(`${file}: ${getErrorMessage(cause)}`, { cause });
  }
}

/** Calls `action` and rethrows any error with `source` before its message: as a `FormatError`, unless it has a code. */
export function withErrorContext<T>(source: string, action: () => T): T {
  try {
    return action();
  } catch (cause) {
    const message = `${source}: ${getErrorMessage(cause)}`;
    throw cause instanceof InputError ? wrapInputError(cause, message) : new FormatError(message, { cause });
  }
}

/** A `catch` handler that appends `file`, which referred to the failing path, to an `InputError`'s message. */
export function addErrorSource(file: string): (cause: unknown) => never {
  return (cause) => {
    throw cause instanceof InputError ? wrapInputError(cause, `${cause.message} (named in ${file})`) : cause;
  };
}

export function parseJson<T>(text: string, schema: z.ZodType<T>, source: string): T {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (cause) {
    throw new FormatError(`${source}: not valid JSON (${getErrorMessage(cause)})`, { cause });
  }
  return validateContent(value, schema, source);
}

export async function readOptionalJson<T>(file: string, schema: z.ZodType<T>): Promise<T | undefined> {
  const text = await readOptionalUtf8(file);
  return text === undefined ? undefined : parseJson(text, schema, file);
}

export async function readJson<T>(file: string, schema: z.ZodType<T>): Promise<T> {
  const value = await readOptionalJson(file, schema);
  if (value === undefined) throw new NotFoundError(`${file}: no such file`);
  return value;
}

/** Replaces a file atomically, creating its directory if necessary. After an error, the previous content remains. */
export function replaceFile(file: string, content: string | Uint8Array): Promise<void> {
  // Given a string or a buffer, `atomically` ignores a short write, as on a full disk, and commits the truncated file.
  return writeFile(file, Readable.from([content]));
}

export function writeJson(file: string, value: unknown): Promise<void> {
  return replaceFile(file, `${JSON.stringify(value, null, 2)}\n`);
}

/** The `version` field of a format that we store. */
export function createVersionSchema<const Version extends number>(version: Version): z.ZodLiteral<Version> {
  return z.literal(version, `this release of dpwriter reads version ${version} of this format`);
}

/** An absolute path. No shell has expanded a leading "~" that comes from a config or `.env` file. */
export function resolveUserPath(path: string): string {
  return resolve(path.replace(/^~(?=$|[/\\])/, homedir));
}
