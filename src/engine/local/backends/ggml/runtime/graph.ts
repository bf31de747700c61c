// Builds a graph of ggml ops (always named `g`) and runs it, in stages if the host must read or write in between. Only
// roots and their dependencies are computed, in the order of `addRoot`. Each node is freed after its last use.
import { range } from "../../../../../util/numbers.ts";
import { type DataType, type Op, type Pointer, TYPE_IDS } from "./binding.ts";
import type { Device } from "./device.ts";
import { countElements, type Tensor } from "./tensor.ts";

type InputData = Float32Array | Int32Array;

export interface GraphStage {
  roots: Tensor[];
  onComplete?: () => void;
  graph?: Pointer;
}

export class Graph {
  readonly device: Device;
  private readonly threadCount?: number;
  /** Whether the graph applies each weight to only a few tokens. */
  private readonly isMemoryBound: boolean;
  private readonly stages: GraphStage[] = [{ roots: [] }];
  private readonly inputs = new Map<Tensor, InputData | undefined>();
  private readonly emptyTensors = new Set<Tensor>();
  private readonly outputs: Tensor[] = [];
  private readonly memoizedTensors = new Map<string, Tensor>();
  private isAllocated = false;
  private isBackward = false;

  /** Call it inside `device.withLock`. It replaces the device's current graph. */
  constructor(device: Device, threadCount?: number, isMemoryBound = false) {
    this.device = device;
    this.threadCount = threadCount;
    this.isMemoryBound = isMemoryBound;
    device.context.reset();
    device.currentGraph = this;
  }

  get isCurrent(): boolean {
    return this.device.currentGraph === this;
  }

  op(name: Op, ...args: (Tensor | number | undefined)[]): Tensor {
    return this.device.context.op(name, args);
  }

  /** Returns `preferred`, or an equivalent built from other ops if the device does not support it. */
  withFallback(preferred: Tensor, buildFallback: () => Tensor): Tensor {
    return this.device.supportsOp(preferred.pointer) ? preferred : buildFallback();
  }

  /** Marks the ops that `build` adds as gradient computation, whose operands can underflow f16. */
  buildBackward<T>(build: () => T): T {
    const wasBackward = this.isBackward;
    this.isBackward = true;
    const result = build();
    this.isBackward = wasBackward;
    return result;
  }

  memoize(key: string, build: () => Tensor): Tensor {
    return this.memoizedTensors.getOrInsertComputed(key, build);
  }

  /** If `data` is omitted, write the tensor with `setInput`. */
  input(type: "f32" | "i32", shape: readonly number[], data?: InputData): Tensor {
    const tensor = this.device.context.tensor(type, shape);
    this.inputs.set(tensor, data);
    return tensor;
  }

  indices(values: ArrayLike<number>): Tensor {
    return this.input("i32", [values.length], Int32Array.from(values));
  }

  /** The i32 indices 0 to `length` − 1. */
  arange(length: number): Tensor {
    return this.memoize(`arange ${length}`, () => this.indices(range(length)));
  }

  full(value: number, shape: readonly number[]): Tensor {
    const length = shape.reduce((product, size) => product * size);
    return this.memoize(`${value} ${shape}`, () => this.input("f32", shape, new Float32Array(length).fill(value)));
  }

  /** Unlike an input, the result is not allocated until its first use. */
  zeros([a, b = 1, c = 1, d = 1]: readonly number[]): Tensor {
    return this.op("repeat_4d", this.full(0, [a]), a, b, c, d);
  }

  /** An uninitialized tensor to write through views. It is allocated when the first view is computed. */
  empty(type: DataType, shape: readonly number[]): Tensor {
    const tensor = this.device.context.tensor(type, shape);
    this.emptyTensors.add(tensor);
    return tensor;
  }

  /** Schedules `tensor` at this point in the graph, rather than just before its first use. */
  addRoot(tensor: Tensor): Tensor {
    this.stages[this.stages.length - 1].roots.push(tensor);
    return tensor;
  }

  /** Adds `tensor` as a root whose memory stays allocated, so that the host can read it. */
  addOutput(tensor: Tensor): Tensor {
    this.outputs.push(tensor);
    return this.addRoot(tensor);
  }

  /** `onComplete` runs on the host after the stage, and may read outputs and set inputs. */
  endStage(onComplete?: () => void): GraphStage {
    const stage = this.stages[this.stages.length - 1];
    stage.onComplete = onComplete;
    this.stages.push({ roots: [] });
    return stage;
  }

  setInput(input: Tensor, data: InputData): void {
    this.allocate();
    if (data.length !== countElements(input)) throw new RangeError(`Got ${data.length} values for [${input.shape}]`);
    this.device.write(input, data);
  }

  async run(signal?: AbortSignal): Promise<void> {
    for (const stage of this.stages) {
      signal?.throwIfAborted();
      await this.runStage(stage);
    }
  }

  async runStage(stage: GraphStage): Promise<void> {
    this.allocate();
    if (stage.graph) await this.device.compute(stage.graph, this.threadCount, this.isMemoryBound);
    stage.onComplete?.();
  }

  /** Plans memory over all stages together, then creates one ggml graph per stage. */
  private allocate(): void {
    if (this.isAllocated) return;
    const { device } = this;
    const { ggml, context } = device;
    const fullGraph = ggml.new_graph_custom(context.pointer, context.tensorCount * 2 + 64, false);
    const stageEnds = this.stages.map(({ roots }) => {
      for (const root of roots) ggml.build_forward_expand(fullGraph, root.pointer);
      return ggml.graph_n_nodes(fullGraph) as number;
    });
    const nodes: Tensor[] = [];
    this.stages.forEach((stage, index) => {
      const start = stageEnds[index - 1] ?? 0;
      const end = stageEnds[index];
      if (start === end) return;
      stage.graph = ggml.new_graph_custom(context.pointer, end - start, false);
      for (let i = start; i < end; i++) {
        const pointer = ggml.graph_node(fullGraph, i);
        // ggml also lists trained parameters as nodes.
        const node = context.findTensor(pointer);
        if (!node) continue;
        if (!device.supportsOp(pointer))
          throw new Error(`${device.description} does not support ${ggml.op_desc(pointer)}`);
        ggml.graph_add_node(stage.graph, pointer);
        if (node.base && this.emptyTensors.delete(node.base)) nodes.push(node.base);
        nodes.push(node);
      }
    });
    device.workspace.allocate([...this.inputs.keys()], nodes, this.outputs);
    this.isAllocated = true;
    for (const [input, data] of this.inputs) if (data) this.setInput(input, data);
  }

  // Views share their source's memory. Their bounds are checked here, because ggml would abort the process.

  reshape(tensor: Tensor, [a, b = 1, c = 1, d = 1]: readonly number[]): Tensor {
    if (a * b * c * d !== countElements(tensor))
      throw new RangeError(`Cannot reshape [${tensor.shape}] to [${[a, b, c, d]}]`);
    return this.op("reshape_4d", tensor, a, b, c, d);
  }

  /** `strides` are those of axes 1 to 3, in bytes like `offset`. */
  view(tensor: Tensor, [a, b = 1, c = 1, d = 1]: readonly number[], strides: readonly number[], offset = 0): Tensor {
    const [stride1, stride2 = stride1 * b, stride3 = stride2 * c] = strides;
    return this.op("view_4d", tensor, a, b, c, d, stride1, stride2, stride3, offset);
  }

  slice(tensor: Tensor, axis: number, start: number, length: number): Tensor {
    const { shape, strides } = tensor;
    if (start + length > shape[axis])
      throw new RangeError(`Slice ${start}+${length} exceeds axis ${axis} of [${shape}]`);
    if (length === shape[axis]) return tensor;
    return this.view(tensor, shape.with(axis, length), strides.slice(1), start * strides[axis]);
  }

  /** Axis i of `tensor` becomes axis `targetAxes[i]`. */
  permute(tensor: Tensor, targetAxes: readonly [number, number, number]): Tensor {
    return this.op("permute", tensor, ...targetAxes, 3);
  }

  transpose(tensor: Tensor): Tensor {
    return this.permute(tensor, [1, 0, 2]);
  }

  /** A contiguous copy. */
  copy(tensor: Tensor, type: DataType = tensor.type): Tensor {
    if (type === tensor.type) return this.op("cont", tensor);
    if (!this.canConvertByRows(tensor, type)) return this.op("cast", tensor, TYPE_IDS[type]);
    if (type === "f32") {
      const rowCount = countElements(tensor) / tensor.shape[0];
      const matrix = this.reshape(tensor, [tensor.shape[0], rowCount]);
      return this.reshape(this.gatherRows(matrix, this.arange(rowCount)), tensor.shape);
    }
    return this.copyInto(this.empty(type, tensor.shape), tensor);
  }

  /** `source` is f32, or of the target's type. On the CPU, ggml is slow to cast into a slice. */
  copyInto(target: Tensor, source: Tensor): Tensor {
    const isSliceCast = this.device.kind === "cpu" && source.type !== target.type && hasGaps(target);
    if (!isSliceCast && !this.canConvertByRows(source, target.type)) return this.op("cpy", source, target);
    return this.op("set_rows", target, source, this.arange(source.shape[1]));
  }

  /** On the CPU, ggml's f16 cast is scalar. `get_rows` and `set_rows` convert up to 10 times as fast. */
  private canConvertByRows(tensor: Tensor, type: DataType): boolean {
    if (this.device.kind !== "cpu") return false;
    if (tensor.type === "f32") return type === "f16" && tensor.strides[0] === 4;
    return tensor.type === "f16" && type === "f32" && tensor.strides[0] === 2 && !hasGaps(tensor);
  }

  cast(tensor: Tensor, type: DataType): Tensor {
    return type === tensor.type ? tensor : this.copy(tensor, type);
  }

  /** The result is f32. */
  gatherRows(matrix: Tensor, indices: Tensor): Tensor {
    return this.op("get_rows", matrix, indices);
  }

  /** Adds contiguous `part` into `total` in place, at `start` along one axis. */
  addAt(total: Tensor, part: Tensor, axis = 0, start = 0): Tensor {
    return this.addRoot(this.op("acc_inplace", total, part, ...total.strides.slice(1), start * total.strides[axis]));
  }

  // Elementwise ops broadcast the second operand to the shape of the first.

  add(a: Tensor, b: Tensor): Tensor {
    return this.op("add", a, b);
  }

  multiply(a: Tensor, b: Tensor): Tensor {
    return this.op("mul", a, b);
  }

  scale(tensor: Tensor, factor: number, offset = 0): Tensor {
    return factor === 1 && offset === 0 ? tensor : this.op("scale_bias", tensor, factor, offset);
  }

  softmax(tensor: Tensor, mask?: Tensor, scale = 1): Tensor {
    return this.op("soft_max_ext", tensor, mask, scale, 0);
  }

  /** a [k, m] and b [k, n] give [m, n]. Both are contiguous along k. */
  matmul(a: Tensor, b: Tensor): Tensor {
    if (a.shape[0] !== b.shape[0]) throw new RangeError(`Cannot matmul [${a.shape}] and [${b.shape}]: axis 0 differs`);
    // Vulkan's kernels assume that the matrices of a batch are contiguous, and ignore their strides.
    const makeContiguous = (x: Tensor): Tensor => (this.device.kind === "vulkan" && hasGaps(x) ? this.copy(x) : x);
    const needsBf16Range = this.isBackward && this.device.roundsOperandsToF16 && this.device.halfType === "bf16";
    // The first operand's type selects the kernel, and bf16 has the range of f32.
    const castsToBf16 = needsBf16Range && (a.type === "f32" || a.type === "f16");
    const firstOperand = castsToBf16 ? this.copy(this.cast(a, "f32"), "bf16") : makeContiguous(a);
    const result = this.op("mul_mat", firstOperand, makeContiguous(b));
    const GGML_PREC_F32 = 10;
    if (this.device.kind !== "cpu") this.device.ggml.mul_mat_set_prec(result.pointer, GGML_PREC_F32);
    return result;
  }
}

/** Whether a view has gaps between its rows or matrices. Views of quantized weights never do. */
function hasGaps({ type, shape, strides }: Tensor): boolean {
  return !type.startsWith("q") && [1, 2, 3].some((axis) => strides[axis] !== strides[axis - 1] * shape[axis - 1]);
}
