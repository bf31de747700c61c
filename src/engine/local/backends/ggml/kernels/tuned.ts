// The prebuilt x86-64 Linux kernels reach about 40% of the matmul speed of the same source built by a newer compiler.
// So the source is built once for this CPU, and that build is used if it passes the self-test and is faster.
import { hash } from "node:crypto";
import { readFile, stat } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { getErrorMessage } from "../../../../../util/errors.ts";
import { createVersionSchema, readOptionalJson, writeJson } from "../../../../../util/files.ts";
import { withBlockingLock } from "../../../../../util/lock.ts";
import { getCacheDirectory } from "../../../../../util/package.ts";
import type { JobOptions } from "../../../../../util/progress.ts";
import { BUILD_OPTIONS, buildKernels, findMissingTools } from "./build.ts";
import { findPrebuiltDirectories, PLATFORM, SOURCE_BUNDLE } from "./prebuilt.ts";
import { probeDevice } from "./probe.ts";

export interface Kernels {
  name: "tuned" | "prebuilt";
  directories: string[];
  /** The reason for this selection, for display. */
  note: string;
  /** Set if faster kernels should be possible, but are unavailable. */
  isFallback?: boolean;
}

const buildRecordSchema = z.object({
  version: createVersionSchema(1),
  tuned: z.boolean(),
  failed: z.boolean(),
  note: z.string(),
});
type BuildRecord = z.output<typeof buildRecordSchema>;

/** DPWRITER_KERNELS may be "prebuilt", or a directory with a build of the same ggml version. */
export async function selectCpuKernels(options: JobOptions & { rebuild?: boolean } = {}): Promise<Kernels> {
  const override = process.env.DPWRITER_KERNELS;
  const prebuilt: Kernels = {
    name: "prebuilt",
    directories: await findPrebuiltDirectories("cpu"),
    note: "set by DPWRITER_KERNELS",
  };
  if (override === "prebuilt") return prebuilt;
  if (override) return { ...prebuilt, name: "tuned", directories: [override] };
  if (PLATFORM !== "linux-x64") return { ...prebuilt, note: "only x86-64 Linux is known to gain from a native build" };

  const createFallback = (note: string): Kernels => ({ ...prebuilt, note, isFallback: true });
  const cacheDirectory = join(getCacheDirectory(), "kernels", await computeMachineKey());
  const recordPath = join(cacheDirectory, "verdict.json");
  const readRecord = async (): Promise<BuildRecord | undefined> =>
    options.rebuild ? undefined : readOptionalJson(recordPath, buildRecordSchema).catch(() => undefined);
  let record = await readRecord();
  if (!record) {
    const missingTools = findMissingTools();
    if (missingTools.length > 0) {
      const example = "on Debian or Ubuntu: apt install git cmake make g++";
      return createFallback(`install ${missingTools.join(" and ")} for kernels about twice as fast (${example})`);
    }
    try {
      const waiting = "Waiting for another process to build kernels for this CPU";
      record = await withBlockingLock({ ...options, lockfilePath: `${cacheDirectory}.lock`, waiting }, async () => {
        // Another process may have built them meanwhile.
        const currentRecord =
          (await readRecord()) ?? (await buildAndTest(cacheDirectory, prebuilt.directories, options));
        await writeJson(recordPath, currentRecord);
        return currentRecord;
      });
    } catch (error) {
      options.signal?.throwIfAborted();
      return createFallback(`faster kernels could not be cached (${getErrorMessage(error)}); set DPWRITER_CACHE`);
    }
  }
  const { tuned, note, failed } = record;
  if (tuned) return { name: "tuned", directories: [join(cacheDirectory, "lib")], note };
  return { ...prebuilt, note, isFallback: failed };
}

/** Machines may share a cache directory, and a build is specific to the CPU's features and the C library. */
async function computeMachineKey(): Promise<string> {
  const cpu = (await readFile("/proc/cpuinfo", "utf8")).match(/^flags.*/m)?.[0];
  const { header } = process.report.getReport() as { header: { glibcVersionRuntime?: string } };
  const parts = [cpu, header.glibcVersionRuntime, (await stat(SOURCE_BUNDLE)).size, BUILD_OPTIONS];
  return hash("sha256", JSON.stringify(parts)).slice(0, 16);
}

async function buildAndTest(
  cacheDirectory: string,
  prebuiltDirectories: string[],
  options: JobOptions,
): Promise<BuildRecord> {
  const { signal } = options;
  const createFailureRecord = (reason: string): BuildRecord => ({
    version: 1,
    tuned: false,
    failed: true,
    note: `faster kernels could not be built: ${reason}. "dpwriter doctor --rebuild" tries again`,
  });
  const libraryDirectory = join(cacheDirectory, "lib");
  try {
    await buildKernels(join(cacheDirectory, "work"), libraryDirectory, options);
  } catch (error) {
    signal?.throwIfAborted();
    return createFailureRecord(getErrorMessage(error));
  }
  const reference = await probeDevice("cpu", prebuiltDirectories, undefined, signal);
  const candidate = await probeDevice("cpu", [libraryDirectory], reference, signal);
  if (candidate.problem !== undefined) return createFailureRecord(candidate.problem);
  const speedup =
    reference.problem === undefined ? candidate.gigaflops / reference.gigaflops : Number.POSITIVE_INFINITY;
  return {
    version: 1,
    tuned: speedup > 1,
    failed: false,
    note: `a build for this CPU multiplies ${speedup.toFixed(1)} times as fast as the prebuilt one`,
  };
}
