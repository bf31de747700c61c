import type { Weights } from "../../../../model/safetensors/tensors.ts";
import type { TensorSpec, TensorStore } from "../../backend.ts";
import type { Device } from "./runtime/device.ts";
import { Graph } from "./runtime/graph.ts";
import { DeviceTensorStore } from "./runtime/store.ts";
import { uploadTensor } from "./upload.ts";

/** Adapts a `DeviceTensorStore`, whose shapes are innermost first, to the engine's row-major `TensorStore`. */
export class GgmlStore extends DeviceTensorStore implements TensorStore {
  private readonly threadCount?: number;
  private readonly specsByName: ReadonlyMap<string, TensorSpec>;

  constructor(device: Device, specs: readonly TensorSpec[], threadCount?: number) {
    super(
      device,
      specs.map((spec) => ({ ...spec, shape: spec.shape.toReversed() })),
    );
    this.threadCount = threadCount;
    this.specsByName = new Map(specs.map((spec) => [spec.name, spec]));
  }

  get specs(): ReadonlyMap<string, TensorSpec> {
    this.assertOpen();
    return this.specsByName;
  }

  load(name: string, file: Weights, storedName: string, rowCount: number): Promise<void> {
    return uploadTensor(this.device, file, storedName, this.get(name), rowCount);
  }

  writeRows(name: string, firstRow: number, values: Float32Array): void {
    const tensor = this.get(name);
    this.device.write(tensor, values, firstRow * tensor.strides[1]);
  }

  read(name: string): Float32Array {
    return this.device.read(this.get(name));
  }

  async readRows(name: string, rowIndices: readonly number[]): Promise<Float32Array> {
    const g = new Graph(this.device, this.threadCount);
    const rows = g.addOutput(g.gatherRows(this.get(name), g.indices(rowIndices)));
    await g.run();
    return this.device.read(rows);
  }

  async copyFrom(source: GgmlStore): Promise<void> {
    const g = new Graph(this.device, this.threadCount);
    for (const [name, tensor] of source.tensors) g.addRoot(g.copyInto(this.get(name), tensor));
    await g.run();
  }
}
