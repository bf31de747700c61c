// Numerical routines for export: merging a low-rank update, and quantizing to a file's type.
import type { JobOptions } from "../../../../util/progress.ts";
import { openDevice } from "./open-device.ts";
import { callAsync, TYPE_IDS } from "./runtime/binding.ts";
import { Graph } from "./runtime/graph.ts";

export type StoredType = "f32" | "f16" | "bf16" | "q8_0" | "q4_0";

export interface WeightMath {
  /** Row-major: weights [rows, columns] + left [rows, rank] · right [columns, rank]ᵀ. */
  addLowRankUpdate(weights: Float32Array, left: Float32Array, right: Float32Array, rank: number): Promise<Float32Array>;
  /** Quantizes complete blocks of `values`. Returns the encoded bytes and their dequantized values. */
  quantize(values: Float32Array, type: StoredType): Promise<{ bytes: Uint8Array; rounded: Float32Array }>;
  getByteLength(count: number, type: StoredType): number;
  /** The type's id in a GGUF file. */
  getTypeId(type: StoredType): number;
}

export async function openWeightMath(options: JobOptions = {}): Promise<WeightMath> {
  const device = await openDevice({ device: "cpu" }, options);
  const { ggml } = device;
  const [q8_0, q4_0] = ["q8_0", "q4_0"].map((type) =>
    ggml.libraries[0].func(`void dequantize_row_${type}(void *, void *, int64_t)`),
  );
  const dequantizers = { f16: ggml.fp16_to_fp32_row, bf16: ggml.bf16_to_fp32_row, q8_0, q4_0 };
  const getByteLength = (count: number, type: StoredType): number => Number(ggml.row_size(TYPE_IDS[type], count));

  return {
    getByteLength,
    getTypeId: (type) => TYPE_IDS[type],
    addLowRankUpdate: (weights, left, right, rank) =>
      device.withLock(async () => {
        const g = new Graph(device);
        const rowCount = left.length / rank;
        const columnCount = right.length / rank;
        const rightInput = g.input("f32", [rank, columnCount], right);
        const update = g.op("mul_mat", rightInput, g.input("f32", [rank, rowCount], left));
        const merged = g.addOutput(g.add(update, g.input("f32", [columnCount, rowCount], weights)));
        await g.run();
        return device.read(merged);
      }),
    async quantize(values, type) {
      if (type === "f32") {
        return { bytes: new Uint8Array(values.buffer, values.byteOffset, values.byteLength), rounded: values };
      }
      const bytes = new Uint8Array(getByteLength(values.length, type));
      const rounded = new Float32Array(values.length);
      await callAsync(ggml.quantize_chunk, TYPE_IDS[type], values, bytes, 0, 1, values.length, 0);
      dequantizers[type](bytes, rounded, values.length);
      return { bytes, rounded };
    },
  };
}
