// The libtorch build that dpwriter downloads. scripts/pin-libtorch.mjs generates pins.json.
import { UnsupportedError } from "../../../../../util/errors.ts";
import pins from "./pins.json" with { type: "json" };

export type LibtorchKind = "cpu" | "cuda";

export interface PinnedWheel {
  /** The normalised project name on the package index. */
  project: string;
  filename: string;
  size: number;
  sha256: string;
  /** The total size of the files that are extracted from the wheel. */
  extractedSize: number;
}

export interface PinnedBuild {
  torchVersion: string;
  /** The CUDA toolkit that compiled the build, such as "13.2". */
  cudaVersion: string;
  /** The compute capabilities that the build has machine code for. It has no PTX. */
  computeCapabilities: number[];
  /** The wheels that libtorch_cpu.so links against, including its own. */
  cpuWheels: PinnedWheel[];
  /** The additional wheels that libtorch_cuda.so links against. */
  cudaWheels: PinnedWheel[];
}

const BUILDS_BY_PLATFORM: Partial<Record<string, PinnedBuild>> = pins;

export function getPlatformName(): string {
  return `${process.platform}-${process.arch}`;
}

export function findPinnedBuild(): PinnedBuild | undefined {
  return BUILDS_BY_PLATFORM[getPlatformName()];
}

export function getPinnedBuild(): PinnedBuild {
  const build = findPinnedBuild();
  if (build) return build;
  const advice = process.platform === "win32" ? "Run dpwriter under WSL 2, or use" : "Use";
  throw new UnsupportedError(
    `The torch back end supports Linux on x64 and arm64; this platform is ${getPlatformName()}. ` +
      `${advice} the ggml back end.`,
  );
}
