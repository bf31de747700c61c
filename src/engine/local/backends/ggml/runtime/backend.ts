import { koffi } from "../../ffi.ts";
import { callAsync, type Ggml, type Pointer } from "./binding.ts";

const featureStruct = koffi.struct({ name: "str", value: "str" });

/** Run at exit: threads that are still polling when the library is unloaded crash the process. */
const exitCallbacks: (() => unknown)[] = [];

/** Wraps a `ggml_backend_t`: one build of a device's kernels, with its thread pool. */
export class ComputeBackend {
  private readonly ggml: Ggml;
  private readonly device: Pointer;
  readonly pointer: Pointer;
  private pool?: { pointer: Pointer; attach(backend: Pointer, pool: Pointer): void };
  private setThreadCount?: (backend: Pointer, count: number) => void;
  private isComputing = false;

  /** Pass `threadCount` only for a CPU. */
  constructor(ggml: Ggml, device: Pointer, threadCount?: number) {
    this.ggml = ggml;
    this.device = device;
    this.pointer = ggml.backend_dev_init(device, 0);
    if (this.pointer && threadCount) this.createThreadPool(threadCount);
  }

  /** Resolves to the `ggml_status` code. */
  async compute(graph: Pointer, threadCount: number): Promise<number> {
    this.pool?.attach(this.pointer, this.pool.pointer);
    this.setThreadCount?.(this.pointer, threadCount);
    this.isComputing = true;
    return callAsync<number>(this.ggml.backend_graph_compute, this.pointer, graph).finally(() => {
      this.isComputing = false;
    });
  }

  /** Stops the threads from polling for work until the next `compute`. */
  pauseThreadPool(): void {
    this.pool?.attach(this.pointer, 0);
  }

  /** CPU only. */
  hasFeature(featureName: string): boolean {
    const features = this.getExtension("ggml_backend_get_features", "void *", ["uintptr_t"])(0);
    for (let offset = 0; ; offset += koffi.sizeof(featureStruct)) {
      const { name } = koffi.decode(features, offset, featureStruct);
      if (!name || name === featureName) return name === featureName;
    }
  }

  private getExtension<T>(name: string, result: string, args: string[]): (...values: unknown[]) => T {
    const address = this.ggml.backend_reg_get_proc_address(this.ggml.backend_dev_backend_reg(this.device), name);
    const type = koffi.proto(result, args);
    return (...values) => koffi.call(address, type, ...values);
  }

  /** Without a persistent pool, ggml would start new threads for every graph. */
  private createThreadPool(threadCount: number): void {
    const params = Buffer.alloc(1024);
    this.ggml.threadpool_params_init(params, threadCount);
    const pointer = this.getExtension<Pointer>("ggml_threadpool_new", "uintptr_t", ["void *"])(params);
    const attach = this.getExtension("ggml_backend_cpu_set_threadpool", "void", ["uintptr_t", "uintptr_t"]);
    this.pool = { pointer, attach };
    this.setThreadCount = this.getExtension("ggml_backend_set_n_threads", "void", ["uintptr_t", "int"]);
    attach(this.pointer, pointer);
    this.pauseThreadPool();
    const freePool = this.getExtension("ggml_threadpool_free", "void", ["uintptr_t"]);
    if (exitCallbacks.length === 0) process.once("exit", () => exitCallbacks.map((callback) => callback()));
    exitCallbacks.push(() => {
      if (!this.isComputing) freePool(pointer);
    });
  }
}
