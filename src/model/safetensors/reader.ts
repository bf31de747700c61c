// A safetensors file is an 8-byte little-endian header length, a JSON header, then the tensors' raw bytes.
import { type FileHandle, open } from "node:fs/promises";
import { z } from "zod";
import { FormatError, getErrorMessage, InputError, NotFoundError } from "../../util/errors.ts";
import { parseJson } from "../../util/files.ts";
import { validateContent } from "../../util/validation.ts";
import { computeByteLength, isFloatType } from "./floats.ts";

export interface StoredTensor {
  file: string;
  dtype: string;
  shape: number[];
  byteLength: number;
  /** Fills `target`. The caller checks that the range is within the tensor. */
  read(target: Uint8Array, byteOffset: number): Promise<unknown>;
}

export interface TensorFile {
  metadata: Record<string, string>;
  tensors: Map<string, StoredTensor>;
  close(): Promise<void>;
}

/** The format's own limit. */
const MAX_HEADER_BYTES = 100_000_000;
/** One read call is limited to less than 2 GiB. */
const MAX_READ_BYTES = 2 ** 30;

const sizeSchema = z.int().nonnegative();
const entrySchema = z.object({
  dtype: z.string(),
  shape: z.array(sizeSchema),
  data_offsets: z.tuple([sizeSchema, sizeSchema]),
});
const headerSchema = z.looseObject({ __metadata__: z.record(z.string(), z.string()).nullish() });

type Entry = z.output<typeof entrySchema> & { name: string };

/** Reads only the header, and validates every size in it against the file size. */
export async function openTensorFile(file: string): Promise<TensorFile> {
  let handle: FileHandle | undefined;
  try {
    handle = await open(file);
    return await readHeader(file, handle);
  } catch (cause) {
    await handle?.close();
    if (cause instanceof InputError) throw cause;
    const ErrorClass = (cause as NodeJS.ErrnoException).code === "ENOENT" ? NotFoundError : InputError;
    throw new ErrorClass(`${file}: ${getErrorMessage(cause)}`, { cause });
  }
}

async function readHeader(file: string, handle: FileHandle): Promise<TensorFile> {
  const createTruncationError = (expectedBytes: number): FormatError =>
    new FormatError(`${file}: the file is truncated; it should have at least ${expectedBytes} bytes`);

  async function readFully<T extends Uint8Array>(target: T, position: number): Promise<T> {
    for (let offset = 0; offset < target.length;) {
      const length = Math.min(target.length - offset, MAX_READ_BYTES);
      const { bytesRead } = await handle.read(target, offset, length, position + offset);
      if (bytesRead === 0) throw createTruncationError(position + target.length);
      offset += bytesRead;
    }
    return target;
  }

  const fileSize = (await handle.stat()).size;
  const headerBytes = Number((await readFully(Buffer.alloc(8), 0)).readBigUInt64LE());
  if (headerBytes > MAX_HEADER_BYTES) {
    throw new FormatError(`${file}: not a safetensors file (in a git clone, run "git lfs pull")`);
  }
  const dataStart = 8 + headerBytes;
  if (dataStart > fileSize) throw createTruncationError(dataStart);
  const json = (await readFully(Buffer.alloc(headerBytes), 8)).toString();
  const { __metadata__: metadata, ...rawEntries } = parseJson(json, headerSchema, file);
  const entries = Object.entries(rawEntries).map(([name, entry]) => ({
    name,
    ...validateContent(entry, entrySchema, `${file}: ${name}`),
  }));
  const end = dataStart + computeDataLength(file, entries);
  if (end > fileSize) throw createTruncationError(end);
  if (end < fileSize) throw new FormatError(`${file}: the file is damaged; it should have only ${end} bytes`);

  const tensors = new Map<string, StoredTensor>();
  for (const { name, dtype, shape, data_offsets: offsets } of entries) {
    const read: StoredTensor["read"] = (target, byteOffset) => readFully(target, dataStart + offsets[0] + byteOffset);
    tensors.set(name, { file, dtype, shape, byteLength: offsets[1] - offsets[0], read });
  }
  return { metadata: metadata ?? {}, tensors, close: () => handle.close() };
}

/** Returns the data length. Throws unless the tensors are contiguous, with no gap or overlap, as the format requires. */
function computeDataLength(file: string, entries: readonly Entry[]): number {
  const sortedEntries = entries.toSorted(({ data_offsets: a }, { data_offsets: b }) => a[0] - b[0] || a[1] - b[1]);
  let length = 0;
  for (const { name, dtype, shape, data_offsets: offsets } of sortedEntries) {
    const [start, end] = offsets;
    // A checkpoint may have unused tensors of other dtypes, so those are rejected only when they are read.
    if (isFloatType(dtype) && end - start !== computeByteLength(shape, dtype)) {
      throw new FormatError(`${file}: ${name} is ${dtype} [${shape}], which does not take ${end - start} bytes`);
    }
    if (start !== length || end < start) throw new FormatError(`${file}: the offsets of ${name} are damaged`);
    length = end;
  }
  return length;
}
