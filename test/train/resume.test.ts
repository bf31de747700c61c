import { appendFileSync, cpSync, readFileSync, renameSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { afterEach, expect, test, vi } from "vitest";
import { rl, run, sft } from "../../src/pipeline/run.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { lockRun } from "../../src/run/directory.ts";
import { InputError } from "../../src/util/errors.ts";
import { expectError } from "../expect-error.ts";
import { createTemporaryDirectory, writeTinyModel } from "../tiny-model.ts";
import { createTinyConfig, getTinyRun, tinyQuality } from "../tiny-task.ts";
import {
  createAbortAtStep,
  createRlConfig,
  listCheckpointNames,
  readStageMetrics,
  readStageOutcome,
  writeSiblingFile,
} from "./helpers.ts";

afterEach(() => vi.useRealTimers());

const QUICK_RL = { steps: 1, promptsPerStep: 1, groupSize: 2, method: "grpo" };
const createSftConfig = (sft, overrides = {}) =>
  createTinyConfig({ rl: undefined, sft: { batchSize: 1, ...sft }, ...overrides });

/** Compares an uninterrupted run with one that is aborted and resumed after each step in `stops`. */
async function expectExactResume(config, stage, stops) {
  const interrupted = { ...config, output: await createTemporaryDirectory() };
  await run({ config });
  for (const step of stops) {
    await expect(
      run({ config: interrupted, ...createAbortAtStep(stage === "rl" ? "RL" : "Cold start", step) }),
    ).rejects.toThrow("Stopped");
    expect(listCheckpointNames(interrupted, stage).at(-1)).toBe(`step-00000${step}`);
  }
  await run({ config: interrupted });
  expect(await readStageOutcome(interrupted, stage)).toEqual(await readStageOutcome(config, stage));
}

// An epoch ends at step 4 of the cold start, and at every second step of RL.
test.each(["lora", "full"])("a resumed cold start is bit-identical (%s)", async (mode) => {
  await expectExactResume(await createSftConfig({ steps: 10, batchSize: 8 }, { tuning: { mode } }), "sft", [4, 5]);
});

test.each(["lora", "full"])("resumed RL is bit-identical (%s)", async (mode) => {
  const trainColdStart = async () =>
    (await sft({ config: await createSftConfig({ steps: 80, batchSize: 4 }, { tuning: { mode } }) })).output;
  const model = mode === "lora" ? await getTinyRun() : await trainColdStart();
  const settings = { steps: 10, groupSize: 2, promptsPerUpdate: 1, schedule: "cosine", branching: { branchFactor: 4 } };
  const config = await createRlConfig(
    { ...settings, reward: { calibrate: mode === "lora" } },
    { model, tuning: { mode } },
  );
  config.rl.validation = { prompts: config.rl.prompts, every: 5, samples: 2 };
  await expectExactResume(config, "rl", [4, 5]);
});

test("a template's date stays as it was on the first day", async () => {
  const model = await writeTinyModel({ style: "llama3" });
  const config = await createSftConfig({ steps: 2 }, { model, limits: { promptTokens: 256, responseTokens: 512 } });
  vi.useFakeTimers({ toFake: ["Date"], now: Date.now() });
  const today = new Date().toISOString().slice(0, 10);
  await expect(run({ config, ...createAbortAtStep("Cold start", 1) })).rejects.toThrow("Stopped");
  vi.setSystemTime(Date.now() + 86_400_000);
  // Other ids would change the data's digest, and the resume would be rejected.
  const { sft } = await run({ config });
  expect(JSON.parse(readFileSync(join(sft, "checkpoint.json"), "utf8"))).toMatchObject({ date: today, step: 2 });
});

test("a changed resume is rejected with the difference, and a longer one continues", async () => {
  const config = await createRlConfig(QUICK_RL);
  await run({ config });
  const changed = run({ config, overrides: ["seed=1", "rl.klWeight=0.1"] });
  await expectError(
    changed,
    "ERR_OUTPUT_CONFLICT",
    /seed was 0, and is now 1\n {2}rl.klWeight was 0.04, and is now 0.1\n/,
  );
  const prompts = writeSiblingFile(config, "other.jsonl", '{"prompt": "write a poem"}');
  await expectError(
    run({ config, overrides: [`rl.prompts=${prompts}`] }),
    "ERR_OUTPUT_CONFLICT",
    "digest of the prompts",
  );
  await expectError(
    run({ config, quality: tinyQuality }),
    "ERR_OUTPUT_CONFLICT",
    'functions was unset, and is now "quality"',
  );
  await run({ config, overrides: ["rl.steps=4", "rl.saveEvery=1"] });
  expect(listCheckpointNames(config)).toEqual(["step-000003", "step-000004"]);
  await expectError(run({ config }), "ERR_OUTPUT_CONFLICT", "past the 1");
});

test("a server's URL and transport settings may change, but its model may not", async () => {
  const config = await createRlConfig(QUICK_RL, { embedder: { url: "http://127.0.0.1:1", model: "a" } });
  const result = await run({ config });
  expect(await run({ config, overrides: ["embedder.url=http://127.0.0.1:2", "embedder.concurrency=1"] })).toEqual(
    result,
  );
  await expectError(run({ config, overrides: ["embedder.model=b"] }), "ERR_OUTPUT_CONFLICT", "embedder.model was");
});

test("changed weights in the base model's directory are rejected", async () => {
  const config = await createSftConfig(
    { steps: 1 },
    { model: await writeTinyModel(), limits: { responseTokens: 512 } },
  );
  await run({ config });
  await writeTinyModel({ directory: config.model, seed: 1 });
  await expectError(run({ config }), "ERR_OUTPUT_CONFLICT", "digest of the base model.model.safetensors was");
});

test("RL starts only from a finished cold start, which cannot change afterwards", async () => {
  const config = await createTinyConfig({
    sft: { steps: 2, batchSize: 1, schedule: "constant", warmup: 0 },
    rl: QUICK_RL,
  });
  await expectError(rl({ config }), "ERR_OUTPUT_CONFLICT", 'step 0 of 2: run "dpwriter sft" first');
  await expect(run({ config, ...createAbortAtStep("Cold start", 1) })).rejects.toThrow("Stopped");
  await expectError(rl({ config }), "ERR_OUTPUT_CONFLICT", "step 1 of 2");
  await expectError(
    run({ config: await createRlConfig(QUICK_RL, { model: config.output }) }),
    "ERR_INVALID_SETTING",
    "is unfinished",
  );
  await sft({ config });
  await rl({ config, overrides: ["limits.responseTokens=90"] });
  await expectError(run({ config, overrides: ["sft.steps=9"] }), "ERR_OUTPUT_CONFLICT", "RL has already started");
  expect(listCheckpointNames(config, "sft")).toEqual(["step-000001", "step-000002"]);
});

test("validation keeps the best checkpoint, however old", async () => {
  const config = await createRlConfig({ ...QUICK_RL, steps: 5, saveEvery: 1, keepCheckpoints: 1 });
  config.rl.validation = { prompts: config.rl.prompts, every: 2, samples: 2, temperature: 0 };
  let done = 0;
  const quality = () => [0, 1, 0, 3, 2][done];
  const onProgress = (event) => {
    if (event.task === "RL") done = event.done;
  };
  const { best } = await run({ config, quality, onProgress });
  expect((await readStageMetrics(config)).map((row) => row.eval_quality)).toEqual([undefined, 1, undefined, 3, 2]);
  expect([basename(best), listCheckpointNames(config, "rl/best"), listCheckpointNames(config)]).toEqual([
    "step-000004",
    ["step-000004"],
    ["step-000005"],
  ]);
  const changed = run({ config, quality, overrides: ["rl.steps=6", "rl.validation.samples=3"] });
  await expectError(changed, "ERR_OUTPUT_CONFLICT", "rl.validation.samples was 2");
});

test("a run that was moved or copied opens, and resumes at its new path", async () => {
  const config = await createTinyConfig({ sft: { steps: 1, batchSize: 1 }, rl: QUICK_RL });
  await run({ config });
  const moved = `${config.output}-moved`;
  const copy = `${config.output}-copy`;
  renameSync(config.output, moved);
  cpSync(moved, copy, { recursive: true });
  await run({ config: join(copy, "config.yaml"), overrides: ["rl.steps=2"] });
  await using registry = new ModelRegistry();
  const readStep = async (model) => (await registry.openGenerator(model)).located.checkpoint.metadata.step;
  expect([await readStep(moved), await readStep(copy)]).toEqual([1, 2]);
});

test("a damaged file is named, and a partial line of metrics is dropped", async () => {
  const original = await createRlConfig({ ...QUICK_RL, reward: { calibrate: true } });
  await run({ config: original });
  async function resumeAfter(file, damage) {
    const config = { ...original, output: await createTemporaryDirectory() };
    cpSync(original.output, config.output, { recursive: true });
    damage(join(config.output, file));
    return run({ config, overrides: ["rl.steps=2"] });
  }
  const truncate = (path) => truncateSync(path, 20);
  const bumpVersion = (path) => writeFileSync(path, readFileSync(path, "utf8").replace('"version": 1', '"version": 2'));
  const cases = [
    ...["run.json", "rl/stage.json", "rl/calibration.json", "rl/step-000001/checkpoint.json"].map((file) => [
      file,
      truncate,
      bumpVersion,
    ]),
    ...["rl/stage.json", "rl/calibration.json", "rl/step-000001/checkpoint.json"].map((file) => [file, rmSync]),
    ...["weights", "optimizer"].map((name) => [`rl/step-000001/${name}.safetensors`, truncate, rmSync]),
    ["rl/metrics.jsonl", (path) => appendFileSync(path, "nonsense\n")],
  ];
  for (const [file, ...damages] of cases) {
    for (const damage of damages) {
      const error = await resumeAfter(file, damage).catch((error) => error);
      expect(error, file).toBeInstanceOf(InputError);
      expect(error.message).toContain(basename(file));
    }
  }
  const result = await resumeAfter("rl/metrics.jsonl", (path) => appendFileSync(path, '{"step":2,"rew'));
  expect(await readStageMetrics(result)).toMatchObject([{ step: 1 }, { step: 2 }]);
});

test("a directory of other files, or one that has a writer, is rejected", async () => {
  await expectError(
    run({ config: await createTinyConfig({ output: await writeTinyModel() }) }),
    "ERR_OUTPUT_CONFLICT",
    "is not a run",
  );
  const config = await createTinyConfig();
  const unlock = await lockRun(config.output, () => {});
  await expect(run({ config }).finally(unlock)).rejects.toThrow("another process is writing this run");
});
