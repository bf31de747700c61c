// Reads the final weights, with the trained update merged in, one chunk of rows at a time.
import { getStoredName, isEmbeddingWeight } from "../engine/local/model.ts";
import { readValues } from "../model/safetensors/tensors.ts";
import { roundUp, transpose } from "../util/numbers.ts";
import type { ExportSource, TensorShape } from "./source.ts";

/** The approximate number of values in memory at a time. */
const CHUNK_ELEMENT_COUNT = 1 << 19;

export interface TensorChunk {
  values: Float32Array;
  /** The base model's values. Absent for embedding matrices, whose new rows would dominate any comparison. */
  baseValues?: Float32Array;
}

/** Yields a tensor's final values in order. A chunk of an attention projection holds complete heads. */
export async function* readTensorChunks(source: ExportSource, tensor: TensorShape): AsyncGenerator<TensorChunk> {
  if (isEmbeddingWeight(tensor.name)) return yield* readEmbeddingChunks(source, tensor);
  const { base, lora, full, math } = source;
  const { name, shape } = tensor;
  const [rowCount, rowLength = 1] = shape;
  const pair = name.endsWith(".weight") && (await readLoraPair(source, name.slice(0, -".weight".length)));
  // The update is left [outputs, rank] times the transpose of right [inputs, rank].
  const update = pair &&
    lora && { rank: pair.rank, left: pair.b.map((value) => value * lora.scale), right: transpose(pair.a, rowLength) };

  for (const [start, chunkRowCount] of splitRows(source, rowCount, rowLength)) {
    const baseValues = await readValues(base, getStoredName(base, name), start * rowLength, chunkRowCount * rowLength);
    let values = full ? await readValues(full, name, start * rowLength, chunkRowCount * rowLength) : baseValues;
    if (update) {
      const { rank, left, right } = update;
      const leftRows = left.subarray(start * rank, (start + chunkRowCount) * rank);
      values = await math.addLowRankUpdate(baseValues, leftRows, right, rank);
    }
    yield { values, baseValues };
  }
}

/** Reads a module's LoRA matrices in PEFT's layout: a [rank, inputs] and b [outputs, rank]. */
export async function readLoraPair(
  { lora }: ExportSource,
  moduleName: string,
): Promise<{ rank: number; a: Float32Array; b: Float32Array } | undefined> {
  if (!lora?.file.has(`${moduleName}.lora_A`)) return undefined;
  const [rank, outputSize] = lora.file.getInfo(`${moduleName}.lora_B`).shape;
  const [a, b] = await Promise.all(["A", "B"].map((matrix) => lora.file.readFloat32(`${moduleName}.lora_${matrix}`)));
  return { rank, a, b: transpose(b, outputSize) };
}

/**
 * Padding rows, which the engine masks and other tools do not, become the mean of the others. Their logit is
 * then the mean logit, which is never the highest.
 */
async function* readEmbeddingChunks(
  source: ExportSource,
  { name, shape: [rowCount, rowLength] }: TensorShape,
): AsyncGenerator<TensorChunk> {
  const { base, lora, full } = source;
  const { size, baseSize } = source.renderer.tokenizer;
  const file = full ?? base;
  const storedRowCount = full ? size : baseSize;
  const rowDeltas = lora?.tokens.length ? await lora.file.readFloat32(`${name}.rows`) : [];
  const columnSums = new Float64Array(rowLength);

  for (const [start, chunkRowCount] of splitRows(source, size, rowLength)) {
    const values = new Float32Array(chunkRowCount * rowLength);
    const readRowCount = Math.min(chunkRowCount, storedRowCount - start);
    if (readRowCount > 0)
      values.set(await readValues(file, getStoredName(file, name), start * rowLength, readRowCount * rowLength));
    for (const [rowIndex, id] of lora?.tokens.entries() ?? []) {
      if (id < start || id >= start + chunkRowCount) continue;
      for (let i = 0; i < rowLength; i++) values[(id - start) * rowLength + i] += rowDeltas[rowIndex * rowLength + i];
    }
    if (rowCount > size) for (let i = 0; i < values.length; i++) columnSums[i % rowLength] += values[i];
    yield { values };
  }
  for (const [, chunkRowCount] of splitRows(source, rowCount - size, rowLength)) {
    yield { values: new Float32Array(chunkRowCount * rowLength).map((_, i) => columnSums[i % rowLength] / size) };
  }
}

/** Yields the first row and the row count of each chunk. */
function* splitRows(
  { config, signal }: ExportSource,
  rowCount: number,
  rowLength: number,
): Generator<[number, number]> {
  const step = roundUp(CHUNK_ELEMENT_COUNT / rowLength, config.headDim);
  for (let start = 0; start < rowCount; start += step) {
    signal?.throwIfAborted();
    yield [start, Math.min(step, rowCount - start)];
  }
}
