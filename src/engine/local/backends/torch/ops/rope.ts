import { computeRopeDivisors } from "../../../../../model/config/model-config.ts";
import type { TorchModel } from "../adapted-model.ts";
import * as aten from "../runtime/aten.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { upload } from "../runtime/transfer.ts";

/**
 * [tokens, headDim, headDim]: each position's rotation as a matrix. RoPE on all heads is then one batched matmul with
 * f32 sums, rather than four strided elementwise kernels, and its gradient is the matmul with the transpose.
 */
export function createRotations({ config, device, precision, weights }: TorchModel, positions: Tensor): Tensor {
  const { headDim, ropeTheta } = config;
  const tokenCount = positions.shape[0];
  const half = headDim / 2;
  const frequencies = weights.memoize("rotary frequencies", () =>
    upload(
      device,
      computeRopeDivisors(config).map((divisor, i) => ropeTheta ** (-i / half) / divisor),
    ),
  );
  const angles = aten.multiply(positions.view(-1, 1), frequencies);
  const cosines = aten.cos(angles);
  const sines = aten.sin(angles);
  const rotations = aten.full(device, precision, [tokenCount, headDim, headDim], 0);
  const getDiagonal = (row: number, column: number): Tensor =>
    rotations.asStrided([tokenCount, half], [headDim * headDim, headDim + 1], row * headDim + column);
  aten.copyInto(getDiagonal(0, 0), cosines);
  aten.copyInto(getDiagonal(half, half), cosines);
  aten.copyInto(getDiagonal(0, half), sines);
  aten.multiplyInto(sines, -1, getDiagonal(half, 0));
  return rotations;
}
