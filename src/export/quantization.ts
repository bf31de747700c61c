// Quantizes weights while they are written, and measures the error.
import type { StoredType } from "../engine/local/backends/ggml/weight-math.ts";
import { LimitError } from "../util/errors.ts";
import { sum } from "../util/numbers.ts";
import type { ExportSource } from "./source.ts";
import type { TensorChunk } from "./tensor-chunks.ts";

export interface QuantizationReport {
  /** ‖stored − exact‖ ÷ ‖exact‖, over all weights. */
  error: number;
  /** ‖exact − base‖ ÷ ‖exact‖: the relative norm of the update. This and `kept` exclude the embedding matrices. */
  change?: number;
  /** The fraction of the update that the stored weights retain. Unbiased noise leaves it near 1. */
  kept?: number;
}

export interface OutputTensor {
  name: string;
  shape: number[];
  type: StoredType;
  readChunks(): AsyncIterable<TensorChunk> | Iterable<TensorChunk>;
}

export class Quantizer {
  private readonly source: ExportSource;
  /** Squared L2 norms, except `retained`, the dot product of the stored update and the exact one. */
  private readonly sums = { error: 0, weights: 0, update: 0, updatedWeights: 0, retained: 0 };
  private writtenBytes = 0;
  private readonly totalBytes: number;

  constructor(source: ExportSource, tensors: readonly OutputTensor[]) {
    this.source = source;
    this.totalBytes = sum(tensors.map((tensor) => this.getByteLength(tensor)));
  }

  getByteLength({ shape, type }: OutputTensor): number {
    const elementCount = shape.reduce((a, b) => a * b);
    return this.source.math.getByteLength(elementCount, type);
  }

  async *quantize({ name, type, readChunks }: OutputTensor): AsyncGenerator<Uint8Array> {
    const { math, onProgress } = this.source;
    for await (const chunk of readChunks()) {
      const { bytes, rounded } = await math.quantize(chunk.values, type);
      this.accumulateError(chunk, rounded);
      if (!Number.isFinite(this.sums.error)) throw new LimitError(`${name} has values that ${type} cannot hold`);
      yield bytes;
      this.writtenBytes += bytes.length;
      const done = this.writtenBytes;
      onProgress?.({ type: "progress", task: "Exporting", done, total: this.totalBytes, unit: "bytes" });
    }
  }

  getReport(): QuantizationReport {
    const { error, weights, update, updatedWeights, retained } = this.sums;
    const updateMetrics = update > 0 && { change: Math.sqrt(update / updatedWeights), kept: retained / update };
    return { error: Math.sqrt(error / weights), ...updateMetrics };
  }

  private accumulateError({ values, baseValues }: TensorChunk, rounded: Float32Array): void {
    const chunkSums = { error: 0, weights: 0, update: 0, retained: 0 };
    for (let i = 0; i < values.length; i++) {
      const error = rounded[i] - values[i];
      const update = baseValues ? values[i] - baseValues[i] : 0;
      chunkSums.error += error * error;
      chunkSums.weights += values[i] * values[i];
      chunkSums.update += update * update;
      chunkSums.retained += (update + error) * update;
    }
    for (const key of ["error", "weights", "update", "retained"] as const) this.sums[key] += chunkSums[key];
    if (baseValues) this.sums.updatedWeights += chunkSums.weights;
  }
}
