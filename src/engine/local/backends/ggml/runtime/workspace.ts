// The buffers that hold the current graph's tensors. They are reused across graphs, and grow on demand.
import { roundUp } from "../../../../../util/numbers.ts";
import { type AllocationRequest, planAllocations } from "./allocator.ts";
import type { Ggml, Op, Pointer } from "./binding.ts";
import type { Tensor } from "./tensor.ts";

/** Ops whose output may overwrite their first source. */
const IN_PLACE_OPS = new Set<Op>([
  "add",
  "sub",
  "mul",
  "div",
  "scale_bias",
  "sqr",
  "sqrt",
  "silu",
  "rms_norm",
  "soft_max_ext",
]);
/** The minimum alignment. With less, AVX-512 loads would straddle cache lines, and threads would share them. */
const CACHE_LINE_BYTES = 64;

interface WorkspaceDevice {
  ggml: Ggml;
  backend: Pointer;
  createOutOfMemoryError(): Error;
  adviseHugePages(buffer: Pointer): void;
}

export class Workspace {
  private readonly device: WorkspaceDevice;
  private buffers: { pointer: Pointer; base: Pointer; size: number }[] = [];
  private readonly bufferType: Pointer;

  constructor(device: WorkspaceDevice) {
    this.device = device;
    this.bufferType = device.ggml.backend_get_default_buffer_type(device.backend);
  }

  /** `nodes` are in execution order. `inputs` and `outputs` stay allocated until the graph ends. */
  allocate(inputs: readonly Tensor[], nodes: readonly Tensor[], outputs: readonly Tensor[]): void {
    const { ggml } = this.device;
    const tensors = [...inputs, ...nodes];
    const requests: AllocationRequest[] = [];
    tensors.forEach((tensor, index) => {
      const { op, sources } = tensor;
      if (!tensor.isView) {
        const bytes = ggml.backend_buft_get_alloc_size(this.bufferType, tensor.pointer);
        const source =
          IN_PLACE_OPS.has(op) && hasSameLayout(sources[0], tensor) ? getAllocationRequest(sources[0]) : undefined;
        const canOverwrite = source?.bytes === bytes && !(sources[1] && getAllocationRequest(sources[1]) === source);
        const overwrites = canOverwrite ? source : undefined;
        tensor.allocationRequest = { bytes, firstUse: index, lastUse: index, overwrites };
        requests.push(tensor.allocationRequest);
      }
      for (const input of sources) extendLifetime(getAllocationRequest(input), index);
    });
    for (const tensor of [...inputs, ...outputs]) extendLifetime(getAllocationRequest(tensor), tensors.length);

    const alignment = Math.max(CACHE_LINE_BYTES, ggml.backend_buft_get_alignment(this.bufferType));
    const maxBufferBytes = Math.min(Number(ggml.backend_buft_get_max_size(this.bufferType)), 2 ** 48);
    const { allocations, bufferSizes } = planAllocations(requests, alignment, maxBufferBytes);
    for (const [index, size] of bufferSizes.entries()) this.reserveBuffer(index, size);
    let nextIndex = 0;
    for (const tensor of tensors) {
      if (tensor.isView) ggml.backend_view_init(tensor.pointer);
      else {
        const { bufferIndex, offset } = allocations[nextIndex++];
        const { pointer, base } = this.buffers[bufferIndex];
        ggml.backend_tensor_alloc(pointer, tensor.pointer, base + offset);
      }
    }
  }

  release(): void {
    for (const { pointer } of this.buffers.splice(0)) this.device.ggml.backend_buffer_free(pointer);
  }

  private reserveBuffer(index: number, requiredBytes: number): void {
    const { ggml } = this.device;
    const oldBuffer = this.buffers[index];
    if (oldBuffer?.size >= requiredBytes) return;
    if (oldBuffer) ggml.backend_buffer_free(oldBuffer.pointer);
    // Round up, so that a slightly larger graph does not cause a reallocation.
    const size = roundUp(requiredBytes, requiredBytes < 2 ** 24 ? 2 ** 20 : 2 ** 24);
    const pointer = ggml.backend_buft_alloc_buffer(this.bufferType, size);
    if (!pointer) {
      this.buffers.splice(index, 1);
      this.release();
      throw this.device.createOutOfMemoryError();
    }
    this.device.adviseHugePages(pointer);
    this.buffers[index] = { pointer, base: ggml.backend_buffer_get_base(pointer), size };
  }
}

/** Undefined for a weight, or a view of one. */
function getAllocationRequest(tensor: Tensor): AllocationRequest | undefined {
  return (tensor.base ?? tensor).allocationRequest;
}

function extendLifetime(request: AllocationRequest | undefined, lastUse: number): void {
  if (request) request.lastUse = lastUse;
}

function hasSameLayout(a: Tensor, b: Tensor): boolean {
  return (
    a.type === b.type && a.shape.every((size, axis) => size === b.shape[axis] && a.strides[axis] === b.strides[axis])
  );
}
