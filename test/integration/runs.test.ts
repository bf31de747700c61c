import { execFileSync } from "node:child_process";
import { rmSync, watch } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { findCheckpoint } from "../../src/model/checkpoint/metadata.ts";
import { run } from "../../src/pipeline/run.ts";
import { openMetrics } from "../../src/run/metrics.ts";
import { createRandom } from "../../src/util/random.ts";
import { startRun } from "../cli/helpers.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import {
  createRlConfig,
  listCheckpointNames,
  readStageMetrics,
  readStageOutcome,
  writeSiblingFile,
} from "../train/helpers.ts";

const SHORT = { method: "grpo", promptsPerStep: 1, groupSize: 2, saveEvery: 1, keepCheckpoints: 1 };

test("50 kills at random moments lose no checkpoint, and change no bit of the result", async () => {
  const config = await createRlConfig({ ...SHORT, steps: 1e5 });
  const random = createRandom("kills");
  let saved = 0;
  for (let kill = 0; kill < 50; kill++) {
    const { child, result, waitUntilExists } = startRun(config);
    await waitUntilExists("rl");
    // Kill times are counted in file system events, so that they cover every phase of a save on any machine.
    let changesLeft = 1 + Math.floor(24 * random());
    const watcher = watch(join(config.output, "rl"), () => --changesLeft === 0 && child.kill("SIGKILL"));
    expect((await result.finally(() => watcher.close())).code).toBeNull();
    // Avoids waiting for the lock to become stale.
    rmSync(join(config.output, ".lock"), { recursive: true });
    const step = (await findCheckpoint(config.output))?.metadata.step ?? 0;
    expect(step).toBeGreaterThanOrEqual(Math.max(saved, (await readStageMetrics(config)).length - 1));
    saved = step;
  }
  expect(saved).toBeGreaterThan(2);
  const unbroken = { ...config, output: await createTemporaryDirectory() };
  for (const each of [config, unbroken]) await run({ config: each, overrides: [`rl.steps=${saved + 1}`] });
  expect(await readStageOutcome(config)).toEqual(await readStageOutcome(unbroken));
});

test("a failed checkpoint write exits with 1 and keeps the previous checkpoint", async () => {
  const config = await createRlConfig({ ...SHORT, steps: 1 });
  await run({ config });
  // A limit on file size makes the write fail part of the way, as a full disk does. Its signal is ignored.
  const ignoring = writeSiblingFile(config, "ignore.cjs", 'process.on("SIGXFSZ", () => {});');
  const limited = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", "env", `NODE_OPTIONS=-r ${ignoring}`];
  const result = await startRun(config, ["rl.steps=2"], limited).result;
  expect(result).toMatchObject({ code: 1, stderr: expect.stringContaining("could not be saved") });
  expect(listCheckpointNames(config)).toEqual(["step-000001"]);
  await run({ config, overrides: ["rl.steps=2"] });
  expect(await readStageMetrics(config)).toMatchObject([{ step: 1 }, { step: 2 }]);
});

const READ_EVENTS = `
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
print(json.dumps({tag: [[e.step, e.value] for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}))
`;

test("TensorBoard reads the events, without the steps that a resume ran again", async () => {
  const python = process.env.DPWRITER_TEST_PYTHON;
  if (!python) throw new Error("Set DPWRITER_TEST_PYTHON to a Python with tensorboard");
  const directory = await createTemporaryDirectory();
  const first = await openMetrics(directory, 0);
  for (const step of [1, 300, 301, 302]) await first.add({ step, loss: step / 4 });
  await setTimeout(2);
  await (await openMetrics(directory, 300)).add({ step: 301, loss: -1.5, eval_reward: 2 });
  const { "train/loss": loss, ...rest } = JSON.parse(
    execFileSync(python, ["-c", READ_EVENTS, directory], { encoding: "utf8" }),
  );
  expect(loss.flat()).toEqual([1, 0.25, 300, 75, 301, -1.5]);
  expect(rest).toEqual({ "eval/reward": [[301, 2]] });
});
