// Attention over sequences of different lengths, with no padding: each segment of the queries has its own range of keys.
import { findMax } from "../../../../../util/numbers.ts";
import type { AttentionResult } from "../ops/attention.ts";
import type { Tensor, TorchDevice } from "../runtime/tensor.ts";
import { uploadIndices } from "../runtime/transfer.ts";

/** An i32 vector, and its copy on the device. */
export interface MirroredIndices {
  host: ArrayLike<number>;
  device: Tensor;
}

export interface Segments {
  /** [segments + 1], ascending. */
  queryOffsets: MirroredIndices;
  /** [segments + 1]. They need not ascend if `keyLengths` is given. */
  keyOffsets: MirroredIndices;
  keyLengths?: MirroredIndices;
  /** Upper bounds. */
  maxQueryLength: number;
  maxKeyLength: number;
  /** Whether the queries are a segment's last tokens, and each sees only the keys up to its own. */
  isCausal: boolean;
}

export interface SegmentAttention extends Required<AttentionResult> {
  /** f32 [heads, queries]: the logarithm of each softmax's denominator. */
  logSumExp: Tensor;
}

/** Each tensor is [rows, heads, headDim]. The query may have a multiple of the others' heads. */
export type AttendToSegments = (query: Tensor, key: Tensor, value: Tensor, segments: Segments) => SegmentAttention;

export function mirrorIndices(device: TorchDevice, indices: readonly number[]): MirroredIndices {
  return { host: Int32Array.from(indices), device: uploadIndices(device, indices) };
}

export function createCausalSegments(device: TorchDevice, queryOffsets: number[], keyOffsets: number[]): Segments {
  const getMaxLength = (offsets: number[]): number => findMax(offsets.slice(1).map((end, i) => end - offsets[i]));
  return {
    queryOffsets: mirrorIndices(device, queryOffsets),
    keyOffsets: mirrorIndices(device, keyOffsets),
    maxQueryLength: getMaxLength(queryOffsets),
    maxKeyLength: getMaxLength(keyOffsets),
    isCausal: true,
  };
}
