import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { getErrorMessage } from "../../../../../util/errors.ts";
import { resolveEntryPoint } from "../../../../../util/package.ts";
import type { DeviceKind } from "../runtime/device.ts";

/** On a CPU, `gigaflops` is measured on one thread. */
export type ProbeResult =
  { description: string; results: number[]; gigaflops: number; problem?: undefined } | { problem: string };

const SELF_TEST_PATH = resolveEntryPoint(import.meta.dirname, "self-test");
/** Allows for 16-bit rounding of log-probabilities near −5. */
const TOLERANCE = 0.15;

/** Runs the self-test in a child process. Results that differ from `reference` are reported as a `problem`. */
export async function probeDevice(
  kind: DeviceKind,
  directories: readonly string[],
  reference?: ProbeResult,
  signal?: AbortSignal,
): Promise<ProbeResult> {
  if (directories.length === 0) return { problem: "no build of ggml for it is installed" };
  try {
    const { stdout } = await promisify(execFile)(process.execPath, [SELF_TEST_PATH, kind, ...directories], {
      signal,
      timeout: 180_000,
    });
    const actual: ProbeResult = JSON.parse(stdout.trim().split("\n").at(-1) as string);
    if (actual.problem !== undefined || !reference || reference.problem !== undefined) return actual;
    const matchesReference = actual.results.every(
      (value, i) => value !== null && Math.abs(value - reference.results[i]) < TOLERANCE,
    );
    return matchesReference ? actual : { problem: "its results differ from the prebuilt CPU kernels'" };
  } catch (error) {
    signal?.throwIfAborted();
    if ((error as { killed?: boolean }).killed) return { problem: "its self-test timed out after 180 seconds" };
    const reason = getErrorMessage(error).match(/^\w*Error.*|.*GGML_ASSERT.*/m)?.[0] ?? "it crashed";
    return { problem: `its self-test failed: ${reason}` };
  }
}
