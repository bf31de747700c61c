// Interrupted runs that release 0.1.0 wrote: see fixtures/make-release-runs.mjs.
import { cpSync, globSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished, vi } from "vitest";
import { createTestDirectory } from "../model/scratch.ts";

const FIXTURE_DIRECTORY = join(import.meta.dirname, "../fixtures/release-0.1.0");

/** What the release itself computed from the runs. */
export const EXPECTED = JSON.parse(readFileSync(join(FIXTURE_DIRECTORY, "expected.json"), "utf8"));

/** Copies the runs, `lora` and `full`, for the current test, and points the hub cache at their base model. */
export function copyReleasedRuns() {
  const root = createTestDirectory();
  cpSync(FIXTURE_DIRECTORY, root, { recursive: true });
  const portableRoot = root.replaceAll("\\", "/");
  for (const path of globSync("**/*.{json,yaml}", { cwd: root }).map((name) => join(root, name))) {
    writeFileSync(path, readFileSync(path, "utf8").replaceAll("__FIXTURE_ROOT__", portableRoot));
  }
  vi.stubEnv("HF_HUB_CACHE", join(root, "hub"));
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  onTestFinished(() => void vi.unstubAllEnvs());
  return root;
}
