// The engine's model types, narrowed to this back end's stores.
import type { AdaptedModel, Adapter, Model } from "../../backend.ts";
import type { TorchDevice } from "./runtime/tensor.ts";
import type { TorchStore } from "./store.ts";

export interface TorchModel extends Model {
  device: TorchDevice;
  weights: TorchStore;
}

export interface TorchAdaptedModel extends AdaptedModel {
  model: TorchModel;
  adapter?: Adapter & { tensors: TorchStore };
}
