// Builds ggml for this CPU, from the source that node-llama-cpp ships.
import { spawn, spawnSync } from "node:child_process";
import { appendFile, copyFile, cp, rm } from "node:fs/promises";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import type { JobOptions } from "../../../../../util/progress.ts";
import { PREFETCH_LIBRARY } from "../runtime/binding.ts";
import { SOURCE_BUNDLE } from "./prebuilt.ts";

const TOOLS = { git: "git", CMake: "cmake", Make: "make", "a C++ compiler": process.env.CXX?.split(" ")[0] || "c++" };
const CMAKE_OPTIONS = [
  "CMAKE_BUILD_TYPE=Release",
  "CMAKE_BUILD_RPATH_USE_ORIGIN=ON",
  "GGML_NATIVE=ON",
  "GGML_OPENMP=OFF",
  "GGML_CCACHE=OFF",
  "LLAMA_BUILD_COMMON=OFF",
  "LLAMA_ALL_WARNINGS=OFF",
];

/** GCC options for the matmul kernel. Tuned for AMD cores, it reloads f32 operands and is 25% slower. */
const MATMUL_OPTIONS = ["-mtune=skylake"];
/** For the second build. Prefetching weights speeds up memory-bound matmuls (few tokens), and slows down others. */
const PREFETCH_OPTIONS = [
  "-fprefetch-loop-arrays",
  "--param=prefetch-latency=20000",
  "--param=simultaneous-prefetches=10000",
  "--param=prefetch-min-insn-to-mem-ratio=1",
  "--param=min-insn-to-prefetch-ratio=1",
  // Unrolled, the inner loop prefetches once for each cache line rather than four times.
  "--param=max-unrolled-insns=1000",
];
/** Everything but the source that determines a build. It is hashed into the cache key. */
export const BUILD_OPTIONS = [CMAKE_OPTIONS, MATMUL_OPTIONS, PREFETCH_OPTIONS];

function formatMatmulRule(options: readonly string[]): string {
  return `
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_property(SOURCE ggml-cpu/llamafile/sgemm.cpp APPEND PROPERTY COMPILE_OPTIONS ${options.join(" ")})
endif()
`;
}

export function findMissingTools(): string[] {
  return Object.entries(TOOLS).flatMap(([name, command]) => (spawnSync(command, ["--version"]).error ? name : []));
}

/** Builds in `workDirectory`, which is removed afterwards, and copies the libraries to `libraryDirectory`. */
export async function buildKernels(
  workDirectory: string,
  libraryDirectory: string,
  { signal, onProgress }: JobOptions,
): Promise<void> {
  let done = 0;
  function reportProgress(percent: number): void {
    done = Math.max(done, percent);
    onProgress?.({ type: "progress", task: "Building kernels for this CPU, once", done, total: 100, unit: "percent" });
  }
  const runCommand = (command: string, ...args: string[]): Promise<void> =>
    new Promise((resolve, reject) => {
      const child = spawn(command, args, { signal, stdio: ["ignore", "pipe", "pipe"] });
      let stderrTail = "";
      child.stdout.on("data", (data) => {
        const percent = `${data}`.match(/\[ *(\d+)%\]/)?.[1];
        if (percent) reportProgress(Math.min(99, Number(percent)));
      });
      child.stderr.on("data", (data) => {
        stderrTail = `${stderrTail}${data}`.slice(-2000);
      });
      child.on("error", reject).on("close", (code) => {
        if (code === 0) resolve();
        else
          reject(new Error(`${command} failed (${stderrTail.match(/.*error.*/i)?.[0].trim() ?? `exit code ${code}`})`));
      });
    });

  const sourceDirectory = join(workDirectory, "source");
  const buildDirectory = join(workDirectory, "build");
  const removeDirectory = (directory: string): Promise<void> => rm(directory, { recursive: true, force: true });
  /** A second call appends its options to the first call's, and recompiles only the matmul kernel. */
  async function buildLibraries(matmulOptions: readonly string[]): Promise<void> {
    await appendFile(join(sourceDirectory, "ggml", "src", "CMakeLists.txt"), formatMatmulRule(matmulOptions));
    await runCommand(
      "cmake",
      "-S",
      sourceDirectory,
      "-B",
      buildDirectory,
      ...CMAKE_OPTIONS.map((option) => `-D${option}`),
    );
    await runCommand("cmake", "--build", buildDirectory, "--target", "ggml", "--parallel", `${availableParallelism()}`);
  }
  reportProgress(0);
  try {
    await removeDirectory(workDirectory);
    await runCommand("git", "clone", "--quiet", SOURCE_BUNDLE, sourceDirectory);
    await buildLibraries(MATMUL_OPTIONS);
    await removeDirectory(libraryDirectory);
    await cp(join(buildDirectory, "bin"), libraryDirectory, { recursive: true, verbatimSymlinks: true });
    await buildLibraries(PREFETCH_OPTIONS);
    await copyFile(join(buildDirectory, "bin", "libggml-cpu.so"), join(libraryDirectory, PREFETCH_LIBRARY));
    reportProgress(100);
  } finally {
    await removeDirectory(workDirectory);
  }
}
