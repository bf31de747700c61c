// FlashAttention 2, which libtorch has only for CUDA. Its operators are private, and later releases append arguments.
import { defineTupleOperator } from "../runtime/dispatcher.ts";
import type { AttendToSegments } from "./segments.ts";

const forward = defineTupleOperator(
  "_flash_attention_forward",
  "Tensor Tensor Tensor Tensor? Tensor? int int float bool bool float? int? int? Tensor? Tensor?",
  5,
);
const backward = defineTupleOperator(
  "_flash_attention_backward",
  "Tensor Tensor Tensor Tensor Tensor Tensor Tensor Tensor int int float bool Tensor Tensor float? int? int?",
  3,
);
const NO_DROPOUT = 0;

export const attendWithFlash: AttendToSegments = (query, key, value, segments) => {
  const { queryOffsets, keyOffsets, keyLengths, maxKeyLength, isCausal } = segments;
  // At 1, the kernel assumes that every segment has exactly one query.
  const maxQueryLength = Math.max(2, segments.maxQueryLength);
  const layout = [queryOffsets.device, keyOffsets.device, maxQueryLength, maxKeyLength, NO_DROPOUT, isCausal];
  const options = [false, undefined, undefined, undefined, keyLengths?.device];
  const [output, logSumExp, randomState, unused] = forward(query, key, value, ...layout, ...options);
  return {
    output,
    logSumExp,
    saved: [logSumExp, randomState, unused],
    backward: (...tensors) => backward(...tensors, logSumExp, ...layout, randomState, unused),
  };
};
