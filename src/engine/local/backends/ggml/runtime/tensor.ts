import { UnsupportedError } from "../../../../../util/errors.ts";
import { koffi } from "../../ffi.ts";
import type { AllocationRequest } from "./allocator.ts";
import { type DataType, type Ggml, type Op, type Pointer, TYPE_IDS } from "./binding.ts";

/** Shapes are in ggml's order, innermost first: a matrix of n rows with d values each is [d, n]. */
export interface Tensor {
  readonly pointer: Pointer;
  readonly type: DataType;
  readonly shape: readonly [number, number, number, number];
  /** In bytes. */
  readonly strides: readonly [number, number, number, number];
  /** The op that produced this tensor, and its inputs. */
  readonly op: Op;
  readonly sources: readonly Tensor[];
  /** A view has no memory of its own. */
  readonly isView: boolean;
  /** The tensor that a view aliases, if that is in the same context. */
  readonly base: Tensor | undefined;
  /** Set when the graph's memory is planned. */
  allocationRequest: AllocationRequest | undefined;
}

export function countElements({ shape }: Tensor): number {
  return shape[0] * shape[1] * shape[2] * shape[3];
}

const TYPE_NAMES: Record<number, DataType> = Object.fromEntries(
  Object.entries(TYPE_IDS).map(([name, id]) => [id, name as DataType]),
);

/** The minimum distance in bytes between two `ggml_tensor` structs of a context. */
const TENSOR_SPACING = 368;

/** Context memory per tensor: its struct, its object header and its entries in graphs. */
const BYTES_PER_TENSOR = 640;

/** Wraps a `ggml_context`, which holds tensor metadata but no data. Its pages are touched only as it fills. */
export class Context {
  private readonly ggml: Ggml;
  private readonly capacity: number;
  readonly pointer: Pointer;
  private readonly start: Pointer;
  private readonly words: Uint32Array;
  private tensors: Tensor[] = [];
  tensorCount = 0;

  constructor(ggml: Ggml, capacity: number) {
    this.ggml = ggml;
    this.capacity = capacity;
    const size = (capacity + 64) * BYTES_PER_TENSOR;
    this.pointer = ggml.init({ size, memory: 0, noAlloc: true });
    this.start = ggml.get_mem_buffer(this.pointer);
    this.words = new Uint32Array(koffi.view(BigInt(this.start), size));
  }

  /** Arguments are in C's order. This runs for every node of every graph, so it allocates little. */
  op(op: Op, args: readonly (Tensor | number | undefined)[]): Tensor {
    if (++this.tensorCount > this.capacity) throw new Error(`The graph exceeds the limit of ${this.capacity} tensors`);
    const values = [this.pointer];
    const sources: Tensor[] = [];
    for (const arg of args) {
      if (typeof arg === "object") sources.push(arg);
      values.push(typeof arg === "object" ? arg.pointer : (arg ?? 0));
    }
    const pointer: Pointer = this.ggml[op](...values);
    // struct ggml_tensor: the type at byte 0, four 64-bit sizes from 16, four strides from 48, view_src at 232.
    const wordIndex = ((pointer - this.start) / 4) | 0;
    const viewSource = this.readUint64(wordIndex + 58);
    const tensor: Tensor = {
      pointer,
      type: TYPE_NAMES[this.words[wordIndex]],
      shape: [
        this.readUint64(wordIndex + 4),
        this.readUint64(wordIndex + 6),
        this.readUint64(wordIndex + 8),
        this.readUint64(wordIndex + 10),
      ],
      strides: [
        this.readUint64(wordIndex + 12),
        this.readUint64(wordIndex + 14),
        this.readUint64(wordIndex + 16),
        this.readUint64(wordIndex + 18),
      ],
      op,
      sources,
      isView: viewSource !== 0,
      base: viewSource === 0 ? undefined : this.findTensor(viewSource),
      allocationRequest: undefined,
    };
    this.tensors[this.getTensorIndex(pointer)] = tensor;
    return tensor;
  }

  tensor(type: DataType, [a, b = 1, c = 1, d = 1]: readonly number[]): Tensor {
    return this.op("new_tensor_4d", [TYPE_IDS[type], a, b, c, d]);
  }

  /** Undefined for a tensor of another context. */
  findTensor(pointer: Pointer): Tensor | undefined {
    const index = this.getTensorIndex(pointer);
    return index >= 0 && index < this.tensors.length ? this.tensors[index] : undefined;
  }

  private getTensorIndex(pointer: Pointer): number {
    return Math.floor((pointer - this.start) / TENSOR_SPACING);
  }

  private readUint64(word: number): number {
    const high = this.words[word + 1];
    return high === 0 ? this.words[word] : this.words[word] + high * 2 ** 32;
  }

  reset(): void {
    this.ggml.reset(this.pointer);
    this.tensors = [];
    this.tensorCount = 0;
  }

  free(): void {
    this.ggml.free(this.pointer);
  }
}

/** Verifies the offsets in `struct ggml_tensor` that `Context.op` hard-codes, by reading back a known view. */
export function assertTensorLayout(ggml: Ggml): void {
  const context = new Context(ggml, 2);
  const tensor = context.tensor("f16", [2, 3, 5, 8]);
  const view = context.op("view_4d", [tensor, 2, 3, 5, 7, 4, 12, 60, 0]);
  context.free();
  const isLinked = view.base === tensor && !tensor.isView && view.pointer - tensor.pointer >= TENSOR_SPACING;
  const actual = `type ${view.type}, shape ${view.shape}, strides ${view.strides}, view_src ${isLinked}`;
  const expected = "type f16, shape 2,3,5,7, strides 2,4,12,60, view_src true";
  if (actual !== expected) {
    throw new UnsupportedError(`This ggml build has another ggml_tensor layout: expected ${expected}; read ${actual}`);
  }
}
