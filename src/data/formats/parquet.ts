import { open, stat } from "node:fs/promises";
import { type AsyncBuffer, cachedAsyncBuffer, parquetMetadataAsync, parquetReadObjects } from "hyparquet";
import { compressors } from "hyparquet-compressors";
import { LimitError } from "../../util/errors.ts";
import { findMax, sum } from "../../util/numbers.ts";
import type { Fields, FileOptions, RecordRow } from "../records/rows.ts";
import { isGzipped, readFileWithLimit } from "./bytes.ts";
import { verifyPageChecksums } from "./parquet-checksums.ts";
import type { DecodeLimits, Watchdog } from "./watchdog.ts";

const MAX_GZIPPED_MEGABYTES = 1000;
/** The number of bytes of a row group that are decoded at once. pandas writes up to a million rows per group. */
const SLICE_BYTES = 2 ** 24;

export async function* readParquet(file: string, options: FileOptions, watchdog: Watchdog): AsyncGenerator<RecordRow> {
  const buffer = isGzipped(file) ? await decompressToBuffer(file, options) : await createFileBuffer(file);
  watchdog.setLimits(computeLimits(buffer.byteLength, 0));
  const metadata = await parquetMetadataAsync(buffer);
  const groupBytes = metadata.row_groups.map(({ columns }) =>
    sum(columns.map(({ meta_data }) => Number(meta_data?.total_compressed_size))),
  );
  const decodedBytes = metadata.row_groups.map(({ total_byte_size }) => Number(total_byte_size));
  // A decompressed file stays in memory in full.
  const inputBytes = isGzipped(file) ? buffer.byteLength : clampSize(findMax(groupBytes), buffer.byteLength);
  watchdog.setLimits(computeLimits(inputBytes, clampSize(findMax(decodedBytes), 1e9)));
  // Within a group, hyparquet can skip to a row only in columns that are not nested.
  const isFlat = metadata.schema.slice(1).every(({ num_children }) => !num_children);
  let line = 0;
  for (const rowGroup of metadata.row_groups) {
    const { num_rows, total_byte_size } = rowGroup;
    if (num_rows > 0) await verifyPageChecksums(buffer, rowGroup);
    const readOptions = { file: cachedAsyncBuffer(buffer, { minSize: 0 }), metadata, compressors };
    const end = line + Number(num_rows);
    const sliceCount = isFlat && total_byte_size > 0 ? Math.ceil(Number(total_byte_size) / SLICE_BYTES) : 1;
    const sliceRowCount = Math.ceil(Number(num_rows) / sliceCount);
    for (let rowStart = line; rowStart < end; rowStart += sliceRowCount) {
      const rowEnd = Math.min(rowStart + sliceRowCount, end);
      for (const record of await parquetReadObjects({ ...readOptions, rowStart, rowEnd })) {
        yield { file, line: ++line, record: convertBigInts(record) };
      }
    }
    if (line !== end) throw new Error(`a row group does not have the ${num_rows} rows that its metadata declares`);
  }
}

function computeLimits(inputBytes: number, decodedBytes: number): DecodeLimits {
  return { inputBytes, cpuSeconds: 3 + inputBytes / 1e6 + decodedBytes / 20e6 };
}

/** A size in damaged metadata may be negative, missing or huge. */
function clampSize(size: number, maxSize: number): number {
  return size > 0 ? Math.min(size, maxSize) : 0;
}

/** 64-bit integers are decoded as bigint, which `JSON.stringify` rejects. */
function convertBigInts(record: Fields): Fields {
  for (const [name, value] of Object.entries(record)) {
    if (typeof value === "bigint") record[name] = Number.isSafeInteger(Number(value)) ? Number(value) : `${value}`;
  }
  return record;
}

/** Replaces hyparquet's file reader, which holds each range in memory twice while it concatenates the chunks. */
async function createFileBuffer(file: string): Promise<AsyncBuffer> {
  const { size } = await stat(file);
  async function slice(start: number, end = size): Promise<ArrayBuffer> {
    const bytes = new Uint8Array(Math.min(end, size) - start);
    // Node aborts on a longer read.
    if (bytes.length >= 2 ** 31) throw new LimitError(`${file}: a column chunk is over 2 GiB; reduce row_group_size`);
    await using handle = await open(file);
    await handle.read(bytes, 0, bytes.length, start);
    return bytes.buffer;
  }
  return { byteLength: size, slice };
}

async function decompressToBuffer(file: string, options: FileOptions): Promise<AsyncBuffer> {
  const bytes = await readFileWithLimit(file, MAX_GZIPPED_MEGABYTES, "unzip it first", options);
  return { byteLength: bytes.length, slice: (start, end) => new Uint8Array(bytes.subarray(start, end)).buffer };
}
