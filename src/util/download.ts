// Resumable, checksummed downloads over HTTP.
import type { Hash } from "node:crypto";
import { constants, createReadStream, existsSync } from "node:fs";
import { type FileHandle, open, rm } from "node:fs/promises";
import type { JobOptions } from "./progress.ts";
import { runWithRetries, type TransientError } from "./retry.ts";

export interface DownloadSource {
  /** The subject of error messages, such as "owner/model: the download of config.json". */
  description: string;
  size: number;
  /** The hexadecimal digest that the result of `createHash` must give after it has read the file. */
  expectedDigest: string;
  createHash(): Hash;
  /**
   * Requests bytes from offset `start` on. A response with status 206 may end before the file does; any other holds the
   * complete file.
   */
  fetchRange(start: number, signal?: AbortSignal): Promise<Response>;
  /** Wraps a failure to read a response body. */
  createConnectionError(cause: unknown): TransientError;
}

export interface DownloadOptions extends JobOptions {
  /** Receives the number of bytes written so far, including those of earlier attempts. */
  onBytes?: (byteCount: number) => void;
}

const PROGRESS_INTERVAL_MS = 100;

/**
 * Completes the file at `path`, resuming after the bytes that it already holds, and verifies its checksum. A file that
 * fails verification is deleted; after any other failure it remains, for the next call to resume.
 */
export async function downloadAndVerify(source: DownloadSource, path: string, options: DownloadOptions): Promise<void> {
  const isResumed = existsSync(path);
  const handle = await open(path, constants.O_WRONLY | constants.O_CREAT);
  try {
    await downloadWithRetries(source, handle, options);
    await handle.sync();
  } finally {
    await handle.close();
  }
  if ((await computeDigest(source.createHash(), path, options.signal)) === source.expectedDigest) return;
  await rm(path);
  // A crash may have corrupted the bytes that an earlier process wrote.
  if (isResumed) return downloadAndVerify(source, path, options);
  throw new Error(`${source.description} does not match its checksum, and was discarded`);
}

async function downloadWithRetries(
  source: DownloadSource,
  handle: FileHandle,
  options: DownloadOptions,
): Promise<void> {
  const getByteCount = async (): Promise<number> => (await handle.stat()).size;
  let start = 0;
  async function downloadNextRange(): Promise<void> {
    start = await getByteCount();
    if (start < source.size) await downloadRange(source, handle, start, options);
  }
  const hasProgressed = async (): Promise<boolean> => (await getByteCount()) > start;
  while ((await getByteCount()) < source.size) await runWithRetries(downloadNextRange, { ...options, hasProgressed });
}

async function downloadRange(
  source: DownloadSource,
  handle: FileHandle,
  start: number,
  { signal, onBytes }: DownloadOptions,
): Promise<void> {
  const response = await source.fetchRange(start, signal);
  let position = response.status === 206 ? start : 0;
  let reportedAt = 0;
  for await (const chunk of readBody(response, source)) {
    // A full disk shortens a write before it fails one.
    for (const offset = position; position < offset + chunk.length;) {
      position += (await handle.write(chunk, position - offset, undefined, position)).bytesWritten;
    }
    // An oversized response fails the checksum without filling the disk first.
    if (position > source.size) return;
    if (position < source.size && Date.now() - reportedAt < PROGRESS_INTERVAL_MS) continue;
    reportedAt = Date.now();
    onBytes?.(position);
  }
  const isCompleteRange = response.status === 206 && position > start;
  if (position < source.size && !isCompleteRange) {
    throw source.createConnectionError(`the response ended after ${position} of ${source.size} bytes`);
  }
}

/** Wraps network errors, so that they can be told apart from file system errors. */
async function* readBody(response: Response, source: DownloadSource): AsyncGenerator<Uint8Array> {
  try {
    yield* response.body ?? [];
  } catch (error) {
    throw source.createConnectionError(error);
  }
}

async function computeDigest(hash: Hash, path: string, signal?: AbortSignal): Promise<string> {
  for await (const chunk of createReadStream(path, { signal, highWaterMark: 2 ** 20 })) hash.update(chunk);
  return hash.digest("hex");
}
