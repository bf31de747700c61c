import { availableParallelism, freemem, totalmem } from "node:os";
import { getHubCacheDirectory } from "../../model/hub/settings.ts";
import { getErrorMessage, InputError } from "../../util/errors.ts";
import { getCacheDirectory } from "../../util/package.ts";
import type { JobOptions } from "../../util/progress.ts";
import { findPrebuiltDirectories, PLATFORM } from "./backends/ggml/kernels/prebuilt.ts";
import { type ProbeResult, probeDevice } from "./backends/ggml/kernels/probe.ts";
import { selectCpuKernels } from "./backends/ggml/kernels/tuned.ts";
import { GPU_KINDS, isFasterThan } from "./backends/ggml/open-device.ts";
import { getDownloadBytes, locateLibtorch } from "./backends/torch/install/locate.ts";
import { assertGpuSupported, listNvidiaGpus, type NvidiaGpu } from "./backends/torch/install/nvidia-driver.ts";
import { openBackend, resolveTarget } from "./open-backend.ts";

export interface Diagnosis {
  platform: string;
  node: string;
  cores: number;
  memory: { total: number; free: number };
  /** The CPU kernels. */
  kernels: { name: "tuned" | "prebuilt"; note: string };
  /** `gigaflops` is for one thread on a CPU, and absent for an NVIDIA GPU until libtorch is installed. */
  devices: { kind: string; description?: string; memoryBytes?: number; gigaflops?: number; problem?: string }[];
  /** For CUDA if there is an NVIDIA GPU, else for the CPU. `downloadBytes` is what its first use will download. */
  libtorch: { kind: "cpu" | "cuda"; directory?: string; downloadBytes: number; problem?: string };
  /** The device that `device: auto` selects. */
  auto: string;
  caches: { models: string; dpwriter: string };
}

type DeviceDiagnosis = Diagnosis["devices"][number];

/** Tests every device. Like any first use, it builds the tuned kernels. It does not download libtorch. */
export async function diagnose(options: JobOptions & { rebuild?: boolean }): Promise<Diagnosis> {
  const { name, note, directories } = await selectCpuKernels(options);
  const referenceProbe = await probeDevice("cpu", await findPrebuiltDirectories("cpu"), undefined, options.signal);
  const probes = new Map<string, ProbeResult>([
    ["cpu", name === "tuned" ? await probeDevice("cpu", directories, referenceProbe, options.signal) : referenceProbe],
  ]);
  for (const kind of GPU_KINDS)
    probes.set(kind, await probeDevice(kind, await findPrebuiltDirectories(kind), referenceProbe, options.signal));
  const ggmlDevices = Array.from(probes, ([kind, result]) =>
    result.problem === undefined
      ? { kind, description: result.description, gigaflops: result.gigaflops }
      : { kind, ...result },
  );
  const ggmlGpu = GPU_KINDS.find(
    (kind) => !process.env.DPWRITER_KERNELS && isFasterThan(probes.get(kind) as ProbeResult, referenceProbe),
  );
  const cuda = await diagnoseCuda(options.signal);
  return {
    platform: PLATFORM,
    node: process.version,
    cores: availableParallelism(),
    memory: { total: totalmem(), free: freemem() },
    kernels: { name, note },
    devices: [...ggmlDevices, ...cuda.devices],
    libtorch: cuda.libtorch,
    auto: cuda.auto ?? ggmlGpu ?? "cpu",
    caches: { models: getHubCacheDirectory(), dpwriter: getCacheDirectory() },
  };
}

/** `auto` is undefined if `device: auto` leaves the choice to ggml. */
export async function diagnoseCuda(
  signal?: AbortSignal,
): Promise<Pick<Diagnosis, "devices" | "libtorch"> & { auto?: string }> {
  let gpus: NvidiaGpu[] = [];
  let problem = process.platform === "linux" ? "no NVIDIA GPU or driver was found" : "needs Linux or WSL 2";
  try {
    gpus = listNvidiaGpus();
  } catch (error) {
    problem = getErrorMessage(error);
  }
  const libtorch = await diagnoseLibtorch(gpus.length > 0 ? "cuda" : "cpu");
  const devices: DeviceDiagnosis[] = gpus.length > 0 ? [] : [{ kind: "cuda", problem }];
  for (const gpu of gpus) {
    signal?.throwIfAborted();
    devices.push(await diagnoseGpu(gpu, libtorch));
  }
  return { devices, libtorch, auto: findAutoCudaDevice() };
}

async function diagnoseLibtorch(kind: "cpu" | "cuda"): Promise<Diagnosis["libtorch"]> {
  const downloadBytes = getDownloadBytes(kind);
  if (downloadBytes > 0) return { kind, downloadBytes };
  try {
    return { kind, directory: await locateLibtorch(kind, {}), downloadBytes };
  } catch (error) {
    return { kind, downloadBytes, problem: getErrorMessage(error) };
  }
}

async function diagnoseGpu(gpu: NvidiaGpu, libtorch: Diagnosis["libtorch"]): Promise<DeviceDiagnosis> {
  const device = `cuda:${gpu.index}` as const;
  const properties = { kind: device, description: gpu.name, memoryBytes: gpu.totalBytes };
  if (libtorch.problem) return { ...properties, problem: libtorch.problem };
  try {
    assertGpuSupported(gpu);
    if (!libtorch.directory) return properties;
    const backend = await openBackend({ device, precision: "auto" }, {});
    const { gigaflops } = await backend.measureSpeed();
    await backend.withLock(() => backend.releaseWorkspace());
    return { ...properties, gigaflops };
  } catch (error) {
    return { ...properties, problem: getErrorMessage(error) };
  }
}

function findAutoCudaDevice(): string | undefined {
  try {
    const { backend, device } = resolveTarget({ device: "auto" });
    return backend === "torch" ? device : undefined;
  } catch (error) {
    // With a broken driver, `auto` fails with the problem of the `cuda` row; it does not fall back to the CPU.
    if (error instanceof InputError) return "cuda";
    throw error;
  }
}
