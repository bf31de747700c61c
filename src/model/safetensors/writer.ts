import { writeFile } from "node:fs/promises";
import { computeByteLength, type FloatType } from "./floats.ts";

/** Writes F32 tensors, and returns once they are on disk. */
export async function writeSafetensors(
  file: string,
  tensors: Iterable<{ name: string; shape: number[]; data: Float32Array | (() => Float32Array) }>,
  metadata?: Record<string, string>,
): Promise<void> {
  const tensorList = [...tensors];
  const header = encodeSafetensorsHeader(tensorList, metadata);
  // A `data` function is called just before its tensor is written, so that only one tensor is in memory.
  function* generateChunks(): Generator<Uint8Array> {
    yield header;
    for (const { name, shape, data } of tensorList) {
      const values = typeof data === "function" ? data() : data;
      if (computeByteLength(shape, "F32") !== values.byteLength)
        throw new Error(`${file}: ${name} has ${values.length} values, not [${shape}]`);
      yield new Uint8Array(values.buffer, values.byteOffset, values.byteLength);
    }
  }
  await writeFile(file, generateChunks(), { flush: true });
}

/** Encodes the length prefix and JSON header for `tensors`, whose data must follow in the same order. */
export function encodeSafetensorsHeader(
  tensors: readonly { name: string; shape: number[]; dtype?: FloatType }[],
  metadata?: Record<string, string>,
): Uint8Array {
  const entries = new Map<string, unknown>([["__metadata__", metadata]]);
  let end = 0;
  for (const { name, shape, dtype = "F32" } of tensors) {
    if (entries.has(name)) throw new Error(`the tensor name ${name} is taken`);
    const start = end;
    end += computeByteLength(shape, dtype);
    entries.set(name, { dtype, shape, data_offsets: [start, end] });
  }
  const json = JSON.stringify(Object.fromEntries(entries));
  // Spaces pad the header so that the data is aligned for readers that map the file.
  const header = Buffer.alloc(8 + Math.ceil(Buffer.byteLength(json) / 8) * 8, " ");
  header.writeBigUInt64LE(BigInt(header.length - 8));
  header.write(json, 8);
  return header;
}
