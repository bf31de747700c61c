// Detects damage in a checkpoint's f32 tensors when no checksum is available.
import { stat } from "node:fs/promises";
import { memoizeFileScan } from "../../util/checksums.ts";
import { FormatError } from "../../util/errors.ts";
import { sum } from "../../util/numbers.ts";
import { openSafetensors, type Weights } from "../safetensors/tensors.ts";

const CHUNK_VALUE_COUNT = 2 ** 20;
/** The size of a file system block. */
const BLOCK_BYTES = 4096;
const MAGNITUDE_MASK = 0x7fffffff;
const EXPONENT_MASK = 0x7f800000;
const EMBEDDING_TENSOR = /embed_tokens|lm_head/;
const MOMENT_TENSOR = /^[mv]\./;

/** Throws a `FormatError` for a malformed file, a value that is not finite, or a zeroed block. */
export const scanTensorFile = memoizeFileScan(async (path, signal): Promise<void> => {
  await using file = await openSafetensors(path);
  await scanTensors(file, (await stat(path)).size, signal);
});

/**
 * Training leaves complete rows at 0, as for an unused token or an adapter before its first update. Returns a predicate:
 * whether a run of zeros that starts or ends at `index` cannot consist of such rows.
 */
function createBoundaryTest(name: string, rowLength: number, fileOffset: number): (index: number) => boolean {
  const isEmbedding = EMBEDDING_TENSOR.test(name);
  // AdamW's moments for rare tokens underflow to 0 one value at a time.
  if (isEmbedding && MOMENT_TENSOR.test(name)) return () => false;
  const isBlockBoundary = (index: number): boolean => index > 0 && (fileOffset + 4 * index) % BLOCK_BYTES === 0;
  return (index) => index % rowLength !== 0 || (!isEmbedding && isBlockBoundary(index));
}

async function scanTensors(file: Weights, fileSize: number, signal?: AbortSignal): Promise<void> {
  const buffer = new Int32Array(CHUNK_VALUE_COUNT);
  // The header lists the tensors in the order of their data, and a run of zeros may span several.
  let fileOffset = fileSize - sum(file.listNames().map((name) => file.getInfo(name).byteLength));
  let runLength = 0;
  let hasUnexpectedStart = false;
  function endRun(name: string, hasUnexpectedEnd: boolean): void {
    if (4 * runLength >= BLOCK_BYTES && (hasUnexpectedStart || hasUnexpectedEnd)) {
      throw new FormatError(`${file.source} is damaged: ${4 * runLength} consecutive bytes are zero at ${name}`);
    }
    runLength = 0;
  }

  for (const name of file.listNames()) {
    const { dtype, shape, byteLength } = file.getInfo(name);
    if (dtype !== "F32") throw new FormatError(`${file.source} is damaged: ${name} is ${dtype}; expected F32`);
    const valueCount = byteLength / 4;
    const isUnexpectedBoundary = createBoundaryTest(name, shape.at(-1) ?? 1, fileOffset);
    for (let offset = 0; offset < valueCount; offset += CHUNK_VALUE_COUNT) {
      signal?.throwIfAborted();
      const count = Math.min(CHUNK_VALUE_COUNT, valueCount - offset);
      await file.read(name, new Uint8Array(buffer.buffer, 0, 4 * count), 4 * offset);
      for (let index = 0; index < count; index++) {
        const bits = buffer[index];
        if ((bits & EXPONENT_MASK) === EXPONENT_MASK) {
          throw new FormatError(`${file.source} is damaged: value ${offset + index} of ${name} is not finite`);
        }
        if ((bits & MAGNITUDE_MASK) === 0) {
          if (runLength++ === 0) hasUnexpectedStart = isUnexpectedBoundary(offset + index);
        } else if (runLength > 0) endRun(name, isUnexpectedBoundary(offset + index));
      }
    }
    fileOffset += byteLength;
  }
  endRun("the end of the file", false);
}
