import * as aten from "../runtime/aten.ts";
import { multiplyMixedPrecision } from "../runtime/cuda.ts";
import type { Tensor } from "../runtime/tensor.ts";

function multiplyIntoFloat(target: Tensor, left: Tensor, right: Tensor, accumulate: boolean): Tensor {
  if (left.device.kind === "cuda" && left.dtype !== "f32") multiplyMixedPrecision(target, left, right, accumulate);
  else aten.matmulInto(target, aten.cast(left, "f32"), aten.cast(right, "f32"), accumulate ? target : undefined);
  return target;
}

/** left · right as f32, with no rounding to the operands' type in between. */
export function matmulToFloat(left: Tensor, right: Tensor): Tensor {
  return multiplyIntoFloat(aten.empty(left.device, "f32", [left.shape[0], right.shape[1]]), left, right, false);
}

/** f32 `total` += left · right */
export function accumulateMatmul(total: Tensor, left: Tensor, right: Tensor): void {
  multiplyIntoFloat(total, left, right, true);
}
