// Finds NVIDIA GPUs, and checks that the pinned libtorch can run on them before it is downloaded.
import { getErrorMessage, UnsupportedError } from "../../../../../util/errors.ts";
import { range } from "../../../../../util/numbers.ts";
import { type CudaDeviceProperties, type CudaDriver, CudaDriverError, loadCudaDriver } from "./cuda-driver-api.ts";
import { getPinnedBuild, type PinnedBuild } from "./pinned-build.ts";

export interface NvidiaGpu extends CudaDeviceProperties {
  /** The CUDA device ordinal, after CUDA_VISIBLE_DEVICES is applied. */
  index: number;
}

/** The CUDA toolkit's link-time stub was loaded, so no driver is installed. */
const CUDA_ERROR_STUB_LIBRARY = 34;
const CUDA_ERROR_NO_DEVICE = 100;

/** The first driver release that supports each major version of CUDA. */
const MIN_DRIVER_RELEASES: Partial<Record<number, number>> = { 13: 580 };

/** Empty if there is no driver or no visible device. Throws an UnsupportedError if the driver fails. */
export function listNvidiaGpus(loadDriver: () => CudaDriver | undefined = loadCudaDriver): NvidiaGpu[] {
  try {
    const driver = loadDriver();
    if (!driver) return [];
    driver.initialize();
    return range(driver.getDeviceCount()).map((index) => ({ index, ...driver.getDeviceProperties(index) }));
  } catch (cause) {
    if (cause instanceof CudaDriverError && [CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE].includes(cause.result)) {
      return [];
    }
    throw new UnsupportedError(
      `The NVIDIA driver is installed but does not work (${getErrorMessage(cause)}). Check nvidia-smi and ` +
        "CUDA_VISIBLE_DEVICES, reboot if the driver was updated, or use device=cpu.",
      { cause },
    );
  }
}

/** Throws if the pinned libtorch cannot run on `gpu`. A copy named by DPWRITER_LIBTORCH is not checked. */
export function assertGpuSupported(gpu: NvidiaGpu, loadDriver: () => CudaDriver | undefined = loadCudaDriver): void {
  if (process.env.DPWRITER_LIBTORCH) return;
  const build = getPinnedBuild();
  const driver = loadDriver();
  if (!driver)
    throw new UnsupportedError("No NVIDIA driver (libcuda.so.1) is installed. Install one, or use device=cpu.");
  // The GPU is checked first, because updating the driver does not help one that has no kernels.
  assertKernelsAvailable(gpu, build);
  assertDriverCompatible(driver.getVersion(), build);
}

/** Machine code for compute capability X.y runs on X.z where z ≥ y. */
function assertKernelsAvailable(gpu: NvidiaGpu, { torchVersion, computeCapabilities }: PinnedBuild): void {
  const actual = gpu.computeCapability;
  if (computeCapabilities.some((target) => Math.floor(target) === Math.floor(actual) && target <= actual)) return;
  const targets = computeCapabilities.map((target) => target.toFixed(1)).join(", ");
  throw new UnsupportedError(
    `GPU ${gpu.index} (${gpu.name}) has compute capability ${actual.toFixed(1)}, but libtorch ${torchVersion} has ` +
      `kernels only for ${targets} and their later minor versions. Set DPWRITER_LIBTORCH to a build (2.11 or later) ` +
      "that supports this GPU, or use device=cpu.",
  );
}

/** By CUDA's minor version compatibility, machine code runs on any driver of its major version or a later one. */
function assertDriverCompatible(driverVersion: number, { torchVersion, cudaVersion }: PinnedBuild): void {
  const driverMajor = Math.floor(driverVersion / 1000);
  const driverMinor = Math.floor((driverVersion % 1000) / 10);
  const requiredMajor = Number.parseInt(cudaVersion, 10);
  if (driverMajor >= requiredMajor) return;
  const release = MIN_DRIVER_RELEASES[requiredMajor];
  throw new UnsupportedError(
    `The NVIDIA driver supports CUDA ${driverMajor}.${driverMinor}, but libtorch ${torchVersion} needs CUDA ` +
      `${requiredMajor}.0 or later. Update the driver${release ? ` to release ${release} or later` : ""}, set ` +
      `DPWRITER_LIBTORCH to a build (2.11 or later) for CUDA ${driverMajor}, or use device=cpu.`,
  );
}
