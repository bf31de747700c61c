import { range } from "../../../../../util/numbers.ts";
import type { TorchModel } from "../adapted-model.ts";
import * as aten from "../runtime/aten.ts";
import { Scope, withScope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { uploadIndices } from "../runtime/transfer.ts";

/** The KV cache's memory. For each layer, one row for each slot, which holds a token's key and then its value. */
export class KvPool {
  private readonly model: TorchModel;
  slotCount = 0;
  private readonly layers: { owner: Scope; rows?: Tensor }[];

  constructor(model: TorchModel) {
    this.model = model;
    this.layers = range(model.config.layerCount).map(() => ({ owner: new Scope() }));
  }

  /** Keeps the contents. It moves one layer at a time, so the cache is never held twice. */
  growTo(slotCount: number): void {
    const { device, precision, config } = this.model;
    for (const layer of this.layers) {
      withScope(() => {
        const rows = aten.empty(device, precision, [slotCount, 2 * config.kvHeadCount * config.headDim]);
        if (layer.rows) aten.copyInto(rows.narrow(0, 0, this.slotCount), layer.rows);
        layer.rows = layer.owner.replace(rows);
      });
    }
    this.slotCount = slotCount;
  }

  /** Keys and values, each [slots, KV heads, headDim]: of the whole cache without a copy, or of the given slots. */
  read(layerIndex: number, slots?: Tensor): Tensor[] {
    const { kvHeadCount, headDim } = this.model.config;
    const rows = this.layers[layerIndex].rows as Tensor;
    const pairs = (slots ? aten.indexSelect(rows, 0, slots) : rows).view(-1, 2, kvHeadCount, headDim);
    return [pairs.select(1, 0), pairs.select(1, 1)];
  }

  /** `slots` are i64. */
  write(layerIndex: number, slots: Tensor, key: Tensor, value: Tensor): void {
    const [keys, values] = this.read(layerIndex);
    aten.indexCopyInto(keys, 0, slots, key);
    aten.indexCopyInto(values, 0, slots, value);
  }

  /** Every source is read before any target is written, so they may overlap. */
  copy(sourceSlots: readonly number[], targetSlots: readonly number[]): void {
    if (sourceSlots.length === 0) return;
    withScope(() => {
      const [sources, targets] = [sourceSlots, targetSlots].map((slots) =>
        uploadIndices(this.model.device, slots, "i64"),
      );
      for (const { rows } of this.layers) {
        if (rows) withScope(() => aten.indexCopyInto(rows, 0, targets, aten.indexSelect(rows, 0, sources)));
      }
    });
  }

  free(): void {
    for (const layer of this.layers) {
      layer.owner.free();
      layer.rows = undefined;
    }
    this.slotCount = 0;
  }
}
