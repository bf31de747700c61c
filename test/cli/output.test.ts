import { spawnSync } from "node:child_process";
import { join } from "node:path";
import { expect, test } from "vitest";
import { createTestDirectory } from "../model/scratch.ts";
import { getTinyTask } from "../tiny-task.ts";
import { createRlConfig } from "../train/helpers.ts";
import { MAIN, startRun } from "./helpers.ts";

test.skipIf(process.platform === "win32").each([[["data", "inspect", "rows.txt", "--json"]], [["write", "--help"]]])(
  "%j fails if its output does not fit in the file that stdout is redirected to",
  (args) => {
    const cwd = createTestDirectory({ "rows.txt": "Write a poem.\n".repeat(100) });
    const runWithLimit = (blockCount) =>
      spawnSync("sh", ["-c", `ulimit -f ${blockCount}; exec "$@" > out`, "sh", process.execPath, MAIN, ...args], {
        cwd,
        encoding: "utf8",
        // Node writes its compile cache at exit, which would exceed the limit and kill the process with SIGXFSZ.
        env: { ...process.env, NODE_DISABLE_COMPILE_CACHE: "1" },
      });
    expect(runWithLimit(1)).toMatchObject({
      status: 1,
      stderr: expect.stringContaining("could not be written to stdout"),
    });
    expect(runWithLimit(1000).status).toBe(0);
  },
);

test("a dry run that does not fit in memory states what it needs", async () => {
  const { code, stderr } = await startRun(await createRlConfig(), ["local.memory=0.1", "--dry-run"]).result;
  expect(code).toBe(2);
  expect(stderr).toContain("needs about 0.4 GB");
});

test("a check in which no sample was scored prints no NaN", async () => {
  const { prompts } = await getTinyTask();
  const directory = createTestDirectory({
    "held-out.txt": "write unseen\n",
    "score.mjs":
      'export default ({ prompt, answer }) => (prompt.instruction === "write unseen" ? undefined : answer.length)',
  });
  const config = await createRlConfig(
    { prompts, steps: 1, method: "grpo" },
    {
      quality: { type: "module", path: join(directory, "score.mjs") },
      check: { prompts: join(directory, "held-out.txt"), samples: 2 },
    },
  );
  const { stdout, stderr } = await startRun(config).result;
  expect(stdout, stderr).toMatch(/^Quality +- +- +-$/m);
  expect(stdout).not.toMatch(/NaN|undefined/);
});
