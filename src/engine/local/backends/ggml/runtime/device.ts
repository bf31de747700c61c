import { availableParallelism } from "node:os";
import pLimit from "p-limit";
import { roundUp } from "../../../../../util/numbers.ts";
import type { FloatType } from "../../../backend.ts";
import { ComputeBackend } from "./backend.ts";
import type { Ggml, Pointer } from "./binding.ts";
import { assertTensorLayout, Context, countElements, type Tensor } from "./tensor.ts";
import { Workspace } from "./workspace.ts";

export type DeviceKind = "cpu" | "metal" | "vulkan";

export interface DeviceInfo {
  kind: DeviceKind;
  description: string;
  handle: Pointer;
}

const KIND_BY_REGISTRY_NAME: Record<string, DeviceKind> = { CPU: "cpu", MTL: "metal", Vulkan: "vulkan" };

export function listDevices(ggml: Ggml): DeviceInfo[] {
  return Array.from({ length: ggml.backend_dev_count() }, (_, index) => ggml.backend_dev_get(index))
    .map((handle) => ({
      kind: KIND_BY_REGISTRY_NAME[ggml.backend_reg_name(ggml.backend_dev_backend_reg(handle))],
      description: ggml.backend_dev_description(handle).trim(),
      handle,
    }))
    .filter(({ kind }) => kind);
}

export interface DeviceOptions {
  threadCount?: number;
  /** Names of ggml ops to treat as unsupported, for testing the fallbacks. */
  disabledOps?: readonly string[];
}

/** Whether the partitions are balanced enough for `runPartitioned` to be faster than one graph. */
export function isBalancedSplit(partitionSizes: readonly number[], totalSize: number): boolean {
  return partitionSizes.every((size) => size <= 0.56 * totalSize);
}

const MAX_GRAPH_TENSORS = 1_000_000;
const MAX_PAGE_BYTES = 65536;
const MADV_HUGEPAGE = 14;

/** A CPU or GPU. It runs one graph at a time in a shared workspace; `runPartitioned` runs two on a CPU. */
export class Device {
  readonly ggml: Ggml;
  private readonly info: DeviceInfo;
  readonly kind: DeviceKind;
  readonly description: string;
  readonly threadCount: number;
  /** The compute type that gives the fastest matmul for 16-bit weights. */
  readonly halfType: FloatType;
  readonly backend: Pointer;
  readonly workspace: Workspace;
  /** The device mutex. Hold it while building or running a graph. */
  readonly withLock = pLimit(1);
  /** Holds the metadata of the current graph's tensors. */
  readonly context: Context;
  /** Whether a matmul flushes operands below about 1e-7 to zero, unless its first one is bf16. */
  roundsOperandsToF16?: boolean;
  /** The only graph that may run: building another invalidates it. */
  currentGraph?: object;
  private readonly disabledOps: readonly string[];
  private partitions?: Device[];
  private readonly defaultBackend: ComputeBackend;
  private readonly prefetchBackend?: ComputeBackend;

  constructor(ggml: Ggml, info: DeviceInfo, options: DeviceOptions = {}) {
    assertTensorLayout(ggml);
    this.ggml = ggml;
    this.info = info;
    this.kind = info.kind;
    this.description = info.description;
    this.threadCount = options.threadCount ?? availableParallelism();
    this.disabledOps = options.disabledOps ?? [];
    const isCpu = this.kind === "cpu";
    this.defaultBackend = new ComputeBackend(ggml, info.handle, isCpu ? this.threadCount : undefined);
    if (isCpu && ggml.prefetchCpu) this.prefetchBackend = new ComputeBackend(ggml, ggml.prefetchCpu, this.threadCount);
    this.backend = this.defaultBackend.pointer;
    if (!this.backend) throw new Error(`${this.description} could not be opened: ${ggml.lastMessage}`);
    this.context = new Context(ggml, MAX_GRAPH_TENSORS);
    this.workspace = new Workspace(this);
    this.halfType = this.selectHalfType();
  }

  supportsOp(node: Pointer): boolean {
    // The CPU implements every op.
    if (this.kind === "cpu" && this.disabledOps.length === 0) return true;
    return !this.disabledOps.includes(this.ggml.op_desc(node)) && this.ggml.backend_supports_op(this.backend, node);
  }

  /** GPU only. */
  getFreeBytes(): number {
    const free = new BigUint64Array(1);
    this.ggml.backend_dev_memory(this.info.handle, free, new BigUint64Array(1));
    return Number(free[0]);
  }

  write(tensor: Tensor, data: ArrayBufferView, byteOffset = 0): void {
    this.checkBounds(tensor, byteOffset + data.byteLength);
    if (data.byteLength > 0) this.ggml.backend_tensor_set(tensor.pointer, data, byteOffset, data.byteLength);
  }

  /** `tensor` must be contiguous f32. `count` and `start` are in elements. */
  read(tensor: Tensor, count = countElements(tensor), start = 0): Float32Array {
    const values = new Float32Array(count);
    this.checkBounds(tensor, (start + count) * 4);
    this.ggml.backend_tensor_get(tensor.pointer, values, start * 4, count * 4);
    return values;
  }

  get canPartition(): boolean {
    return this.kind === "cpu" && this.threadCount % 2 === 0;
  }

  /**
   * Calls `action` concurrently on two partitions of the CPU, each with half of the threads. Threads that share a graph
   * wait for each other and for graph construction, and lose another 25% if their cores share no cache. Call it inside
   * `withLock`.
   */
  async runPartitioned<T>(action: (partition: Device, index: number) => Promise<T>): Promise<T[]> {
    this.partitions ??= [0, 1].map(
      () => new Device(this.ggml, this.info, { threadCount: this.threadCount / 2, disabledOps: this.disabledOps }),
    );
    this.pauseThreadPools();
    this.releaseLocalWorkspace();
    const results = await Promise.allSettled(this.partitions.map(action));
    return results.map((result) => {
      if (result.status === "rejected") throw result.reason;
      return result.value;
    });
  }

  invalidateGraphs(): void {
    for (const device of [this, ...(this.partitions ?? [])]) device.currentGraph = undefined;
  }

  releaseWorkspace(): void {
    for (const device of [this, ...(this.partitions ?? [])]) device.releaseLocalWorkspace();
  }

  private releaseLocalWorkspace(): void {
    this.workspace.release();
    this.currentGraph = undefined;
  }

  /** Set `isMemoryBound` for a graph that applies each weight to only a few tokens. */
  async compute(graph: Pointer, threadCount = this.threadCount, isMemoryBound = false): Promise<void> {
    const activeBackend = (isMemoryBound && this.prefetchBackend) || this.defaultBackend;
    const idleBackend = activeBackend === this.defaultBackend ? this.prefetchBackend : this.defaultBackend;
    idleBackend?.pauseThreadPool();
    for (const partition of this.partitions ?? []) {
      partition.pauseThreadPools();
      partition.releaseLocalWorkspace();
    }
    const status = await activeBackend.compute(graph, threadCount);
    if (status !== 0)
      throw new Error(`${this.description} failed with ggml status ${status}: ${this.ggml.lastMessage}`);
  }

  createOutOfMemoryError(): Error {
    return new Error(`${this.description} is out of memory (${this.ggml.lastMessage}). Lower local.memory`);
  }

  /** Decoding reads all weights for every token, and huge pages reduce its TLB misses. */
  adviseHugePages(buffer: Pointer): void {
    if (this.kind !== "cpu" || process.platform !== "linux") return;
    const size = this.ggml.backend_buffer_get_size(buffer) - MAX_PAGE_BYTES;
    if (size < 4 << 20) return;
    const madvise = this.ggml.libraries[0].func("int madvise(uintptr_t, size_t, int)");
    madvise(roundUp(this.ggml.backend_buffer_get_base(buffer), MAX_PAGE_BYTES), size, MADV_HUGEPAGE);
  }

  private pauseThreadPools(): void {
    this.defaultBackend.pauseThreadPool();
    this.prefetchBackend?.pauseThreadPool();
  }

  /** ggml aborts the process on an out-of-bounds access. */
  private checkBounds({ shape, strides }: Tensor, end: number): void {
    if (end > shape[3] * strides[3]) throw new RangeError(`Byte offset ${end} exceeds a tensor of shape [${shape}]`);
  }

  private selectHalfType(): FloatType {
    if (this.kind !== "cpu") {
      const operands = [this.context.tensor("bf16", [32, 32]), this.context.tensor("f32", [32, 32])];
      return this.supportsOp(this.context.op("mul_mat", operands).pointer) ? "bf16" : "f16";
    }
    // ggml's fast ARM kernels for 16-bit types also accumulate in 16 bits.
    if (process.arch !== "x64") return "f32";
    return this.defaultBackend.hasFeature("AVX512_BF16") ? "bf16" : "f16";
  }
}
