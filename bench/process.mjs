import { spawn } from "node:child_process";
import { readFile } from "node:fs/promises";
import { basename } from "node:path";

/** Returns a function that returns the child's peak resident memory so far, in bytes. Linux only. */
export function watchMemory(child) {
  let peak = Number.NaN;
  const timer = setInterval(async () => {
    const status = await readFile(`/proc/${child.pid}/status`, "utf8").catch(() => "");
    peak = Number(status.match(/VmHWM:\s*(\d+)/)?.[1]) * 1024 || peak;
  }, 50);
  child.on("close", () => clearInterval(timer));
  return () => peak;
}

/**
 * Starts one side of a workload. `finish` writes `input` to its stdin and returns its last line, which is JSON, with
 * its peak resident memory. `timeoutSeconds` counts from the call of `finish`.
 */
export function startMeasurement(command, args, env = {}) {
  const child = spawn(command, args, { env: { ...process.env, BENCH_STARTED: Date.now() / 1000, ...env } });
  const getPeakMemory = watchMemory(child);
  const output = { stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"]) {
    child[name].on("data", (data) => {
      output[name] += data;
    });
  }
  // A child that exits before it reads its input is reported by its exit status.
  child.stdin.on("error", () => {});
  const failure = new Promise((resolve) => {
    child.on("error", (error) => resolve(error.message));
    child.on("close", (code, signal) => resolve(code === 0 ? undefined : (signal ?? `exit code ${code}`)));
  });
  const cancel = () => child.kill("SIGKILL");
  async function finish(input, timeoutSeconds) {
    child.stdin.end(input);
    const timer = timeoutSeconds && setTimeout(cancel, 1000 * timeoutSeconds);
    const cause = await failure;
    clearTimeout(timer);
    if (!cause) return { memory: getPeakMemory(), ...JSON.parse(output.stdout.trim().split("\n").at(-1)) };
    const summary = child.killed ? `timeout after ${timeoutSeconds} s` : cause;
    throw new Error(`${basename(args[0])} failed (${summary})\n${output.stderr.slice(-2000)}`);
  }
  return { finish, cancel };
}

/** Runs one side of a workload. Its last line is JSON with `seconds`. */
export const runMeasurement = (command, args, env) => startMeasurement(command, args, env).finish();
