import type { DataType, Pointer } from "./binding.ts";
import type { Device } from "./device.ts";
import { Context, type Tensor } from "./tensor.ts";

interface GgmlTensorSpec {
  name: string;
  type: DataType;
  shape: readonly number[];
}

/** Named tensors that persist on the device: weights, gradients, optimizer state or a cache. */
export class DeviceTensorStore {
  protected readonly device: Device;
  private readonly tensorsByName = new Map<string, Tensor>();
  private readonly context: Context;
  private buffer: Pointer;

  constructor(device: Device, specs: readonly GgmlTensorSpec[], { zeroed = true } = {}) {
    this.device = device;
    this.context = new Context(device.ggml, specs.length);
    for (const { name, type, shape } of specs) this.tensorsByName.set(name, this.context.tensor(type, shape));
    this.buffer = device.ggml.backend_alloc_ctx_tensors(this.context.pointer, device.backend);
    if (!this.buffer) {
      this.context.free();
      throw device.createOutOfMemoryError();
    }
    device.adviseHugePages(this.buffer);
    if (zeroed) this.clear();
  }

  get tensors(): ReadonlyMap<string, Tensor> {
    this.assertOpen();
    return this.tensorsByName;
  }

  get(name: string): Tensor {
    const tensor = this.tensors.get(name);
    if (!tensor) throw new Error(`The store has no tensor named ${name}`);
    return tensor;
  }

  clear(): void {
    if (this.buffer) this.device.ggml.backend_buffer_clear(this.buffer, 0);
  }

  free(): void {
    if (!this.buffer) return;
    this.device.invalidateGraphs();
    this.device.ggml.backend_buffer_free(this.buffer);
    this.context.free();
    this.buffer = 0;
  }

  protected assertOpen(): void {
    if (!this.buffer) throw new Error("The model is closed");
  }
}
