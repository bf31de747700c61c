import { range } from "../../../../util/numbers.ts";
import type { FloatType } from "../../backend.ts";
import * as aten from "./runtime/aten.ts";
import { withScope } from "./runtime/scope.ts";
import type { TorchDevice } from "./runtime/tensor.ts";
import { download } from "./runtime/transfer.ts";

export function measureSpeed(device: TorchDevice, dtype: FloatType): { gigaflops: number; weightsPerSecond: number } {
  const [inputCount, rowCount] = device.kind === "cuda" ? [8192, 4096] : [1024, 256];
  /** The best of several matmuls, in seconds. */
  const timeMatmul = (rows: number, outputCount: number): number =>
    withScope(() => {
      const [input, weight] = [rows, outputCount].map((count) => aten.full(device, dtype, [count, inputCount], 0.01));
      const times = range(5).map(() => {
        const start = performance.now();
        withScope(() => download(aten.matmul(input, weight.transpose()).select(0, 0).narrow(0, 0, 1)));
        return (performance.now() - start) / 1000;
      });
      return Math.min(...times);
    });
  const computeOutputs = 3 * inputCount;
  const streamOutputs = 32_768;
  return {
    gigaflops: (2 * rowCount * inputCount * computeOutputs) / timeMatmul(rowCount, computeOutputs) / 1e9,
    weightsPerSecond: (inputCount * streamOutputs) / timeMatmul(4, streamOutputs),
  };
}
