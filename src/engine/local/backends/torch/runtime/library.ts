// Loads libtorch and binds its stable C ABI. Every handle and address is a number.
import { join } from "node:path";
import { UnsupportedError } from "../../../../../util/errors.ts";
import { koffi, loadLibrary } from "../../ffi.ts";

export type SharedLibrary = ReturnType<typeof koffi.load>;
export type DeviceKind = "cpu" | "cuda";
/** Returns nothing, and throws if libtorch reports a failure. */
export type CheckedFunction = (...args: unknown[]) => void;

const MIN_VERSION = [2, 11];
const libraries = new Map<DeviceKind, SharedLibrary>();
let readException: (() => string) | undefined;

/** A failure inside libtorch or CUDA. The process and other tensors stay usable, unless the GPU itself faulted. */
export class LibtorchError extends Error {
  override name = "LibtorchError";
}

/** A process holds one libtorch, so a later call can only add the CUDA library to it. */
export function loadLibtorch(directory: string, kind: DeviceKind): void {
  if (!libraries.has("cpu")) {
    // The KV cache and training activations alternate in one address range, which fixed-size segments would fragment.
    // With a limit, a request for more than the device has fails at once, rather than after taking all free memory.
    // Settings meant for Python programs are overridden, since CUDA graphs depend on when the allocator frees memory.
    for (const name of ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]) delete process.env[name];
    process.env.PYTORCH_CUDA_ALLOC_CONF = "expandable_segments:True,per_process_memory_fraction:0.999";
    // cuDNN's attention compiles a plan for each new shape, and no two of an encoder's micro-batches have the same.
    process.env.TORCH_CUDNN_SDPA_DEPRIORITIZED ??= "1";
    const library = openLibrary(join(directory, "libtorch_cpu.so"));
    const [major, minor] = readVersion(library);
    if (major < MIN_VERSION[0] || (major === MIN_VERSION[0] && minor < MIN_VERSION[1])) {
      throw new UnsupportedError(
        `${directory}: libtorch is version ${major}.${minor}; expected ${MIN_VERSION.join(".")} or later`,
      );
    }
    // Before 2.13, libtorch prints an exception's text to stderr and offers no way to read it.
    if (major > 2 || minor >= 13)
      readException = library.func("const char *torch_exception_get_what_without_backtrace()");
    libraries.set("cpu", library);
  }
  if (kind === "cuda" && !libraries.has(kind)) libraries.set(kind, openLibrary(join(directory, "libtorch_cuda.so")));
}

function openLibrary(path: string): SharedLibrary {
  return loadLibrary(path, "glibc 2.28 or later, and the NVIDIA libraries that were published with it", {
    global: true,
  });
}

function readVersion(library: SharedLibrary): [major: number, minor: number] {
  try {
    const version = BigInt(library.func("uint64_t aoti_torch_abi_version()")());
    return [Number(version >> 56n), Number((version >> 48n) & 0xffn)];
  } catch (cause) {
    const message = `This libtorch has no stable C ABI; expected version ${MIN_VERSION.join(".")} or later`;
    throw new UnsupportedError(message, { cause });
  }
}

/** Its symbols include those of the libraries that it depends on, such as the CUDA runtime and cuBLAS. */
export function getLibrary(kind: DeviceKind): SharedLibrary {
  const library = libraries.get(kind);
  if (!library) throw new Error(`libtorch's ${kind} library is not loaded`);
  return library;
}

/** Binds a C function on its first call, since modules load before libtorch does. `parameters` are separated by spaces. */
export function bindFunction<Result = number>(
  kind: DeviceKind,
  name: string,
  parameters: string,
  result = "int",
): (...args: unknown[]) => Result {
  let bound: ((...args: unknown[]) => Result) | undefined;
  return (...args) => {
    bound ??= getLibrary(kind).func(name, result, parameters ? parameters.split(" ") : []);
    return bound(...args);
  };
}

/** `bindFunction` for a function of libtorch that returns an error code. */
export function bindChecked(kind: DeviceKind, name: string, parameters: string): CheckedFunction {
  const call = bindFunction(kind, name, parameters);
  return (...args) => {
    if (call(...args) !== 0) throw createLibtorchError(typeof args[0] === "string" ? args[0] : name);
  };
}

function createLibtorchError(operation: string): Error {
  const text = readException?.();
  const advice = "Lower local.memory or limits.responseTokens, or stop other programs that use the device";
  if (text === undefined) {
    return new LibtorchError(
      `${operation} failed; libtorch printed the cause above. If it is "out of memory": ${advice}`,
    );
  }
  const shortage = text.match(/out of memory|can't allocate memory/) && text.match(/tried to allocate [\d.]+ \w+/i);
  return new LibtorchError(
    shortage ? `The device is out of memory (${shortage[0]}). ${advice}` : `${operation} failed: ${text}`,
  );
}

/** Runs `action` without the error log that a libtorch before 2.13 writes, for a failure that is expected. */
export function withoutErrorLog(action: () => void): void {
  const FATAL = 3;
  const level = getLibrary("cpu").symbol("FLAGS_caffe2_log_level", "int");
  const previous = koffi.decode(level, "int");
  koffi.encode(level, "int", FATAL);
  try {
    action();
  } finally {
    koffi.encode(level, "int", previous);
  }
}

/** at::set_num_threads, which the C ABI lacks. */
export const setThreadCount = bindFunction<void>("cpu", "_ZN2at15set_num_threadsEi", "int", "void");

/** A C array of 64-bit integers that is read and written without BigInt. */
export class Int64Buffer {
  readonly words: Int32Array;

  constructor(length: number) {
    // V8 may move a small typed array unless it is created from an ArrayBuffer.
    this.words = new Int32Array(new ArrayBuffer(8 * length));
  }

  get(index: number): number {
    return (this.words[2 * index] >>> 0) + this.words[2 * index + 1] * 2 ** 32;
  }

  set(index: number, value: number): void {
    this.words[2 * index] = value;
    this.words[2 * index + 1] = Math.floor(value / 2 ** 32);
  }

  /** Writes `values` from index 0, and returns the array to pass to C. */
  fill(values: readonly number[]): Int32Array {
    for (let index = 0; index < values.length; index++) this.set(index, values[index]);
    return this.words;
  }
}

const output = new Int64Buffer(1);

/** Calls a function whose last parameter points to an integer or a handle, and returns what it writes there. */
export function callForValue(call: CheckedFunction, ...args: unknown[]): number {
  output.set(0, 0);
  call(...args, output.words);
  return output.get(0);
}

export const copyMemory = bindFunction<void>("cpu", "memcpy", "void* uintptr_t size_t", "void");
