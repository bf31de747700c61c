// Installs pinned wheels into one directory with the layout of site-packages, which their RPATHs rely on.
import { readFileSync, statSync } from "node:fs";
import { mkdir, mkdtempDisposable, rm, statfs } from "node:fs/promises";
import { join } from "node:path";
import { downloadAndVerify } from "../../../../../util/download.ts";
import { LimitError } from "../../../../../util/errors.ts";
import { writeJson } from "../../../../../util/files.ts";
import { withBlockingLock } from "../../../../../util/lock.ts";
import { sum } from "../../../../../util/numbers.ts";
import type { JobOptions } from "../../../../../util/progress.ts";
import { extractWheel } from "./extract-wheel.ts";
import { createWheelSource, getPackageIndex } from "./package-index.ts";
import type { PinnedWheel } from "./pinned-build.ts";

const PROGRESS_TASK = "Downloading libtorch";

/** The wheels that have no manifest in `directory`, or whose files no longer match it. */
export function listMissingWheels(wheels: PinnedWheel[], directory: string): PinnedWheel[] {
  return wheels.filter((wheel) => !isWheelInstalled(wheel, directory));
}

/** Installs those of `wheels` that are missing from `directory`. Other processes wait, and an interrupted call resumes. */
export async function installWheels(wheels: PinnedWheel[], directory: string, options: JobOptions): Promise<void> {
  const lock = { lockfilePath: `${directory}.lock`, waiting: "Waiting for another process to install libtorch" };
  await withBlockingLock({ ...options, ...lock }, async () => {
    const missingWheels = listMissingWheels(wheels, directory);
    if (missingWheels.length === 0) return;
    // A killed process leaves its staging directory behind. Each process has its own, in case it loses the lock.
    const stagingRoot = join(directory, ".staging");
    await rm(stagingRoot, { recursive: true, force: true });
    await mkdir(stagingRoot, { recursive: true });
    await using stagingDirectory = await mkdtempDisposable(`${stagingRoot}/`);
    await downloadAndExtract(missingWheels, directory, join(stagingDirectory.path, "file"), options);
  });
}

async function downloadAndExtract(
  wheels: PinnedWheel[],
  directory: string,
  temporaryPath: string,
  { signal, onProgress }: JobOptions,
): Promise<void> {
  const index = getPackageIndex();
  await assertDiskSpace(wheels, directory);
  const total = sum(wheels.map((wheel) => wheel.size));
  const extractedSize = sum(wheels.map((wheel) => wheel.extractedSize));
  onProgress?.({
    type: "info",
    message:
      `Installing libtorch in ${directory}: ${formatGigabytes(total)} to download from ${index.url.origin}, ` +
      `${formatGigabytes(extractedSize)} on disk`,
  });

  let completedBytes = 0;
  function reportProgress(byteCount: number): void {
    onProgress?.({ type: "progress", task: PROGRESS_TASK, done: completedBytes + byteCount, total, unit: "bytes" });
  }
  for (const wheel of wheels) {
    const wheelPath = join(directory, wheel.filename);
    await downloadAndVerify(createWheelSource(index, wheel), wheelPath, { signal, onBytes: reportProgress });
    const fileSizes = await extractWheel(wheelPath, { outputDirectory: directory, temporaryPath, signal });
    // The manifest is written last: nothing would delete a wheel that outlived it.
    await rm(wheelPath);
    await writeJson(getManifestPath(wheel, directory), fileSizes);
    completedBytes += wheel.size;
  }
}

/** Only one wheel is on disk at a time, beside the files extracted so far. */
async function assertDiskSpace(wheels: PinnedWheel[], directory: string): Promise<void> {
  let [usedBytes, requiredBytes] = [0, 0];
  for (const wheel of wheels) {
    usedBytes += wheel.extractedSize - (getFileSize(join(directory, wheel.filename)) ?? 0);
    requiredBytes = Math.max(requiredBytes, usedBytes + wheel.size);
  }
  const { bavail, bsize, blocks } = await statfs(directory);
  // Some network file systems report no blocks at all.
  if (blocks === 0 || bavail * bsize >= requiredBytes) return;
  throw new LimitError(
    `Installing libtorch needs ${formatGigabytes(requiredBytes)} of disk space in ${directory}, but only ` +
      `${formatGigabytes(bavail * bsize)} is available. Free some space, or set DPWRITER_CACHE to another directory.`,
  );
}

function isWheelInstalled(wheel: PinnedWheel, directory: string): boolean {
  try {
    const fileSizes = JSON.parse(readFileSync(getManifestPath(wheel, directory), "utf8"));
    const paths = Object.keys(fileSizes);
    return paths.length > 0 && paths.every((path) => getFileSize(join(directory, path)) === fileSizes[path]);
  } catch {
    // Reinstalling the wheel replaces a missing or corrupt manifest.
    return false;
  }
}

function getManifestPath(wheel: PinnedWheel, directory: string): string {
  return join(directory, ".manifests", `${wheel.filename}.json`);
}

function getFileSize(path: string): number | undefined {
  return statSync(path, { throwIfNoEntry: false })?.size;
}

function formatGigabytes(byteCount: number): string {
  return `${(byteCount / 1e9).toFixed(2)} GB`;
}
