// The functions of NVIDIA's driver library that enumerate devices, with the signatures of cuda.h. None creates a context.

import { getErrorMessage } from "../../../../../util/errors.ts";
import { koffi } from "../../ffi.ts";

/** A driver function returned a `CUresult` other than CUDA_SUCCESS. */
export class CudaDriverError extends Error {
  override name = "CudaDriverError";
  readonly result: number;

  constructor(message: string, result: number) {
    super(message);
    this.result = result;
  }
}

export interface CudaDeviceProperties {
  name: string;
  /** The major and minor version as one number, such as 8.6. */
  computeCapability: number;
  totalBytes: number;
}

/** Each method throws a `CudaDriverError` on failure. */
export interface CudaDriver {
  initialize(): void;
  /** The latest CUDA version that the driver supports, as 1000 × major + 10 × minor. */
  getVersion(): number;
  getDeviceCount(): number;
  getDeviceProperties(index: number): CudaDeviceProperties;
}

const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76;
const MAX_NAME_BYTES = 256;

/** koffi unloads a library once it is garbage collected, which an initialised driver does not survive. */
let loadedDriver: CudaDriver | undefined;

/** Returns undefined if libcuda.so.1 is not installed, and throws if it is installed but cannot be loaded. */
export function loadCudaDriver(): CudaDriver | undefined {
  if (process.platform !== "linux") return undefined;
  try {
    loadedDriver ??= bindDriver(koffi.load("libcuda.so.1"));
  } catch (error) {
    // koffi removes the name of the requested library from the loader's message, but not that of a missing dependency.
    if (!/(library|libcuda\.so\.1): (cannot open shared object file: )?No such file/.test(getErrorMessage(error)))
      throw error;
  }
  return loadedDriver;
}

function bindDriver(library: ReturnType<typeof koffi.load>): CudaDriver {
  // CUresult and CUdevice_attribute are enums, and CUdevice is an int.
  const cuGetErrorName = library.func("int cuGetErrorName(int error, _Out_ const char **name)");
  const cuGetErrorString = library.func("int cuGetErrorString(int error, _Out_ const char **description)");

  function bindFunction(functionName: string, parameters: string): (...args: unknown[]) => void {
    const nativeFunction = library.func(`int ${functionName}(${parameters})`);
    return (...args) => {
      const result: number = nativeFunction(...args);
      if (result === 0) return;
      const name = [null];
      const description = [null];
      cuGetErrorName(result, name);
      cuGetErrorString(result, description);
      const details = [`${functionName} returned error ${result}`, name[0], description[0]];
      throw new CudaDriverError(details.filter(Boolean).join(": "), result);
    };
  }

  const cuInit = bindFunction("cuInit", "unsigned int flags");
  const cuDriverGetVersion = bindFunction("cuDriverGetVersion", "_Out_ int *version");
  const cuDeviceGetCount = bindFunction("cuDeviceGetCount", "_Out_ int *count");
  const cuDeviceGet = bindFunction("cuDeviceGet", "_Out_ int *device, int ordinal");
  const cuDeviceGetName = bindFunction("cuDeviceGetName", "_Out_ uint8_t *name, int length, int device");
  const cuDeviceGetAttribute = bindFunction("cuDeviceGetAttribute", "_Out_ int *value, int attribute, int device");
  // cuda.h defines cuDeviceTotalMem as this symbol. The unsuffixed symbol has a 32-bit result.
  const cuDeviceTotalMem = bindFunction("cuDeviceTotalMem_v2", "_Out_ size_t *bytes, int device");

  return {
    initialize: () => cuInit(0),
    getVersion: () => queryNumber(cuDriverGetVersion),
    getDeviceCount: () => queryNumber(cuDeviceGetCount),
    getDeviceProperties(index) {
      const device = queryNumber(cuDeviceGet, index);
      const nameBuffer = Buffer.alloc(MAX_NAME_BYTES);
      cuDeviceGetName(nameBuffer, nameBuffer.length, device);
      const major = queryNumber(cuDeviceGetAttribute, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
      const minor = queryNumber(cuDeviceGetAttribute, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
      return {
        name: nameBuffer.toString().split("\0")[0],
        computeCapability: (10 * major + minor) / 10,
        totalBytes: queryNumber(cuDeviceTotalMem, device),
      };
    },
  };
}

/** Calls a function whose first parameter receives its result. */
function queryNumber(driverFunction: (...args: unknown[]) => void, ...args: number[]): number {
  const output = [0];
  driverFunction(output, ...args);
  return Number(output[0]);
}
