// The few things that libtorch's ABI does not offer, from the CUDA runtime and cuBLAS that it has loaded.
import { promisify } from "node:util";
import { empty } from "./aten.ts";
import {
  bindChecked,
  bindFunction,
  type CheckedFunction,
  callForValue,
  getLibrary,
  Int64Buffer,
  LibtorchError,
  withoutErrorLog,
} from "./library.ts";
import { withScope } from "./scope.ts";
import { countElements, type Tensor, type TorchDevice } from "./tensor.ts";
import { BYTES_PER_ELEMENT, getAddress } from "./transfer.ts";

const getErrorString = bindFunction<string>("cuda", "cudaGetErrorString", "int", "str");
export const clearLastError = bindFunction("cuda", "cudaGetLastError", "");

/** Binds a function of the CUDA runtime. */
export function bindCuda(name: string, parameters: string): CheckedFunction {
  const call = bindFunction("cuda", name, parameters);
  return (...args) => {
    const code = call(...args);
    if (code === 0) return;
    // Otherwise libtorch would report this error again after its next kernel.
    clearLastError();
    throw new LibtorchError(`${name} failed: ${getErrorString(code)}`);
  };
}

const setDevice = bindCuda("cudaSetDevice", "int");
const synchronizeDevice = bindCuda("cudaDeviceSynchronize", "");
const getMemoryInfo = bindCuda("cudaMemGetInfo", "void* void*");
const unregisterHostMemory = bindCuda("cudaHostUnregister", "uintptr_t");

/** ATen's operators select the device of their arguments. Direct calls of CUDA have to do so first. */
export function selectDevice({ index }: TorchDevice): void {
  setDevice(index);
}

export function synchronize(device: TorchDevice): void {
  selectDevice(device);
  synchronizeDevice();
}

/** Returns the allocator's cached blocks to the driver. The ABI has no call for it, but a failed allocation does so. */
export function emptyAllocatorCache(device: TorchDevice): void {
  const IMPOSSIBLE_BYTE_COUNT = 2 ** 44;
  withoutErrorLog(() => {
    try {
      withScope(() => void empty(device, "i8", [IMPOSSIBLE_BYTE_COUNT]));
    } catch (error) {
      if (!(error instanceof LibtorchError)) throw error;
    }
  });
}

/** Bytes that the driver could hand out. They exclude the allocator's cache, unless `emptyAllocatorCache` came first. */
export function getFreeBytes(device: TorchDevice): number {
  selectDevice(device);
  const free = new Int64Buffer(1);
  const total = new Int64Buffer(1);
  getMemoryInfo(free.words, total.words);
  return free.get(0);
}

/**
 * Page-locks a contiguous host tensor, which makes its transfers several times as fast. That takes seconds, so it runs on
 * another thread. Returns a function that unpins it.
 */
export async function pinHostMemory(tensor: Tensor): Promise<() => void> {
  const FOR_ALL_DEVICES = 1;
  const address = getAddress(tensor);
  const byteCount = countElements(tensor.shape) * BYTES_PER_ELEMENT[tensor.dtype];
  const register = getLibrary("cuda").func("int cudaHostRegister(uintptr_t, size_t, uint32_t)");
  const code = (await promisify(register.async)(address, byteCount, FOR_ALL_DEVICES)) as number;
  if (code !== 0)
    throw new LibtorchError(`${byteCount} bytes of host memory could not be pinned: ${getErrorString(code)}`);
  return () => unregisterHostMemory(address);
}

const getBlasHandle = bindChecked("cuda", "torch_get_current_cuda_blas_handle", "void*");
const gemm = bindFunction(
  "cuda",
  "cublasGemmEx",
  "uintptr_t int int int int int void* uintptr_t int int uintptr_t int int void* uintptr_t int int int int",
);
const CUDA_DATA_TYPES: Record<string, number> = { f32: 0, f16: 2, bf16: 14 };
const COMPUTE_32F = 68;
const DEFAULT_ALGORITHM = -1;
const [ZERO, ONE] = [0, 1].map((value) => new Float32Array(new ArrayBuffer(4)).fill(value));

/** Row-major f32 `target` (+)= left · right, for 16-bit matrices that are contiguous along either axis. */
export function multiplyMixedPrecision(target: Tensor, left: Tensor, right: Tensor, accumulate: boolean): void {
  selectDevice(target.device);
  // cuBLAS is column-major, so it computes targetᵀ = rightᵀ · leftᵀ.
  const [first, second, output] = [right, left, target].map((matrix) => {
    const { shape, strides, dtype } = matrix;
    const isRowMajor = strides[1] === 1 && (shape[0] === 1 || strides[0] >= shape[1]);
    const leadingDimension = isRowMajor ? Math.max(strides[0], shape[1]) : Math.max(strides[1], shape[0]);
    return { transposed: isRowMajor ? 0 : 1, args: [getAddress(matrix), CUDA_DATA_TYPES[dtype], leadingDimension] };
  });
  const sizes = [target.shape[1], target.shape[0], left.shape[1]];
  const status = gemm(
    ...[callForValue(getBlasHandle), first.transposed, second.transposed, ...sizes],
    ...[ONE, ...first.args, ...second.args, accumulate ? ONE : ZERO, ...output.args, COMPUTE_32F, DEFAULT_ALGORITHM],
  );
  if (status !== 0)
    throw new LibtorchError(`cublasGemmEx failed with status ${status} for [${left.shape}] · [${right.shape}]`);
}
