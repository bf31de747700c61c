// CRC-32 checksums, which detect damaged and edited files at several GB/s. They do not resist forgery.
import { createReadStream } from "node:fs";
import { stat } from "node:fs/promises";
import { join } from "node:path";
import { crc32 } from "node:zlib";
import { z } from "zod";
import { getErrorMessage, InputError } from "./errors.ts";

/** Checksums by file name. */
export const checksumsSchema = z.record(z.string(), z.string());
export type Checksums = z.output<typeof checksumsSchema>;

/** Small enough that one chunk holds the event loop for about a millisecond. */
const CHUNK_BYTES = 2 ** 22;
/** The coarsest file system clock. A second write within one tick leaves a file's timestamps unchanged. */
const TIMESTAMP_RESOLUTION_MS = 2000;

function formatChecksum(value: number): string {
  return value.toString(16).padStart(8, "0");
}

export function computeChecksum(data: string | Uint8Array): string {
  return formatChecksum(crc32(data));
}

/** Returns a version of `scan` that reads a file once per process, and again whenever the file has changed. */
export function memoizeFileScan<T>(
  scan: (path: string, signal?: AbortSignal) => Promise<T>,
): (path: string, signal?: AbortSignal) => Promise<T> {
  const results = new Map<string, { version: string; result: T }>();
  return async (path, signal) => {
    try {
      const { ino, size, mtimeMs, ctimeMs } = await stat(path);
      const version = `${ino} ${size} ${mtimeMs} ${ctimeMs}`;
      const cached = results.get(path);
      if (cached?.version === version) return cached.result;
      const isCacheable = Date.now() - ctimeMs > TIMESTAMP_RESOLUTION_MS;
      const result = await scan(path, signal);
      if (isCacheable) results.set(path, { version, result });
      return result;
    } catch (cause) {
      signal?.throwIfAborted();
      throw cause instanceof InputError ? cause : new InputError(`${path}: ${getErrorMessage(cause)}`, { cause });
    }
  };
}

export const computeFileChecksum = memoizeFileScan(async (path, signal): Promise<string> => {
  let value = 0;
  for await (const chunk of createReadStream(path, { highWaterMark: CHUNK_BYTES, signal })) value = crc32(chunk, value);
  return formatChecksum(value);
});

export async function computeFileChecksums(
  directory: string,
  names: readonly string[],
  signal?: AbortSignal,
): Promise<Checksums> {
  const checksums: Checksums = {};
  for (const name of names.toSorted()) checksums[name] = await computeFileChecksum(join(directory, name), signal);
  return checksums;
}
