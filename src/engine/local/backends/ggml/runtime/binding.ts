// The C functions of ggml that the engine calls. Pointers are plain numbers.
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { koffi, loadLibrary } from "../../ffi.ts";

export type Pointer = number;

/** ggml's type ids. */
export const TYPE_IDS = { f32: 0, f16: 1, q4_0: 2, q8_0: 8, i32: 26, bf16: 30 } as const;
export type DataType = keyof typeof TYPE_IDS;

const P = "uintptr_t";
const I = "int64_t";
const S = "size_t";
const F = "float";

/** Argument types of each op, after the context, which is always first. Every op returns a tensor. */
const OPS = {
  new_tensor_4d: ["int", I, I, I, I],
  view_4d: [P, I, I, I, I, S, S, S, S],
  reshape_4d: [P, I, I, I, I],
  repeat_4d: [P, I, I, I, I],
  permute: [P, "int", "int", "int", "int"],
  cont: [P],
  cast: [P, "int"],
  cpy: [P, P],
  concat: [P, P, "int"],
  get_rows: [P, P],
  set_rows: [P, P, P],
  acc_inplace: [P, P, S, S, S, S],
  add: [P, P],
  add_inplace: [P, P],
  sub: [P, P],
  mul: [P, P],
  div: [P, P],
  scale_bias: [P, F, F],
  scale_inplace: [P, F],
  sqr: [P],
  sqrt: [P],
  sum_rows: [P],
  silu: [P],
  gelu_erf: [P],
  swiglu_split: [P, P],
  norm: [P, F],
  rms_norm: [P, F],
  rms_norm_back: [P, P, F],
  soft_max_ext: [P, P, F, F],
  soft_max_ext_back: [P, P, F, F],
  flash_attn_ext: [P, P, P, P, F, F, F],
  rope_ext: [P, P, P, "int", "int", "int", F, F, F, F, F, F],
  mul_mat: [P, P],
  out_prod: [P, P],
  opt_step_adamw: [P, P, P, P, P],
};
export type Op = keyof typeof OPS;

const initParams = koffi.struct({ size: S, memory: P, noAlloc: "bool" });

/** The return type, then the argument types. */
const BASE_FUNCTIONS = {
  init: [P, initParams],
  reset: ["void", P],
  free: ["void", P],
  get_mem_buffer: [P, P],
  log_set: ["void", "void *", P],
  row_size: [S, "int", I],
  set_param: ["void", P],
  mul_mat_set_prec: ["void", P, "int"],
  op_desc: ["str", P],
  new_graph_custom: [P, P, S, "bool"],
  build_forward_expand: ["void", P, P],
  graph_n_nodes: ["int", P],
  graph_node: [P, P, "int"],
  graph_add_node: ["void", P, P],
  bf16_to_fp32_row: ["void", "void *", "void *", I],
  fp16_to_fp32_row: ["void", "void *", "void *", I],
  quantize_chunk: [S, "int", "void *", "void *", I, I, I, P],
  threadpool_params_init: ["void", "void *", "int"],
  backend_free: ["void", P],
  backend_dev_init: [P, P, P],
  backend_dev_name: ["str", P],
  backend_dev_description: ["str", P],
  backend_dev_type: ["int", P],
  backend_dev_memory: ["void", P, "void *", "void *"],
  backend_dev_backend_reg: [P, P],
  backend_reg_dev_get: [P, P, S],
  backend_reg_name: ["str", P],
  backend_reg_get_proc_address: ["void *", P, "str"],
  backend_supports_op: ["bool", P, P],
  backend_get_default_buffer_type: [P, P],
  backend_buft_get_alignment: [S, P],
  backend_buft_get_max_size: [S, P],
  backend_buft_get_alloc_size: [S, P, P],
  backend_buft_alloc_buffer: [P, P, S],
  backend_tensor_alloc: ["int", P, P, P],
  backend_view_init: ["int", P],
  backend_alloc_ctx_tensors: [P, P, P],
  backend_buffer_clear: ["void", P, "uint8_t"],
  backend_buffer_free: ["void", P],
  backend_buffer_get_base: [P, P],
  backend_buffer_get_size: [S, P],
  backend_tensor_set: ["void", P, "void *", S, S],
  backend_tensor_get: ["void", P, "void *", S, S],
  backend_graph_compute: ["int", P, P],
};

const REGISTRY_FUNCTIONS = {
  backend_load_all_from_path: ["void", "str"],
  backend_dev_count: [S],
  backend_dev_get: [P, S],
};

export type NativeFunction = ReturnType<Library["func"]>;
type Library = ReturnType<typeof koffi.load>;

export type Ggml = Record<Op | keyof typeof BASE_FUNCTIONS | keyof typeof REGISTRY_FUNCTIONS, NativeFunction> & {
  /** koffi unloads a library once nothing refers to it. */
  libraries: Library[];
  /** The CPU device of `PREFETCH_LIBRARY`, if that library was found. */
  prefetchCpu?: Pointer;
  /** The last warning or error that ggml logged. */
  lastMessage: string;
};

/** A second build of the CPU kernels, compiled with software prefetching of weights. */
export const PREFETCH_LIBRARY = "libstreaming.so";

let loadedInstance: Ggml | undefined;

/** A process can load only one build of ggml, because all builds have the same library names. */
export function getLoadedGgml(): Ggml | undefined {
  return loadedInstance;
}

/** What the prebuilt libraries link against. */
const SYSTEM_REQUIREMENTS: Partial<Record<NodeJS.Platform, string>> = {
  win32: "the Microsoft Visual C++ Redistributable, 2015 or later",
  darwin: "macOS 14 or later",
  linux: "glibc 2.29 or later, which musl systems such as Alpine lack",
};

export function loadGgml(directory: string): Ggml {
  if (loadedInstance) return loadedInstance;
  // With residency sets, on macOS 15 and later, ggml aborts at exit if any buffer is still allocated.
  if (process.platform === "darwin") process.env.GGML_METAL_NO_RESIDENCY ??= "1";
  const files = readdirSync(directory).filter((file) => /\.(so|dylib|dll)$/.test(file));
  const [base, registry] = [/^(lib)?ggml-base\./, /^(lib)?ggml\./].map((pattern) => {
    const file = files.find((name) => pattern.test(name));
    if (!file) throw new Error(`${directory} contains no ggml library that matches ${pattern}`);
    return loadLibrary(join(directory, file), SYSTEM_REQUIREMENTS[process.platform]);
  });
  const bindFunctions = (
    library: Library,
    signatures: Record<string, (string | typeof initParams)[]>,
  ): [string, NativeFunction][] =>
    Object.entries(signatures).map(([name, [result, ...args]]) => [name, library.func(`ggml_${name}`, result, args)]);
  const ops = Object.fromEntries(Object.entries(OPS).map(([name, args]) => [name, [P, P, ...args]]));
  const functions = Object.fromEntries([
    ...bindFunctions(base, { ...BASE_FUNCTIONS, ...ops }),
    ...bindFunctions(registry, REGISTRY_FUNCTIONS),
  ]);
  const ggml = { ...functions, libraries: [base, registry], lastMessage: "" } as Ggml;

  const LOG_LEVEL_WARN = 3;
  const onLog = (level: number, text: string): void => {
    if (level >= LOG_LEVEL_WARN) ggml.lastMessage = text.trim();
  };
  ggml.log_set(koffi.register(onLog, koffi.pointer(koffi.proto("void", ["int", "str", P]))), 0);
  ggml.backend_load_all_from_path(directory);
  if (files.includes(PREFETCH_LIBRARY)) {
    const library = koffi.load(join(directory, PREFETCH_LIBRARY));
    ggml.libraries.push(library);
    ggml.prefetchCpu = ggml.backend_reg_dev_get(library.func("ggml_backend_cpu_reg", P, [])(), 0);
  }
  loadedInstance = ggml;
  return ggml;
}

/** Calls `native` on a worker thread, so that the event loop keeps handling timers and signals. */
export function callAsync<T>(native: NativeFunction, ...args: unknown[]): Promise<T> {
  return new Promise((resolve, reject) => {
    native.async(...args, (error: unknown, result: T) => (error ? reject(error) : resolve(result)));
  });
}
