import { range } from "../../../../../util/numbers.ts";
import type { FloatType } from "../../../backend.ts";
import type { GgmlModel } from "../adapted-model.ts";
import { Graph } from "../runtime/graph.ts";
import { DeviceTensorStore } from "../runtime/store.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { KvCopy } from "./kv-slots.ts";

export interface KvCacheShape {
  slotCount: number;
  /** Tokens per slot. */
  capacity: number;
}

/**
 * Keys are [headDim, capacity, kvHeads, slots] and values [capacity, headDim, kvHeads, slots], so that both matmuls
 * reduce along axis 0.
 */
export class KvCache {
  private readonly model: GgmlModel;
  readonly shape: KvCacheShape;
  private readonly store: DeviceTensorStore;

  constructor(model: GgmlModel, shape: KvCacheShape) {
    this.model = model;
    this.shape = shape;
    const { layerCount, headDim, kvHeadCount } = model.config;
    const { slotCount, capacity } = shape;
    const type: FloatType = model.device.kind !== "cpu" && model.precision === "bf16" ? "f16" : model.precision;
    this.store = new DeviceTensorStore(
      model.device,
      range(layerCount).flatMap((layer) => [
        { name: `keys ${layer}`, type, shape: [headDim, capacity, kvHeadCount, slotCount] },
        { name: `values ${layer}`, type, shape: [capacity, headDim, kvHeadCount, slotCount] },
      ]),
    );
  }

  getKeys(layer: number): Tensor {
    return this.store.get(`keys ${layer}`);
  }

  getValues(layer: number): Tensor {
    return this.store.get(`values ${layer}`);
  }

  /** `source` may be this cache, and a slot may be both read and written: each layer is read before it is written. */
  async copyFrom(source: KvCache, copies: readonly KvCopy[]): Promise<void> {
    const transfers = copies
      .flatMap(
        ({
          sourceSlotIndex: from,
          targetSlotIndex: to,
          prefixLength,
          sequenceLength,
          sequenceStart,
          sequenceStride,
        }) => [
          { from, to, start: 0, stride: 1, targetStart: 0, count: source === this && from === to ? 0 : prefixLength },
          { from, to, start: sequenceStart, stride: sequenceStride, targetStart: prefixLength, count: sequenceLength },
        ],
      )
      .filter(({ count }) => count > 0);
    if (transfers.length === 0) return;

    const g = new Graph(this.model.device, this.model.threadCount);
    for (const [name, target] of this.store.tensors) {
      const viewEntries = name.startsWith("keys") ? viewKeys : viewValues;
      const parts = transfers.map(({ from, start, stride, count }) =>
        g.addRoot(g.copy(viewEntries(g, source.store.get(name), from, start, stride, count))),
      );
      for (const [i, { to, targetStart, count }] of transfers.entries()) {
        g.addRoot(g.op("cpy", parts[i], viewEntries(g, target, to, targetStart, 1, count)));
      }
    }
    await g.run();
  }

  free(): void {
    this.store.free();
  }
}

function viewKeys(g: Graph, keys: Tensor, slotIndex: number, start: number, stride: number, count: number): Tensor {
  const [, tokenStride, headStride, slotStride] = keys.strides;
  const offset = slotIndex * slotStride + start * tokenStride;
  return g.view(keys, [keys.shape[0], count, keys.shape[2]], [tokenStride * stride, headStride], offset);
}

function viewValues(g: Graph, values: Tensor, slotIndex: number, start: number, stride: number, count: number): Tensor {
  const [tokenStride, featureStride, , slotStride] = values.strides;
  const featureCount = values.shape[1] * values.shape[2];
  const offset = slotIndex * slotStride + start * tokenStride;
  if (stride === 1) return g.view(values, [count, featureCount], [featureStride], offset);
  return g.view(values, [1, count, featureCount], [tokenStride * stride, featureStride], offset);
}
