// The engine's model types, extended with this back end's state.
import type { AdaptedModel, Adapter, Model } from "../../backend.ts";
import type { Device } from "./runtime/device.ts";
import type { DeviceTensorStore } from "./runtime/store.ts";
import type { GgmlStore } from "./store.ts";
import type { TransposedWeightCache } from "./transposed-weights.ts";

export interface GgmlModel extends Model {
  device: Device;
  weights: GgmlStore;
  /** 1 for a model so small that thread synchronization would dominate. */
  threadCount?: number;
}

export interface GgmlAdaptedModel extends AdaptedModel {
  model: GgmlModel;
  adapter?: Adapter & { tensors: GgmlStore };
  /** Weights with the adapter merged in. They replace both the base weight and its LoRA matrices. */
  mergedWeights?: DeviceTensorStore;
  /** Set if the memory plan allows training to cache transposed frozen weights. */
  transposedWeights?: TransposedWeightCache;
}
