// Selects the back end for a device: libtorch for NVIDIA GPUs, and ggml for everything else.

import { getCudaIndex } from "../../util/device.ts";
import { SettingError } from "../../util/errors.ts";
import type { JobOptions } from "../../util/progress.ts";
import type { Backend } from "./backend.ts";
import { listNvidiaGpus } from "./backends/torch/install/nvidia-driver.ts";
import { getThreadCount, type LocalSettings } from "./settings.ts";

/** A back end and one of its devices. Only ggml has `auto`, which it resolves when it loads. */
export type Target =
  | { backend: "torch"; device: "cpu" | `cuda:${number}` }
  | { backend: "ggml"; device: "auto" | "cpu" | "metal" | "vulkan" };

const ggmlDevices = new WeakMap<Backend, Target["device"]>();

export async function openBackend(settings: LocalSettings, options: JobOptions): Promise<Backend> {
  const { backend, device } = resolveTarget(settings);
  if (settings.backend && settings.backend !== backend) {
    throw new SettingError(
      `local.backend=${settings.backend} cannot run on device=${settings.device}: torch supports cpu and cuda, and ggml supports cpu, metal and vulkan`,
    );
  }
  if (backend === "torch") {
    const { openTorchBackend } = await import("./backends/torch/open-backend.ts");
    return openTorchBackend(getCudaIndex(device), getThreadCount(settings), options);
  }
  const { GgmlBackend } = await import("./backends/ggml/backend.ts");
  const { openDevice } = await import("./backends/ggml/open-device.ts");
  const ggmlDevice = await openDevice({ device, threads: settings.threads }, options);
  const ggmlBackend = new GgmlBackend(ggmlDevice);
  ggmlDevices.set(ggmlBackend, ggmlDevice.kind);
  return ggmlBackend;
}

/** `backend` decides only for `cpu` and `auto`, which both back ends support. Loads neither library. */
export function resolveTarget({ backend, device }: Pick<LocalSettings, "backend" | "device">): Target {
  if (device === "metal" || device === "vulkan") return { backend: "ggml", device };
  if (device !== "auto" && device !== "cpu") return { backend: "torch", device: `cuda:${getCudaIndex(device) ?? 0}` };
  if (device === "auto" && backend !== "ggml" && hasNvidiaGpu()) return { backend: "torch", device: "cuda:0" };
  return backend === "torch" ? { backend, device: "cpu" } : { backend: "ggml", device };
}

/** The device that ggml opened for `backend`, which is never `auto`; undefined for libtorch. */
export function getGgmlDevice(backend: Backend): Target["device"] | undefined {
  return ggmlDevices.get(backend);
}

/** libtorch is available for Linux alone. DPWRITER_KERNELS names CPU kernels, so it keeps `auto` on the CPU. */
function hasNvidiaGpu(): boolean {
  return process.platform === "linux" && !process.env.DPWRITER_KERNELS && listNvidiaGpus().length > 0;
}
