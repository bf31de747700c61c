import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { compare, evaluate, exportModel, run, write } from "../../src/index.ts";
import { readMetrics } from "../../src/run/metrics.ts";
import { copyReleasedRuns, EXPECTED } from "./released-runs.ts";

const local = { device: "cpu", threads: 1, precision: "f32" } as const;

async function writeGreedyAnswer(model: string, options = {}) {
  const pinned = { goal: "tell about one fox", info: "show that fox closely" };
  const sampling = { n: 1, temperature: 0, planTemperature: 0, maxTokens: 48 };
  const { drafts } = await write({ model, prompt: "write a poem", pinned, local, ...sampling, ...options });
  return drafts[0].answer;
}

test("a LoRA run that release 0.1.0 interrupted during RL resumes", async () => {
  const output = join(copyReleasedRuns(), "lora");
  const storedMetrics = await readMetrics(join(output, "rl"));
  const result = await run({ config: join(output, "config.yaml") });
  expect(result).toMatchObject({ sft: join(output, "sft/step-000250"), rl: join(output, "rl/step-000003") });
  const metrics = await readMetrics(join(output, "rl"));
  expect(metrics.slice(0, -1)).toEqual(storedMetrics);
  // The KL divergence would be 0 if RL had restarted from the cold start's weights.
  expect(metrics[2].kl).toBeGreaterThan(1e-5);
  expect(metrics[2].well_formed).toBeGreaterThanOrEqual(0.5);
  expect(metrics[2].eval_reward).toBeGreaterThan(0);
});

test("a full-weights run that release 0.1.0 interrupted during the cold start resumes with that release's losses", async () => {
  const output = join(copyReleasedRuns(), "full");
  const result = await run({ config: join(output, "config.yaml") });
  const resumedLosses = (await readMetrics(join(output, "sft"))).slice(110).map(({ loss }) => loss);
  expect(resumedLosses).toEqual(EXPECTED.full.resumedLosses.map((loss) => expect.closeTo(loss, 4)));
  expect(result.rl).toBe(join(output, "rl/step-000003"));
});

test.each(["lora", "full"])("release 0.1.0's %s run writes the same answer", async (name) => {
  expect(await writeGreedyAnswer(join(copyReleasedRuns(), name))).toBe(EXPECTED[name].answer);
});

test.each([
  ["lora", "peft"],
  ["lora", "merged"],
  ["full", "merged"],
] as const)("release 0.1.0's %s run exports to %s, and the export writes the same answer", async (name, format) => {
  const root = copyReleasedRuns();
  const { output } = await exportModel({ model: join(root, name), format, output: join(root, "export") });
  expect(await writeGreedyAnswer(output)).toBe(EXPECTED[name].answer);
});

test.each(["lora", "full"])(
  "release 0.1.0's %s run exports to GGUF, and llama.cpp writes the same answer",
  async (name) => {
    const root = copyReleasedRuns();
    const { output } = await exportModel({
      model: join(root, name),
      format: "gguf",
      type: "f32",
      output: join(root, "export"),
    });
    const { aspects } = JSON.parse(readFileSync(join(root, name, "sft/stage.json"), "utf8")).settings.format;
    expect(await writeGreedyAnswer(join(output, "model.gguf"), { trained: true, aspects })).toBe(EXPECTED[name].answer);
  },
);

test("release 0.1.0's evaluations compare with each other and with a new one", async () => {
  const root = copyReleasedRuns();
  const runs = ["lora", "full", "new"].map((name) => join(root, name));
  await evaluate({
    model: runs[0],
    output: runs[2],
    benchmark: "custom",
    prompts: join(root, "prompts.jsonl"),
    quality: { type: "fluency", model: "dpwriter-test/tiny" },
    embedder: false,
    samples: 4,
    maxTokens: 48,
    local,
  });
  const { benchmarks, report } = await compare({ runs, report: join(root, "report.html") });
  const readScore = (directory) =>
    JSON.parse(readFileSync(join(directory, "eval/custom/result.json"), "utf8")).metrics.score.value;
  expect(benchmarks).toMatchObject([{ name: "custom", prompts: 4 }]);
  expect(benchmarks[0].rows.map(({ metrics }) => metrics.score.value)).toEqual(
    runs.map((directory) => expect.closeTo(readScore(directory), 6)),
  );
  expect(readFileSync(report, "utf8")).toContain("the moon has pale thin light");
});
