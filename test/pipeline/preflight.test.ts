import { existsSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { dryRun } from "../../src/pipeline/dry-run.ts";
import { run } from "../../src/pipeline/run.ts";
import { createErrorResponse, setUpMockServer } from "../clients/openai/mock-server.ts";
import { expectError } from "../expect-error.ts";
import { createTestDirectory, expectInputError } from "../model/scratch.ts";
import { getFixturePath } from "../scoring/helpers.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import { createTinyConfig, getTinyTask } from "../tiny-task.ts";
import { createAbortAtStep } from "../train/helpers.ts";

const { model, prompts } = await getTinyTask();
const emptyDirectory = await createTemporaryDirectory();
const customBenchmark = { benchmark: "custom", prompts, embedder: false };

test.each([
  ["a reward model that is a causal model", { quality: { type: "model", model } }, model],
  ["a scoring judge that does not exist", { quality: { type: "judge", model: "./no-judge" } }, "no-judge"],
  [
    "an embedder that does not exist",
    { embedder: "./no-embedder", rl: { branching: { selector: "embedding" } } },
    "no-embedder",
  ],
  [
    "a benchmark's wrong directory",
    { eval: [{ benchmark: "novelty-bench", path: emptyDirectory, embedder: false }] },
    "expected a copy",
  ],
  ["a benchmark's missing prompts", { eval: [{ ...customBenchmark, prompts: "./no-prompts.csv" }] }, "no-prompts.csv"],
])("%s is found before the cold start", async (_, settings, message) => {
  const config = await createTinyConfig({ sft: { steps: 1 }, ...settings });
  await expect(run({ config })).rejects.toThrow(message);
  expect(existsSync(join(config.output, "sft"))).toBe(false);
});

test("an embedder that cannot read the prompts is rejected before training, wherever the run would use it", async () => {
  const embedder = getFixturePath("bert");
  const chinesePrompts = join(createTestDirectory({ "prompts.jsonl": { instruction: "写一首诗" } }), "prompts.jsonl");
  for (const settings of [
    { rl: { prompts: chinesePrompts, reward: { semanticWeight: 0.5, embedder } } },
    {
      rl: { prompts: chinesePrompts, method: "darling" },
      equivalence: { type: "embedding", model: embedder, threshold: 0.9 },
    },
    { eval: [{ benchmark: "custom", prompts: chinesePrompts, embedder }] },
  ]) {
    const config = await createTinyConfig({ sft: { steps: 1 }, ...settings });
    await expectInputError(run({ config }), 'cannot read the text that begins "写一首诗"');
    expect(existsSync(join(config.output, "sft"))).toBe(false);
  }
});

test("a judge that rejects the key is found before the cold start, and the run continues once it accepts it", async () => {
  let acceptsKey = false;
  const { url, requests } = await setUpMockServer(() => (acceptsKey ? "OK" : createErrorResponse(401, "Wrong key")));
  const stage = { ...customBenchmark, judge: { url, model: "mock" }, limit: 1, samples: 1, maxTokens: 4 };
  const config = await createTinyConfig({ sft: { steps: 1 }, rl: undefined, eval: [stage] });
  await expect(run({ config })).rejects.toThrow("Wrong key");
  expect(existsSync(join(config.output, "sft"))).toBe(false);
  acceptsKey = true;
  await expect(run({ config, ...createAbortAtStep("Cold start", 0) })).rejects.toThrow("Stopped");
  const requestCount = requests.length;
  await expect(run({ config, ...createAbortAtStep("Cold start", 0) })).rejects.toThrow("Stopped");
  expect(requests.length).toBe(requestCount);
});

test("a dry run reads the held-out prompts too", async () => {
  const config = await createTinyConfig({ check: { prompts: "./no-prompts.csv" } });
  await expect(dryRun({ config })).rejects.toThrow("no-prompts.csv");
});

test("a mistyped run is not looked up on the hub, and a file cannot be the output", async () => {
  await expect(run({ config: await createTinyConfig({ model: "runs/mistyped" }) })).rejects.toThrow("no such run");
  await expectError(
    run({ config: await createTinyConfig({ output: prompts }) }),
    "ERR_OUTPUT_CONFLICT",
    "cannot be the run directory",
  );
});
