import { createReadStream } from "node:fs";
import { stat } from "node:fs/promises";
import { basename } from "node:path";
import { pipeline } from "node:stream";
import { createGunzip } from "node:zlib";
import { LimitError } from "../../util/errors.ts";
import type { JobOptions } from "../../util/progress.ts";

const CHUNK_BYTES = 2 ** 16;
/** The interval between progress events. A smaller file reports none. */
const PROGRESS_BYTES = 2 ** 24;

export const isGzipped = (file: string): boolean => /\.gz$/i.test(file);

/** Streams the contents of `file`, decompressed if it is gzipped. */
export async function* streamBytes(file: string, { signal, onProgress }: JobOptions): AsyncGenerator<Buffer> {
  const { size } = await stat(file);
  const stream = createReadStream(file, { highWaterMark: CHUNK_BYTES });
  const chunks = isGzipped(file) ? pipeline(stream, createGunzip({ chunkSize: CHUNK_BYTES }), () => {}) : stream;
  let done = 0;
  const reportProgress = (): void => {
    done = stream.bytesRead;
    onProgress?.({ type: "progress", task: `Reading ${basename(file)}`, done, total: size, unit: "bytes" });
  };
  for await (const chunk of chunks) {
    signal?.throwIfAborted();
    yield chunk;
    if (stream.bytesRead - done >= PROGRESS_BYTES) reportProgress();
  }
  if (done > 0) reportProgress();
}

/** Reads all of `file`, for formats that cannot be streamed. `advice` ends the error for a file over the limit. */
export async function readFileWithLimit(
  file: string,
  maxMegabytes: number,
  advice: string,
  options: JobOptions,
): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let size = 0;
  for await (const chunk of streamBytes(file, options)) {
    size += chunk.length;
    if (size > maxMegabytes * 1e6) throw new LimitError(`${file}: over the limit of ${maxMegabytes} MB; ${advice}`);
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}
