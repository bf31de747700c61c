// Copies between JavaScript arrays and tensors. Each returns once the array may be reused.
import { copy, copyInto, withHandles } from "./aten.ts";
import { adoptHandle, DATA_TYPE_CODES, DEVICE_TYPE_CODES } from "./dispatcher.ts";
import { bindChecked, callForValue, Int64Buffer } from "./library.ts";
import { withScope } from "./scope.ts";
import { CPU, countElements, type DataType, type Tensor, type TorchDevice } from "./tensor.ts";

export const BYTES_PER_ELEMENT = { i8: 1, bool: 1, f16: 2, bf16: 2, i32: 4, f32: 4, i64: 8, f64: 8 };

const createFromBlob = bindChecked(
  "cpu",
  "aoti_torch_create_tensor_from_blob",
  "void* int64_t void* void* int64_t int int int void*",
);
const getDataPointer = bindChecked("cpu", "aoti_torch_get_data_ptr", "uintptr_t void*");
const sizeBuffer = new Int64Buffer(1);
const strideBuffer = new Int64Buffer(1);

/** Calls `use` with a vector that shares the memory of `array`. */
export function withHostTensor<T>(array: ArrayBufferView, dtype: DataType, use: (vector: Tensor) => T): T {
  return withScope(() => {
    // Reading `buffer` moves a small typed array off V8's heap, where its address could change.
    const bytes = new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
    const layout = [1, sizeBuffer.fill([bytes.length / BYTES_PER_ELEMENT[dtype]]), strideBuffer.fill([1]), 0];
    const handle = callForValue(
      createFromBlob,
      bytes,
      ...layout,
      DATA_TYPE_CODES[dtype],
      DEVICE_TYPE_CODES.cpu,
      CPU.index,
    );
    const result = use(adoptHandle(handle, CPU));
    // This later use keeps the array from being collected while libtorch reads it.
    if (array.byteLength !== bytes.byteLength) throw new Error("An array was detached while libtorch used it");
    return result;
  });
}

type HostArray = Int32Array | Float32Array | Float64Array;

function getDataType(array: HostArray): DataType {
  return array instanceof Int32Array ? "i32" : array instanceof Float32Array ? "f32" : "f64";
}

/** A new vector, by default of the array's own type. */
export function upload(device: TorchDevice, array: HostArray, dtype = getDataType(array)): Tensor {
  return withHostTensor(array, getDataType(array), (vector) => copy(vector, dtype, device));
}

export function uploadIndices(device: TorchDevice, indices: ArrayLike<number>, dtype: "i32" | "i64" = "i32"): Tensor {
  return upload(device, new Int32Array(indices), dtype);
}

export function uploadInto(target: Tensor, array: HostArray): void {
  withHostTensor(array, getDataType(array), (vector) => copyInto(target, vector.view(...target.shape)));
}

/** Waits for the device. */
export function downloadInto<T extends HostArray>(array: T, source: Tensor): T {
  withHostTensor(array, getDataType(array), (vector) => copyInto(vector.view(...source.shape), source));
  return array;
}

export function download(source: Tensor): Float32Array {
  return downloadInto(new Float32Array(countElements(source.shape)), source);
}

/** One array for each row of a matrix. */
export function downloadRows(matrix: Tensor): Float32Array[] {
  const [values, [rowCount, columnCount]] = [download(matrix), matrix.shape];
  return Array.from({ length: rowCount }, (_, row) => values.slice(row * columnCount, (row + 1) * columnCount));
}

/** Of the first element. */
export function getAddress(tensor: Tensor): number {
  return withHandles([tensor], ([handle]) => callForValue(getDataPointer, handle));
}
