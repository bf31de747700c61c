import { statSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { LocalPolicy } from "../../src/engine/local/policy.ts";
import { dryRun } from "../../src/pipeline/dry-run.ts";
import { run, sft } from "../../src/pipeline/run.ts";
import { readRunRecord } from "../../src/run/directory.ts";
import { writeTinyModel } from "../tiny-model.ts";
import { createTinyConfig } from "../tiny-task.ts";
import { createAbortAtStep, createRlConfig, listCheckpointNames, readStageMetrics } from "../train/helpers.ts";
import { startRun } from "./helpers.ts";

test("a running command locks the run directory, and Ctrl-C saves every finished step", async () => {
  const config = await createRlConfig({ steps: 1e5, saveEvery: 1e5, promptsPerStep: 1, groupSize: 2 });
  const { child, result, waitUntilExists } = startRun(config);
  await waitUntilExists("rl/rollouts/step-000002.jsonl");
  await expect(run({ config })).rejects.toThrow("another process");
  child.kill("SIGINT");
  expect(await result).toMatchObject({ code: 130, stderr: expect.stringContaining("Run the same command") });
  const finishedStepCount = (await readStageMetrics(config)).length;
  expect(listCheckpointNames(config).map((name) => Number(name.slice(5)))).toEqual([finishedStepCount]);

  const { code, stdout } = await startRun(config, [`rl.steps=${finishedStepCount + 1}`, "--json"]).result;
  expect([code, Number(JSON.parse(stdout).rl.slice(-6))]).toEqual([0, finishedStepCount + 1]);
});

test("the cold start alone, and its dry run, do not load RL's reward model", async () => {
  const config = await createTinyConfig({ sft: { steps: 1 }, quality: { type: "model", model: "./no-reward-model" } });
  const estimate = await dryRun({ config, only: "sft" });
  expect([estimate.sft.steps, estimate.rl]).toEqual([1, undefined]);
  expect((await sft({ config })).sft).toMatch(/step-000001$/);
  await expect(dryRun({ config })).rejects.toThrow("no-reward-model");
});

test("the memory estimate counts the reward's embedder", async () => {
  const embedder = join(import.meta.dirname, "..", "scoring", "fixtures", "bert");
  const getWeightBytes = async (semanticWeight: number) =>
    (await dryRun({ config: await createRlConfig({ reward: { semanticWeight, embedder } }) })).memory.parts.weights;
  const addedBytes = (await getWeightBytes(1)) - (await getWeightBytes(0));
  expect(addedBytes / statSync(join(embedder, "model.safetensors")).size).toBeCloseTo(0.95, 1);
});

test("the memory estimate counts a local judge", async () => {
  const model = await writeTinyModel();
  const getWeightBytes = async (overrides) =>
    (await dryRun({ config: await createRlConfig({}, overrides) })).memory.parts.weights;
  const addedBytes = (await getWeightBytes({ quality: { type: "judge", model } })) - (await getWeightBytes({}));
  expect(addedBytes / statSync(join(model, "model.safetensors")).size).toBeCloseTo(1, 0.5);
});

test("running out of memory in a backward pass keeps the finished steps", async () => {
  const config = await createTinyConfig({ sft: { steps: 5, saveEvery: 100 } });
  const { backward } = LocalPolicy.prototype;
  const spy = vi.spyOn(LocalPolicy.prototype, "backward");
  onTestFinished(() => spy.mockRestore());
  spy
    .mockImplementationOnce(backward)
    .mockImplementationOnce(backward)
    .mockRejectedValueOnce(new Error("out of memory"));
  await expect(sft({ config })).rejects.toThrow("out of memory");
  expect(listCheckpointNames(config, "sft")).toEqual(["step-000002"]);
});

test("a run that cannot fit is rejected, with suggested changes", async () => {
  const config = await createTinyConfig({ sft: { steps: 1 }, local: { memory: 0.1 } });
  await expect(sft({ config })).rejects.toThrow(/needs about .* GB of memory.* You could /);
});

test("RL plans its execution limits again after a cold start that was started alone", async () => {
  const config = await createTinyConfig({ sft: { steps: 2, batchSize: 1 }, rl: { steps: 1, promptsPerStep: 1 } });
  await expect(sft({ config, ...createAbortAtStep("Cold start", 1) })).rejects.toThrow("Stopped");
  const readMergeSetting = async () => (await readRunRecord(config.output)).sizes.merges;
  expect(await readMergeSetting()).toBe(false);
  await run({ config });
  expect(await readMergeSetting()).toBe(true);
});

test("a quality function also scores a custom benchmark, and its scores are not stored", async () => {
  const config = await createRlConfig({ steps: 1 }, { quality: { type: "model", model: "./no-reward-model" } });
  config.eval = [{ benchmark: "custom", prompts: config.rl.prompts, limit: 1, samples: 2, embedder: false }];
  for (const value of [7, 8]) {
    const { evaluations } = await run({ config, quality: () => value });
    expect(evaluations).toMatchObject([{ metrics: { score: { value } }, setup: { scorer: "a function" } }]);
  }
});

test("an unknown setting exits with 2", async () => {
  const result = await startRun(await createRlConfig(), ["rl.stpes=1"]).result;
  expect(result).toMatchObject({ code: 2, stdout: "", stderr: expect.stringContaining("rl.stpes") });
});
