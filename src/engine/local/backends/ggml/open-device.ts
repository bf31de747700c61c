import { existsSync } from "node:fs";
import { availableParallelism } from "node:os";
import { UnsupportedError } from "../../../../util/errors.ts";
import type { JobOptions } from "../../../../util/progress.ts";
import { getThreadCount } from "../../settings.ts";
import { findPrebuiltDirectories, PLATFORM } from "./kernels/prebuilt.ts";
import { type ProbeResult, probeDevice } from "./kernels/probe.ts";
import { selectCpuKernels } from "./kernels/tuned.ts";
import { detectF16Operands } from "./operand-range.ts";
import { type Ggml, getLoadedGgml, loadGgml } from "./runtime/binding.ts";
import { Device, type DeviceKind, listDevices } from "./runtime/device.ts";

/** In the order of preference. */
export const GPU_KINDS: DeviceKind[] = PLATFORM.startsWith("mac") ? ["metal"] : ["vulkan"];

const devices = new Map<string, Device>();

/** Devices stay open for the life of the process, and engines share them. */
export async function openDevice(
  settings: { device: DeviceKind | "auto"; threads?: number },
  options: JobOptions = {},
): Promise<Device> {
  const loadedGgml = getLoadedGgml();
  const { ggml, kind } = loadedGgml
    ? { ggml: loadedGgml, kind: settings.device }
    : await loadKernels(settings.device, options);
  const openedKind = devices.values().next().value?.kind ?? "cpu";
  const info = listDevices(ggml).find((device) => device.kind === (kind === "auto" ? openedKind : kind));
  if (!info) {
    const hint = loadedGgml ? "This process has loaded ggml for another device" : '"dpwriter doctor" lists the devices';
    throw new UnsupportedError(`No ${kind} device was found. ${hint}`);
  }
  const threadCount = getThreadCount(settings);
  const key = `${info.kind} ${threadCount}`;
  const device = devices.getOrInsertComputed(key, () => new Device(ggml, info, { threadCount }));
  await detectF16Operands(device);
  const detail = info.kind === "cpu" ? `${threadCount} thread${threadCount === 1 ? "" : "s"}` : info.kind;
  options.onProgress?.({ type: "info", message: `Device: ${device.description}, ${detail}` });
  return device;
}

async function loadKernels(
  requested: DeviceKind | "auto",
  options: JobOptions,
): Promise<{ ggml: Ggml; kind: DeviceKind }> {
  const kind = requested === "auto" ? await selectDeviceKind(options) : requested;
  if (requested !== "auto" && kind !== "cpu" && !process.env.DPWRITER_KERNELS)
    await assertSelfTestPasses(kind, options.signal);
  const kernels = kind === "cpu" ? await selectCpuKernels(options) : undefined;
  if (kernels?.isFallback)
    options.onProgress?.({ type: "warning", message: `Using the prebuilt kernels: ${kernels.note}` });
  const [directory] = kernels?.directories ?? (await findPrebuiltDirectories(kind));
  if (!directory)
    throw new UnsupportedError(`No ggml build for ${kind} on ${PLATFORM}: install the optional dependencies`);
  return { ggml: loadGgml(directory), kind };
}

/** Whether the device exists but failed the self-test. */
function hasFailedSelfTest({ problem = "" }: ProbeResult): boolean {
  return /self-test|differ/.test(problem);
}

/** A faulty driver computes incorrect results without reporting an error. */
async function assertSelfTestPasses(kind: DeviceKind, signal?: AbortSignal): Promise<void> {
  const cpu = await probeDevice("cpu", await findPrebuiltDirectories("cpu"), undefined, signal);
  const gpu = await probeDevice(kind, await findPrebuiltDirectories(kind), cpu, signal);
  if (hasFailedSelfTest(gpu))
    throw new UnsupportedError(`The ${kind} device is unusable: ${gpu.problem}. Set device=cpu`);
}

/** The first GPU that passes the self-test and is faster than the CPU, or else the CPU. */
async function selectDeviceKind({ signal, onProgress }: JobOptions): Promise<DeviceKind> {
  const mayHaveGpu = process.platform !== "linux" || ["/dev/nvidiactl", "/dev/dri", "/dev/dxg"].some(existsSync);
  if (!mayHaveGpu || process.env.DPWRITER_KERNELS) return "cpu";
  const cpu = await probeDevice("cpu", await findPrebuiltDirectories("cpu"), undefined, signal);
  for (const kind of GPU_KINDS) {
    const gpu = await probeDevice(kind, await findPrebuiltDirectories(kind), cpu, signal);
    if (isFasterThan(gpu, cpu)) return kind;
    if (hasFailedSelfTest(gpu)) onProgress?.({ type: "warning", message: `Not using ${kind}: ${gpu.problem}` });
  }
  return "cpu";
}

export function isFasterThan(gpu: ProbeResult, cpu: ProbeResult): boolean {
  return (
    gpu.problem === undefined && (cpu.problem !== undefined || gpu.gigaflops > cpu.gigaflops * availableParallelism())
  );
}
