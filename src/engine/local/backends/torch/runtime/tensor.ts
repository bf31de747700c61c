// A tensor is a strided view of a reference-counted allocation. Views exist only in TypeScript and cost no call.
import { bindChecked, callForValue, type DeviceKind, Int64Buffer } from "./library.ts";

export interface TorchDevice {
  kind: DeviceKind;
  /** −1 for the CPU. */
  index: number;
  /** 0 for the CPU. */
  computeCapability: number;
}

export const CPU: TorchDevice = { kind: "cpu", index: -1, computeCapability: 0 };

export type DataType = "i8" | "i32" | "i64" | "f16" | "f32" | "f64" | "bool" | "bf16";

const deleteTensor = bindChecked("cpu", "aoti_torch_delete_tensor_object", "uintptr_t");
const reinterpret = bindChecked("cpu", "aoti_torch__reinterpret_tensor", "uintptr_t int64_t void* void* int64_t void*");
const sizeBuffer = new Int64Buffer(8);
const strideBuffer = new Int64Buffer(8);

export function deleteHandle(handle: number): void {
  deleteTensor(handle);
}

/** Owns one libtorch tensor handle. */
export class Allocation {
  handle: number;
  /** Those not yet freed, in the whole process. */
  static liveCount = 0;
  private referenceCount = 0;

  constructor(handle: number) {
    this.handle = handle;
    Allocation.liveCount++;
  }

  retain(): void {
    this.referenceCount++;
  }

  release(): void {
    if (--this.referenceCount > 0) return;
    deleteHandle(this.handle);
    this.handle = 0;
    Allocation.liveCount--;
  }
}

export function countElements(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

export function getContiguousStrides(shape: readonly number[]): number[] {
  const strides = new Array<number>(shape.length);
  for (let axis = shape.length - 1, stride = 1; axis >= 0; stride *= shape[axis--]) strides[axis] = stride;
  return strides;
}

/** Shapes are row-major. Strides and offsets count elements. */
export class Tensor {
  readonly allocation: Allocation;
  readonly device: TorchDevice;
  readonly dtype: DataType;
  readonly shape: readonly number[];
  readonly strides: readonly number[];
  readonly offset: number;

  constructor(
    allocation: Allocation,
    device: TorchDevice,
    dtype: DataType,
    shape: readonly number[],
    strides: readonly number[],
    offset = 0,
  ) {
    this.allocation = allocation;
    this.device = device;
    this.dtype = dtype;
    this.shape = shape;
    this.strides = strides;
    this.offset = offset;
  }

  /** A new libtorch handle, which the caller deletes or hands to the dispatcher. */
  createHandle(): number {
    const { allocation, shape, strides, offset } = this;
    if (allocation.handle === 0) throw new Error(`A tensor of shape [${shape}] was used after its scope ended`);
    return callForValue(
      reinterpret,
      allocation.handle,
      shape.length,
      sizeBuffer.fill(shape),
      strideBuffer.fill(strides),
      offset,
    );
  }

  get isContiguous(): boolean {
    const expected = getContiguousStrides(this.shape);
    return this.shape.every((size, axis) => size === 1 || this.strides[axis] === expected[axis]);
  }

  /** Any view, from `offset` elements into this one. Its bounds are not checked. */
  asStrided(shape: readonly number[], strides: readonly number[], offset = 0): Tensor {
    return new Tensor(this.allocation, this.device, this.dtype, shape, strides, this.offset + offset);
  }

  /** The same elements in another shape, in which one size may be −1. The tensor must be contiguous. */
  view(...sizes: number[]): Tensor {
    const elementCount = countElements(this.shape);
    const shape = sizes.map((size) => (size < 0 ? -elementCount / countElements(sizes) : size));
    if (!this.isContiguous || countElements(shape) !== elementCount || !shape.every(Number.isInteger)) {
      throw new RangeError(`Shape [${this.shape}] with strides [${this.strides}] cannot be viewed as [${sizes}]`);
    }
    return this.asStrided(shape, getContiguousStrides(shape));
  }

  /** Splits one axis in two, of which the second has `innerSize`. */
  unflatten(axis: number, innerSize: number): Tensor {
    const { shape, strides } = this;
    return this.asStrided(
      shape.toSpliced(axis, 1, shape[axis] / innerSize, innerSize),
      strides.toSpliced(axis, 0, strides[axis] * innerSize),
    );
  }

  narrow(axis: number, start: number, length: number): Tensor {
    if (!(start >= 0 && length >= 0 && start + length <= this.shape[axis])) {
      throw new RangeError(`${length} elements from ${start} exceed axis ${axis} of [${this.shape}]`);
    }
    return this.asStrided(this.shape.with(axis, length), this.strides, start * this.strides[axis]);
  }

  /** One index of an axis, without that axis. */
  select(axis: number, index: number): Tensor {
    return this.narrow(axis, index, 1).asStrided(this.shape.toSpliced(axis, 1), this.strides.toSpliced(axis, 1));
  }

  permute(...axes: number[]): Tensor {
    return this.asStrided(
      axes.map((axis) => this.shape[axis]),
      axes.map((axis) => this.strides[axis]),
    );
  }

  /** Swaps the last two axes. */
  transpose(): Tensor {
    const swap = (values: readonly number[]): number[] => [...values.slice(0, -2), ...values.slice(-2).reverse()];
    return this.asStrided(swap(this.shape), swap(this.strides));
  }

  /** Repeats an axis of size 1. */
  expand(axis: number, size: number): Tensor {
    return this.asStrided(this.shape.with(axis, size), this.strides.with(axis, 0));
  }
}
