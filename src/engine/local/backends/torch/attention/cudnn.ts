// cuDNN's causal attention for one sequence. On Hopper and later it uses instructions that FlashAttention 2 lacks.
import { range } from "../../../../../util/numbers.ts";
import * as aten from "../runtime/aten.ts";
import { adoptHandle } from "../runtime/dispatcher.ts";
import { bindChecked, callForValue, Int64Buffer } from "../runtime/library.ts";
import { deleteHandle, type Tensor } from "../runtime/tensor.ts";
import type { AttendToSequence } from "./bucketed.ts";

const repeatType = (type: string, count: number): string => Array(count).fill(type).join(" ");
const forward = bindChecked(
  "cuda",
  "aoti_torch_cuda__scaled_dot_product_cudnn_attention",
  `${repeatType("uintptr_t", 4)} int double int int uintptr_t ${repeatType("void*", 9)}`,
);
const backward = bindChecked(
  "cuda",
  "aoti_torch_cuda__scaled_dot_product_cudnn_attention_backward",
  `${repeatType("uintptr_t", 11)} int64_t int64_t double int uintptr_t ${repeatType("void*", 3)}`,
);
const createUndefinedTensor = bindChecked("cpu", "aoti_torch_new_uninitialized_tensor", "void*");
const outputs = range(9).map(() => new Int64Buffer(1));
const outputPointers = outputs.map(({ words }) => words);
const NULL = 0;
const TRUE = 1;
const FALSE = 0;
const NO_DROPOUT = 0;

/** [tokens, heads, headDim] as [1, heads, tokens, headDim], and back. */
const addBatchAxis = (rows: Tensor): Tensor => rows.unflatten(0, rows.shape[0]).permute(0, 2, 1, 3);
const removeBatchAxis = (batch: Tensor): Tensor => aten.contiguous(batch.select(0, 0).permute(1, 0, 2));

export const attendWithCudnn: AttendToSequence = (query, key, value) => {
  const { device, shape } = query;
  const adoptOutput = (index: number): Tensor => adoptHandle(outputs[index].get(0), device);
  aten.withHandles([query, key, value].map(addBatchAxis), (handles) =>
    forward(...handles, NULL, TRUE, NO_DROPOUT, TRUE, FALSE, NULL, ...outputPointers),
  );
  // Outputs 4 and 5 are integers, and 2, 3 and 8 are unused.
  const [output, logSumExp, seed, offset] = [0, 1, 6, 7, 2, 3, 8].map(adoptOutput);
  const saved = [logSumExp, seed, offset];
  return {
    output: removeBatchAxis(output),
    saved,
    backward(...tensors) {
      // For the bias and the two vectors of offsets.
      const absent = callForValue(createUndefinedTensor);
      try {
        aten.withHandles([...tensors.map(addBatchAxis), ...saved], (handles) =>
          backward(
            ...handles,
            absent,
            absent,
            absent,
            shape[0],
            shape[0],
            NO_DROPOUT,
            TRUE,
            NULL,
            ...outputPointers.slice(0, 3),
          ),
        );
      } finally {
        deleteHandle(absent);
      }
      return range(3).map(adoptOutput).map(removeBatchAxis);
    },
  };
};
