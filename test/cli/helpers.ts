import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { onTestFinished } from "vitest";
import { writeSiblingFile } from "../train/helpers.ts";

export const MAIN = join(import.meta.dirname, "../../src/cli/main.ts");

/** Starts `dpwriter run` on a config. `prefix` is a program that runs the rest of its arguments. */
export function startRun(config, args: string[] = [], prefix: string[] = []) {
  const file = writeSiblingFile(config, "config.json", JSON.stringify(config));
  const [program, ...rest] = [...prefix, process.execPath, MAIN, "run", file, ...args];
  const child = spawn(program, rest);
  onTestFinished(() => void child.kill("SIGKILL"));
  const result = Promise.all([once(child, "close"), text(child.stdout), text(child.stderr)]).then(
    ([[code], stdout, stderr]) => ({ code, stdout, stderr }),
  );
  async function waitUntilExists(path: string) {
    while (!existsSync(join(config.output, path))) {
      if (child.exitCode !== null) throw new Error((await result).stderr);
      await setTimeout(2);
    }
  }
  return { child, result, waitUntilExists };
}
