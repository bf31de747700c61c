import { FormatError, getErrorMessage, InputError, UnsupportedError } from "../../util/errors.ts";
import type { FileOptions, FileReader, FileRow } from "../records/rows.ts";
import { FILE_FORMATS, type FileFormat } from "../records/source.ts";

/** Each format's library is imported on first use. */
const READERS: Record<FileFormat, () => Promise<FileReader>> = {
  jsonl: async () => (await import("./json.ts")).readJson,
  json: async () => (await import("./json.ts")).readJson,
  csv: async () => (await import("./csv.ts")).readCsv,
  tsv: async () => (await import("./csv.ts")).readCsv,
  xlsx: async () => (await import("./subprocess.ts")).readInSubprocess,
  parquet: async () => (await import("./subprocess.ts")).readInSubprocess,
  txt: async () => (await import("./lines.ts")).readTxt,
  wp_source: async () => (await import("./lines.ts")).readLinePairs,
};

const EXTENSION_ALIASES = new Map(Object.entries({ ndjson: "jsonl", tab: "tsv", xlsm: "xlsx", pq: "parquet" }));

export function detectFormat(file: string): FileFormat | undefined {
  const extension = file.toLowerCase().match(/\.(\w+?)(\.gz)?$/)?.[1] ?? "";
  return FILE_FORMATS.find((format) => format === (EXTENSION_ALIASES.get(extension) ?? extension));
}

export async function* readRecords(file: string, options: FileOptions): AsyncGenerator<FileRow> {
  const format = options.format ?? detectFormat(file);
  if (!format) throw new UnsupportedError(`${file}: unknown extension; set format to ${FILE_FORMATS.join(", ")}`);
  const read = await READERS[format]();
  try {
    yield* read(file, { ...options, format });
  } catch (cause) {
    options.signal?.throwIfAborted();
    if (cause instanceof InputError) throw cause;
    throw new FormatError(`${file}: cannot be read as ${format} (${getErrorMessage(cause)})`, { cause });
  }
}
