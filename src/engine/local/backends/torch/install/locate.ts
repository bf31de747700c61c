// Finds libtorch: the copy that DPWRITER_LIBTORCH names, or else the pinned build, which is installed on first use.
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { getErrorMessage, SettingError, UnsupportedError } from "../../../../../util/errors.ts";
import { resolveUserPath } from "../../../../../util/files.ts";
import { sum } from "../../../../../util/numbers.ts";
import { getCacheDirectory } from "../../../../../util/package.ts";
import type { JobOptions } from "../../../../../util/progress.ts";
import { installWheels, listMissingWheels } from "./install-wheels.ts";
import {
  findPinnedBuild,
  getPinnedBuild,
  getPlatformName,
  type LibtorchKind,
  type PinnedBuild,
  type PinnedWheel,
} from "./pinned-build.ts";

/** DPWRITER_LIBTORCH may name the library directory, a torch package or unpacked libtorch, or the parent of either. */
const LIBRARY_SUBDIRECTORIES = [".", "lib", "torch/lib", "libtorch/lib"];
const UNWRITABLE_ERROR_CODES = ["EACCES", "EPERM", "EROFS", "ENOTDIR", "ENOSPC", "EDQUOT"];

/**
 * Returns the directory that holds libtorch_cpu.so and, if `kind` is "cuda", libtorch_cuda.so. Both kinds share one
 * directory. The pinned libraries find their dependencies through their RPATHs, so nothing needs preloading.
 */
export async function locateLibtorch(kind: LibtorchKind, options: JobOptions): Promise<string> {
  options.signal?.throwIfAborted();
  const configuredPath = getConfiguredPath();
  if (configuredPath) return resolveConfiguredLibtorch(configuredPath, kind);
  const installedDirectory = findInstalledLibtorch(kind);
  if (installedDirectory) return installedDirectory;

  const build = getPinnedBuild();
  assertGlibc();
  const directory = getInstallDirectory(build);
  try {
    await installWheels(listRequiredWheels(build, kind), directory, options);
  } catch (cause) {
    options.signal?.throwIfAborted();
    if (!UNWRITABLE_ERROR_CODES.includes((cause as NodeJS.ErrnoException).code ?? "")) throw cause;
    const message = `Cannot install libtorch in ${directory} (${getErrorMessage(cause)})`;
    throw new SettingError(`${message}. Set DPWRITER_CACHE to a writable directory with free space.`, { cause });
  }
  return join(directory, "torch/lib");
}

/** The directory that `locateLibtorch` would return without a download, or undefined if it would download or throw. */
export function findInstalledLibtorch(kind: LibtorchKind): string | undefined {
  const configuredPath = getConfiguredPath();
  if (configuredPath) {
    const directory = findLibraryDirectory(configuredPath);
    return directory && supportsKind(directory, kind) ? directory : undefined;
  }
  const build = findPinnedBuild();
  if (!build) return undefined;
  const directory = getInstallDirectory(build);
  const isInstalled = listMissingWheels(listRequiredWheels(build, kind), directory).length === 0;
  return isInstalled ? join(directory, "torch/lib") : undefined;
}

/** The total size of the wheels that `locateLibtorch` would download; 0 if it would download none. */
export function getDownloadBytes(kind: LibtorchKind): number {
  const build = findPinnedBuild();
  if (!build || getConfiguredPath()) return 0;
  return sum(listMissingWheels(listRequiredWheels(build, kind), getInstallDirectory(build)).map((wheel) => wheel.size));
}

/** Outside Linux the setting has no effect, since the back end loads only ELF libraries. */
function getConfiguredPath(): string | undefined {
  const path = process.env.DPWRITER_LIBTORCH;
  return path && process.platform === "linux" ? resolveUserPath(path) : undefined;
}

function resolveConfiguredLibtorch(configuredPath: string, kind: LibtorchKind): string {
  const directory = findLibraryDirectory(configuredPath);
  if (!directory) {
    const reason = existsSync(configuredPath) ? "has no libtorch_cpu.so or lib/libtorch_cpu.so" : "does not exist";
    throw new SettingError(
      `DPWRITER_LIBTORCH: ${configuredPath} ${reason}. Set it to the directory of a torch package or an unpacked ` +
        "libtorch (2.11 or later), or unset it to let dpwriter download libtorch.",
    );
  }
  if (!supportsKind(directory, kind)) {
    throw new SettingError(
      `DPWRITER_LIBTORCH: ${directory} has no libtorch_cuda.so, so it is not a CUDA build. Set it to a CUDA build, ` +
        "unset it to let dpwriter download one, or use device=cpu.",
    );
  }
  return directory;
}

function findLibraryDirectory(path: string): string | undefined {
  const candidates = LIBRARY_SUBDIRECTORIES.map((subdirectory) => join(path, subdirectory));
  return candidates.find((directory) => existsSync(join(directory, "libtorch_cpu.so")));
}

function supportsKind(libraryDirectory: string, kind: LibtorchKind): boolean {
  return kind === "cpu" || existsSync(join(libraryDirectory, "libtorch_cuda.so"));
}

function listRequiredWheels(build: PinnedBuild, kind: LibtorchKind): PinnedWheel[] {
  return kind === "cpu" ? build.cpuWheels : [...build.cpuWheels, ...build.cudaWheels];
}

function getInstallDirectory(build: PinnedBuild): string {
  return join(getCacheDirectory(), "libtorch", `${build.torchVersion}-${getPlatformName()}`);
}

/** Avoids downloading manylinux wheels on a distribution that cannot load them, such as Alpine. */
function assertGlibc(): void {
  const mapsPath = "/proc/self/maps";
  if (!existsSync(mapsPath) || !readFileSync(mapsPath, "utf8").includes("/ld-musl-")) return;
  throw new UnsupportedError(
    "PyTorch's libtorch needs glibc, but this Node.js uses musl. Use a distribution with glibc, or the ggml back end.",
  );
}
