// ggml's Q8_0 and Q4_0 rounding, so that a quantized base has the same values on both back ends.
import * as aten from "./runtime/aten.ts";
import type { DataType, Tensor } from "./runtime/tensor.ts";

export type QuantizedType = "q8_0" | "q4_0";

/** Values that share one scale. */
export const BLOCK_SIZE = 32;
export const CODE_BYTES_PER_BLOCK = { q8_0: 32, q4_0: 16 };

export interface QuantizedBlocks {
  /** i8 [blocks, code bytes]. In 4 bits, byte i holds the block's values i (plus 8) and i + 16. */
  codes: Tensor;
  /** f16 [blocks, 1] */
  scales: Tensor;
}

/** Fills `target` from contiguous f32 `values`. */
export function quantizeInto(target: QuantizedBlocks, values: Tensor, type: QuantizedType): void {
  const blocks = values.view(-1, BLOCK_SIZE);
  const extremes = aten.gather(blocks, 1, aten.argmax(aten.abs(blocks), 1, true));
  // On a GPU, dividing by a plain number would multiply by its rounded reciprocal.
  const divisor = aten.full(values.device, "f32", [1], type === "q8_0" ? 127 : -8);
  const scales = aten.divide(type === "q8_0" ? aten.abs(extremes) : extremes, divisor);
  // A block of zeros is divided by 1.
  const scaled = aten.divide(blocks, aten.add(scales, aten.lessThan(aten.abs(scales), 1e-30)));
  aten.copyInto(target.scales, scales);
  if (type === "q8_0") {
    aten.copyInto(target.codes, aten.round(scaled));
    return;
  }
  const halves = aten.minimum(aten.floor(aten.add(scaled, 0.5)), 7).unflatten(1, BLOCK_SIZE / 2);
  aten.copyInto(target.codes, aten.add(aten.add(halves.select(1, 0), 8), halves.select(1, 1), 16));
}

/** [blocks, BLOCK_SIZE] */
export function dequantize({ codes, scales }: QuantizedBlocks, type: QuantizedType, dtype: DataType): Tensor {
  const values = aten.empty(codes.device, dtype, [codes.shape[0], BLOCK_SIZE]);
  const factors = aten.cast(scales, "f32");
  if (type === "q8_0") aten.multiplyInto(codes, factors, values);
  else {
    const halves = values.unflatten(1, BLOCK_SIZE / 2);
    aten.multiplyInto(aten.add(aten.cast(aten.bitwiseAnd(codes, 15), dtype), -8), factors, halves.select(1, 0));
    aten.multiplyInto(aten.shiftRight(codes, 4), factors, halves.select(1, 1));
  }
  return values;
}
