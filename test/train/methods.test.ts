import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { run } from "../../src/pipeline/run.ts";
import { createEmbeddingResponse, setUpMockServer } from "../clients/openai/mock-server.ts";
import { createTinyConfig, TINY_EXAMPLES, TINY_THEMES, tinyQuality } from "../tiny-task.ts";
import {
  collectWarnings,
  createRlConfig,
  readGroups,
  readStageMetrics,
  readStageOutcome,
  writeSiblingFile,
} from "./helpers.ts";

/** Asserts a non-zero gradient at step 1, and a non-zero KL divergence from the reference at step 2. */
async function expectTraining(config, options = {}) {
  await run({ config, ...options });
  const [first, second] = await readStageMetrics(config);
  expect(first.grad_norm).toBeGreaterThan(0);
  expect(first["sampling/sampling_logp_difference/mean"]).toBeLessThan(1e-3);
  expect(second.kl).toBeGreaterThan(0);
  return { first, groups: readGroups(config), samples: readGroups(config).flatMap((group) => group.samples) };
}

async function startThemeEmbedder() {
  const themes = Object.keys(TINY_THEMES);
  const embedText = (text) => [0.1, ...themes.map((theme) => Number(text.includes(theme)))];
  const server = await setUpMockServer(({ body }) => createEmbeddingResponse(body.input.map(embedText)));
  return { url: server.url };
}

test("the default reward calls its embedder, and the paper's does not", async () => {
  const server = await setUpMockServer(({ body }) =>
    createEmbeddingResponse(body.input.map((_, i) => (i === 0 ? [1, 0] : [0, 1]))),
  );
  const reward = { semanticWeight: 1, embedder: { url: server.url } };
  await run({ config: await createRlConfig({ reward: { ...reward, preset: "paper" }, steps: 1 }) });
  expect(server.requests).toEqual([]);
  const { groups } = await expectTraining(await createRlConfig({ reward }));
  const diversities = groups[0].samples.flatMap(({ diversity }) => diversity ?? []);
  expect(diversities).toEqual([1, ...Array(diversities.length - 1).fill(0)]);
});

test.each([
  ["dpwriter", {}, 5],
  ["the paper's reward", { reward: { preset: "paper" } }, 5],
  ["K children of each parent", { branching: { perParent: 8 } }, 5],
  ["the embedding selector", { branching: { selector: "embedding" } }, 5],
  ["no selection", { branching: { selector: "none" } }, 5],
  ["no branching", { branching: { enabled: false } }, 0],
  ["no diversity reward", { reward: { diversityWeight: 0 } }, 5],
  ["the mean over sequences", { aggregation: "sequence-mean" }, 5],
  ["another temperature", { temperature: 0.6 }, 5],
  ...["grpo", "unlikeliness", "darling", "gapo"].map((method) => [method, { method }, 0]),
])("%s trains the tiny model", async (name, rl, roundCount) => {
  const embedder = await startThemeEmbedder();
  const equivalence = { type: "embedding", model: embedder, threshold: 0.9 };
  const { first, groups, samples } = await expectTraining(await createRlConfig(rl, { embedder, equivalence }));
  expect(first.kl).toBeCloseTo(0, 8);
  expect(groups.map((group) => group.rounds.length)).toEqual([roundCount, roundCount]);
  const isRewardQualityOnly = samples.every(({ problem, reward, quality }) => problem || reward === quality);
  if (name === "grpo" || name === "no diversity reward") expect(isRewardQualityOnly).toBe(true);
  expect(samples.some(({ diversity }) => diversity > 0)).toBe(name !== "grpo" && name !== "unlikeliness");
});

test("several updates on one batch move the policy far enough for its ratio to be clipped", async () => {
  const { first } = await expectTraining(await createRlConfig({ promptsPerUpdate: 1, passes: 2, learningRate: 1e-3 }));
  expect(first["clip_ratio/region_mean"]).toBeGreaterThan(0);
});

const TWO_ASPECTS = [
  { tag: "theme", label: "Goal:" },
  { tag: "voice", label: "Language:" },
];

test.each([
  ["plan", "lora", "dpwriter"],
  ["plan+reasoning", "full", "dpwriter"],
  ["reasoning", "lora", "grpo"],
  ["answer", "lora", "grpo"],
])("the layout %s trains with a user's aspects and %s weights", async (layout, mode, method) => {
  const config = await createTinyConfig({
    format: { layout, aspects: TWO_ASPECTS },
    tuning: { mode },
    sft: { steps: 70 },
    rl: { method },
  });
  const rows = TINY_EXAMPLES.map((row) => ({ ...row, plan: { theme: row.plan.goal, voice: row.plan.lang } }));
  config.sft.data = writeSiblingFile(config, "data.json", JSON.stringify(rows));
  const { first, samples } = await expectTraining(config);
  expect(first.kl).toBeCloseTo(0, 8);
  expect(first.well_formed).toBeGreaterThan(0.5);
  const { plan, reasoning } = samples.find(({ score }) => score > 10);
  expect(Object.keys(plan)).toEqual(layout.startsWith("plan") ? ["theme", "voice"] : []);
  expect(reasoning).toBe(layout.endsWith("reasoning") ? "so be it" : "");
});

test.each(["functions", "modules"])("a user's method, selector and scorer work as %s", async (form) => {
  const sources = {
    method: "({ samples }) => samples.map(({ quality }) => -quality)",
    selector: "(candidates) => candidates.map((_, i) => i)",
    quality: "({ answer }) => answer.length",
  };
  const config = await createRlConfig({ branching: { enabled: true } });
  const [method, selector, quality] = Object.entries(sources).map(([name, source]) =>
    writeSiblingFile(config, `${name}.mjs`, `export default ${source};`),
  );
  const load = async (path) => (await import(path)).default;
  const functions = { method: await load(method), selector: await load(selector), quality: await load(quality) };
  if (form === "modules") {
    config.rl.method = method;
    config.rl.branching.selector = selector;
    config.quality.path = quality;
  }
  const { groups, samples } = await expectTraining(config, form === "functions" ? functions : {});
  expect(groups[0].rounds[0].kept[0]).toBe(groups[0].rounds[0].candidates.findLastIndex(({ valid }) => valid));
  for (const { reward, answer } of samples.filter(({ problem }) => !problem)) expect(reward).toBe(-answer.length);
});

test("a module that cannot be loaded is found before the cold start", async () => {
  const config = await createTinyConfig({ rl: { method: "./absent.js" } });
  await expect(run({ config })).rejects.toThrow("absent.js");
  expect(await readStageMetrics(config, "sft")).toEqual([]);
});

test.each([
  ["most samples pass", ({ answer }) => Number(!answer.includes("king"))],
  ["every sample passes", () => 1],
])("the diversity weight changes the trained weights if %s", async (_, quality) => {
  const digests = [];
  for (const diversityWeight of [0, 0.6]) {
    const config = await createRlConfig({ steps: 1, groupSize: 8, reward: { calibrate: true, diversityWeight } });
    await run({ config, quality });
    const samples = readGroups(config).flatMap((group) => group.samples.filter(({ problem }) => !problem));
    for (const { score, quality, reward } of samples) {
      expect(quality > 10).toBe(score === 1);
      if (score === 0) expect(reward).toBe(quality);
    }
    digests.push((await readStageOutcome(config)).digests[0]);
  }
  expect(digests[0]).not.toBe(digests[1]);
});

test("the scorer sees only answers, and scores in 0..1 pass the threshold once calibrated", async () => {
  const seen: string[] = [];
  const quality = (item) => seen.push(item.answer) && tinyQuality(item) / 20;
  const config = await createRlConfig({ reward: { calibrate: true } });
  const { first, samples } = await expectTraining(config, { quality });
  expect(seen.filter((answer) => /[<>]|Goal and|so be it/.test(answer))).toEqual([]);
  expect(first.above_threshold).toBeGreaterThan(0);
  const { scale, offset } = JSON.parse(readFileSync(join(config.output, "rl/calibration.json"), "utf8"));
  expect(samples[0].quality).toBe(scale * samples[0].score + offset);
});

test("a diversity reward that stays off is reported", async () => {
  const { warnings, onProgress } = collectWarnings();
  await run({ config: await createRlConfig({ steps: 3, groupSize: 2 }), quality: () => 0.5, onProgress });
  expect(warnings).toEqual([expect.stringContaining("the diversity reward is off")]);
});

test("samples that all reach the token limit give a warning, and no gradient", async () => {
  const { warnings, onProgress } = collectWarnings();
  const config = await createRlConfig({ method: "grpo", steps: 1 }, { limits: { responseTokens: 10 } });
  await run({ config, onProgress });
  expect(await readStageMetrics(config)).toMatchObject([
    { "completions/clipped_ratio": 1, well_formed: 0, loss: 0, grad_norm: 0 },
  ]);
  expect(warnings[0]).toContain("raise limits.responseTokens");
});

test("a step with no scores is empty, and a scorer that keeps failing stops the run with its work saved", async () => {
  const config = await createRlConfig({ steps: 9, promptsPerStep: 1, groupSize: 2 });
  await expect(run({ config, quality: () => Number.NaN })).rejects.toThrow("gave no score in 3 steps");
  const rows = await readStageMetrics(config);
  expect(rows).toMatchObject([{ unscored: 1 }, { unscored: 1 }]);
  expect(rows[0]).not.toHaveProperty("loss");
  await run({ config, overrides: ["rl.steps=3"], quality: tinyQuality });
  const resumed = await readStageMetrics(config);
  expect(resumed.slice(0, 2)).toEqual(rows);
  expect(resumed[2].kl).toBeCloseTo(0, 8);
});
