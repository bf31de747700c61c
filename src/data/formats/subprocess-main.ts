// The entry point of the child process in subprocess.ts. It decodes one file, a bounded number of batches ahead of its parent.
import { on } from "node:events";
import { stat } from "node:fs/promises";
import { getErrorMessage, InputError, LimitError } from "../../util/errors.ts";
import type { Fields, FileOptions, FileRow } from "../records/rows.ts";
import type { DecodeRequest, DecoderMessage } from "./subprocess.ts";
import { Watchdog } from "./watchdog.ts";

const BATCH_SIZE = 2 ** 18;
/** Enough for the parent to work on while the next slice of a Parquet row group is decoded. */
const MAX_UNACKNOWLEDGED_BATCHES = 64;
/** The estimated size of an object, excluding the characters of its strings. */
const OBJECT_SIZE = 50;
/** Dictionaries and run lengths let a small file expand to more rows than the parent could hold. */
const MAX_DECODED_SIZE = { base: 250e6, perFileByte: 1000 };

/** The request, and then one acknowledgement for each batch. */
const parentMessages = on(process, "message");

/** Resolves once `message` is written: a pending write would stall while this thread decodes. */
function send(message: DecoderMessage): Promise<unknown> {
  return new Promise((resolve) => process.send?.(message, resolve));
}

function estimateSize(value: unknown): number {
  if (typeof value === "string") return value.length;
  if (typeof value !== "object" || value === null) return 1;
  if (ArrayBuffer.isView(value)) return value.byteLength;
  let size = OBJECT_SIZE;
  for (const key in value) size += estimateSize((value as Fields)[key]);
  return size;
}

async function decodeFile({ file, options: source }: DecodeRequest): Promise<void> {
  const watchdog = new Watchdog();
  const { size: fileBytes } = await stat(file);
  const read =
    source.format === "xlsx" ? (await import("./xlsx.ts")).readXlsx : (await import("./parquet.ts")).readParquet;
  const options: FileOptions = { ...source, onProgress: (event) => void send({ type: "progress", event }) };
  const maxDecodedSize = MAX_DECODED_SIZE.base + MAX_DECODED_SIZE.perFileByte * fileBytes;
  let rows: FileRow[] = [];
  let decodedSize = 0;
  let sentSize = 0;
  let batchCount = 0;

  for await (const row of read(file, options, watchdog)) {
    rows.push(row);
    decodedSize += OBJECT_SIZE + estimateSize("record" in row ? row.record : row.reason);
    if (decodedSize > maxDecodedSize) {
      const limit = Math.round(maxDecodedSize / 1e6);
      throw new LimitError(`${file}: ${fileBytes} bytes expand to over the limit of ${limit} million characters`);
    }
    if (decodedSize - sentSize < BATCH_SIZE) continue;
    if (++batchCount > MAX_UNACKNOWLEDGED_BATCHES) await parentMessages.next();
    await send({ type: "rows", rows });
    rows = [];
    sentSize = decodedSize;
    watchdog.restartTimer();
  }
  send({ type: "rows", rows });
}

// A terminal sends Ctrl-C to the whole process group. The parent handles it, and kills this process.
process.on("SIGINT", () => {});
process.on("disconnect", () => process.exit());
const [request] = (await parentMessages.next()).value as [DecodeRequest];
try {
  await decodeFile(request);
  send({ type: "end" });
} catch (error) {
  send({ type: "error", message: getErrorMessage(error), code: error instanceof InputError ? error.code : undefined });
}
