import type { JobOptions } from "../util/progress.ts";
import type { ProgressDisplay } from "./progress.ts";
import { writeStdout } from "./stdout.ts";
import { stripControlCharacters } from "./text.ts";

export type Api = typeof import("../index.ts") & typeof import("../pipeline/internal.ts");

export const STOPPING_MESSAGE = "Stopping and saving. Press Ctrl-C again to exit immediately.";
/** npm forwards the terminal's SIGINT, so one Ctrl-C can arrive twice within this time. */
const DUPLICATE_SIGNAL_MS = 500;

/** Runs one API call, with progress on stderr and the result on stdout. Ctrl-C aborts the call's signal. */
export async function runJob<T>(
  flags: { json?: boolean },
  formatResult: (result: T) => string,
  job: (api: Api, options: JobOptions, display: ProgressDisplay) => Promise<T>,
): Promise<void> {
  const { ProgressDisplay } = await import("./progress.ts");
  const api = { ...(await import("../index.ts")), ...(await import("../pipeline/internal.ts")) };
  const controller = new AbortController();
  using display = new ProgressDisplay();
  using _listener = listenForInterrupt(() => {
    display.show({ type: "info", message: STOPPING_MESSAGE });
    controller.abort(Object.assign(new Error("Interrupted. Run the same command to resume."), { name: "Interrupted" }));
  });
  const result = await job(api, { signal: controller.signal, onProgress: (event) => display.show(event) }, display);
  display.clear();
  writeStdout(`${flags.json ? JSON.stringify(result, null, 2) : stripControlCharacters(formatResult(result))}\n`);
}

/** Calls `onInterrupt` at the first SIGINT or SIGTERM, and exits the process at the second. */
export function listenForInterrupt(onInterrupt: () => void): Disposable {
  let firstSignalTime: number | undefined;
  function handleSignal(): void {
    if (firstSignalTime === undefined) {
      firstSignalTime = Date.now();
      onInterrupt();
    } else if (Date.now() - firstSignalTime > DUPLICATE_SIGNAL_MS) process.exit(130);
  }
  process.on("SIGINT", handleSignal).on("SIGTERM", handleSignal);
  return { [Symbol.dispose]: () => process.off("SIGINT", handleSignal).off("SIGTERM", handleSignal) };
}
