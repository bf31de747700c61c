import { expect, test } from "vitest";
import { run } from "../../src/pipeline/run.ts";
import { mean } from "../../src/util/numbers.ts";
import { tinyQuality } from "../tiny-task.ts";
import { createRlConfig, readStageMetrics } from "./helpers.ts";

// The cold start is already as diverse as the task allows, so DPWriter's reward can rise only through quality.
const quality = (item) => tinyQuality(item) + (/^the .* tonight$/.test(item.answer) ? 15 : 0);

// Rounding differs between CPUs, and RL amplifies the differences, so the assertions use the mean of several seeds.
async function trainAndMeasure(method: string) {
  const runs = [];
  for (const seed of [0, 1, 2, 3]) {
    const config = await createRlConfig(
      { method, steps: 30, promptsPerStep: 2, groupSize: 4, learningRate: 3e-4 },
      { seed },
    );
    config.check = { prompts: config.rl.prompts, samples: 8, temperature: 1, topP: 1, show: 4 };
    const { measures, drafts } = (await run({ config, quality })).check;
    const rewards = (await readStageMetrics(config)).map(({ reward }) => reward);
    runs.push({
      rise: mean(rewards.slice(-15)) - mean(rewards.slice(0, 3)),
      gain: measures.quality.change.value,
      distinct: measures.distinct.after.value,
      wellFormed: measures.wellFormed.after.value,
      themes: mean(drafts.map(({ samples }) => new Set(samples.map(({ answer }) => answer.split(" ")[1])).size)),
    });
  }
  return Object.fromEntries(Object.keys(runs[0]).map((key) => [key, mean(runs.map((result) => result[key]))]));
}

// Quality and diversity are measured on unbranched samples, so DPWriter passes only if the model itself stays diverse.
test("reward rises under both methods, and only GRPO collapses", async () => {
  const grpo = await trainAndMeasure("grpo");
  const dpwriter = await trainAndMeasure("dpwriter");
  for (const { rise, gain, wellFormed } of [grpo, dpwriter]) {
    expect(rise).toBeGreaterThan(0);
    expect(gain).toBeGreaterThan(0);
    expect(wellFormed).toBeGreaterThan(0.85);
  }
  expect(dpwriter.distinct).toBeGreaterThan(1.3 * grpo.distinct);
  expect(dpwriter.themes).toBeGreaterThan(grpo.themes + 1);
});
