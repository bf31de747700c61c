// The input gradient of a linear layer needs a transposed copy of its weights, which on a CPU takes 5% of a pass to
// create. If memory allows, the copies of frozen weights are cached between passes.
import { sum } from "../../../../util/numbers.ts";
import type { FloatType } from "../../backend.ts";
import { KERNEL_BLOCK, type MatmulOps } from "./matmul.ts";
import type { Device } from "./runtime/device.ts";
import type { Graph } from "./runtime/graph.ts";
import { DeviceTensorStore } from "./runtime/store.ts";
import type { Tensor } from "./runtime/tensor.ts";

export class TransposedWeightCache {
  private readonly createStore: () => DeviceTensorStore;
  /** One buffer for all copies. Its pages are committed only when they are written. */
  private store?: DeviceTensorStore;
  private readonly offsets = new Map<string, number>();
  private usedBytes = 0;

  constructor(device: Device, model: { weights: DeviceTensorStore; precision: FloatType }, adapter: DeviceTensorStore) {
    const tensors = [...model.weights.tensors.values(), ...adapter.tensors.values()];
    const shape = [sum(tensors.map(({ shape }) => shape[0] * (shape[1] + KERNEL_BLOCK)))];
    this.createStore = () =>
      new DeviceTensorStore(device, [{ name: "buffer", type: model.precision, shape }], { zeroed: false });
  }

  /**
   * `MatmulOps.transposeWeights` of `frozen` (cached), then `trainable` (rewritten). Call `free` if the graph fails.
   */
  getOrCreate(
    g: Graph,
    matmul: MatmulOps,
    key: string,
    frozen: readonly Tensor[],
    trainable: readonly Tensor[] = [],
  ): Tensor {
    return g.memoize(`transposes ${key}`, () => {
      const weights = [...frozen, ...trainable];
      this.store ??= this.createStore();
      const buffer = this.store.get("buffer");
      const shape = [matmul.getPaddedWidth(weights.map(({ shape }) => shape[1])), weights[0].shape[0]];
      const rowBytes = shape[0] * buffer.strides[0];
      const isCached = this.offsets.has(key);
      const offset = this.offsets.getOrInsert(key, this.usedBytes);
      if (!isCached) this.usedBytes += rowBytes * shape[1];
      return matmul.transposeWeights(weights, g.view(buffer, shape, [rowBytes], offset), isCached ? frozen.length : 0);
    });
  }

  get isEmpty(): boolean {
    return !this.store;
  }

  free(): void {
    this.store?.free();
    this.store = undefined;
    this.offsets.clear();
    this.usedBytes = 0;
  }
}
