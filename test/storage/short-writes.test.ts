import { spawnSync } from "node:child_process";
import { readdirSync } from "node:fs";
import { dirname, join } from "node:path";
import { pathToFileURL } from "node:url";
import { expect, test } from "vitest";
import { MAIN } from "../cli/helpers.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { readText } from "./helpers.ts";

test.skipIf(process.platform === "win32")("a short write fails, and keeps the file's previous content", () => {
  const cwd = createTestDirectory({ "record.json": '"previous"' });
  // With SIGXFSZ ignored, the file size limit behaves as a full disk does.
  const script = `
    const { writeJson } = await import("${pathToFileURL(join(dirname(MAIN), "../util/files.ts"))}");
    process.removeAllListeners("SIGXFSZ").on("SIGXFSZ", () => {});
    await writeJson("record.json", "x".repeat(5000));`;
  const command = ['ulimit -f 1; exec "$@"', "sh", process.execPath, "--input-type=module", "--eval", script];
  const result = spawnSync("sh", ["-c", ...command], {
    cwd,
    encoding: "utf8",
    env: { ...process.env, NODE_DISABLE_COMPILE_CACHE: "1" },
  });
  expect(result).toMatchObject({ status: 1, stderr: expect.stringContaining("EFBIG") });
  expect(readText(cwd, "record.json")).toBe('"previous"');
  expect(readdirSync(cwd)).toEqual(["record.json"]);
});
