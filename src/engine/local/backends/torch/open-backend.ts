import { NotFoundError, UnsupportedError } from "../../../../util/errors.ts";
import type { JobOptions } from "../../../../util/progress.ts";
import { passesFlashSelfTest } from "./attention/self-test.ts";
import { TorchBackend } from "./backend.ts";
import { locateLibtorch } from "./install/locate.ts";
import { assertGpuSupported, listNvidiaGpus, type NvidiaGpu } from "./install/nvidia-driver.ts";
import { synchronize } from "./runtime/cuda.ts";
import { LibtorchError, loadLibtorch, setThreadCount } from "./runtime/library.ts";
import { CPU, type TorchDevice } from "./runtime/tensor.ts";

/** Engines on one device share its back end, and so its lock. */
const backends = new Map<number, TorchBackend>();

/** On the NVIDIA GPU with `gpuIndex`, or on the CPU if that is undefined. The first use downloads libtorch. */
export async function openTorchBackend(
  gpuIndex: number | undefined,
  threadCount: number,
  options: JobOptions,
): Promise<TorchBackend> {
  const gpu = gpuIndex === undefined ? undefined : findGpu(gpuIndex);
  const device: TorchDevice = gpu ? { kind: "cuda", index: gpu.index, computeCapability: gpu.computeCapability } : CPU;
  const directory = await locateLibtorch(device.kind, options);
  loadLibtorch(directory, device.kind);
  setThreadCount(threadCount);
  if (gpu) assertGpuWorks(device, directory);
  const description = gpu
    ? `${gpu.name}, cuda:${gpu.index}`
    : `CPU, ${threadCount} thread${threadCount === 1 ? "" : "s"}`;
  options.onProgress?.({ type: "info", message: `Device: ${description}, libtorch` });
  return backends.getOrInsertComputed(device.index, () => new TorchBackend(device));
}

function findGpu(index: number): NvidiaGpu {
  const gpus = listNvidiaGpus();
  if (!gpus[index]) {
    const available = gpus.map((gpu) => `cuda:${gpu.index} (${gpu.name})`).join(", ") || "no NVIDIA GPU or driver";
    throw new NotFoundError(`Device cuda:${index} was not found; this machine has ${available}`);
  }
  assertGpuSupported(gpus[index]);
  return gpus[index];
}

function assertGpuWorks(device: TorchDevice, directory: string): void {
  try {
    synchronize(device);
    if (device.computeCapability >= 8 && !passesFlashSelfTest(device)) {
      throw new LibtorchError("its flash attention gives wrong results");
    }
  } catch (cause) {
    if (!(cause instanceof LibtorchError)) throw cause;
    const message = `Device cuda:${device.index} cannot be used with the libtorch in ${directory}: ${cause.message}`;
    throw new UnsupportedError(message, { cause });
  }
}
