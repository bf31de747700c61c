// A CUDA graph replays the kernels of a whole decode step in one launch, at the addresses that they had when captured.
//
// Its temporaries are blocks that libtorch's allocator has taken back. They are safe from other work, because the
// allocator keeps one pool for each stream and only graphs use the capture stream. But when any allocation fails, the
// allocator returns all unused blocks to the driver. A sentinel block, unused like the temporaries, reveals that.
import { koffi } from "../../ffi.ts";
import { empty } from "./aten.ts";
import { bindCuda, clearLastError, selectDevice, synchronize } from "./cuda.ts";
import { bindChecked, bindFunction, callForValue, Int64Buffer } from "./library.ts";
import { withScope } from "./scope.ts";
import type { TorchDevice } from "./tensor.ts";
import { getAddress } from "./transfer.ts";

const getPoolStream = bindChecked("cuda", "torch_get_cuda_stream_from_pool", "bool int void*");
const setCurrentStream = bindChecked("cuda", "torch_set_current_cuda_stream", "uintptr_t int");
const beginCapture = bindCuda("cudaStreamBeginCapture", "uintptr_t int");
const endCapture = bindFunction("cuda", "cudaStreamEndCapture", "uintptr_t void*");
const instantiateGraph = bindCuda("cudaGraphInstantiate", "void* uintptr_t uint64_t");
const launchGraph = bindCuda("cudaGraphLaunch", "uintptr_t uintptr_t");
const destroyGraph = bindCuda("cudaGraphDestroy", "uintptr_t");
const destroyExecutable = bindFunction("cuda", "cudaGraphExecDestroy", "uintptr_t");

const DEFAULT_STREAM = 0;
/** It allows the allocator to call the driver during a capture. */
const RELAXED_CAPTURE = 2;

const streamsByDevice = new Map<number, number[]>();
const output = new Int64Buffer(1);
let getPointerAttribute: ((output: Int32Array, attribute: number, address: number) => number) | undefined;

/** The driver's number for the allocation at `address`, which it never reuses; undefined if there is none. */
function getBufferId(address: number): number | undefined {
  const BUFFER_ID = 7;
  getPointerAttribute ??= koffi.load("libcuda.so.1").func("int cuPointerGetAttribute(void *, int, uintptr_t)");
  return getPointerAttribute(output.words, BUFFER_ID, address) === 0 ? output.get(0) : undefined;
}

function runOnStream<T>(stream: number, device: TorchDevice, body: () => T): T {
  setCurrentStream(stream, device.index);
  try {
    return withScope(body);
  } finally {
    setCurrentStream(DEFAULT_STREAM, device.index);
  }
}

export class CudaGraph {
  private readonly device: TorchDevice;
  private readonly executable: number;
  private readonly sentinel: { address: number; bufferId?: number };

  /** Runs `body` once, and captures it. It must not read from the host or wait for the device. */
  constructor(device: TorchDevice, body: () => void) {
    this.device = device;
    const [captureStream, sentinelStream] = streamsByDevice.getOrInsertComputed(device.index, () =>
      [0, 1].map(() => callForValue(getPoolStream, false, device.index)),
    );
    synchronize(device);
    try {
      // This run fills the stream's pool, and creates cuBLAS's workspace.
      runOnStream(captureStream, device, body);
      const address = runOnStream(sentinelStream, device, () => getAddress(empty(device, "i8", [1])));
      this.sentinel = { address, bufferId: getBufferId(address) };
      this.executable = capture(captureStream, () => runOnStream(captureStream, device, body));
    } finally {
      synchronize(device);
    }
  }

  /** False once the allocator has released memory that the graph may use. */
  get isValid(): boolean {
    const { address, bufferId } = this.sentinel;
    return bufferId !== undefined && getBufferId(address) === bufferId;
  }

  replay(): void {
    selectDevice(this.device);
    launchGraph(this.executable, DEFAULT_STREAM);
  }

  free(): void {
    destroyExecutable(this.executable);
  }
}

function capture(stream: number, body: () => void): number {
  let graph = 0;
  try {
    beginCapture(stream, RELAXED_CAPTURE);
    try {
      body();
    } finally {
      if (endCapture(stream, output.words) === 0) graph = output.get(0);
      else clearLastError();
    }
    instantiateGraph(output.words, graph, 0);
    return output.get(0);
  } finally {
    if (graph) destroyGraph(graph);
  }
}
