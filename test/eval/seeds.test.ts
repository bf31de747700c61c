import { cp } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import { openResultCache } from "../../src/eval/harness/result-cache.ts";
import { summarizeModels } from "../../src/eval/summary.ts";
import { compare } from "../../src/pipeline/compare/compare.ts";
import { run } from "../../src/pipeline/run.ts";
import { mean, range } from "../../src/util/numbers.ts";
import { expectError } from "../expect-error.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import { createRlConfig } from "../train/helpers.ts";

test("a pooled row's interval covers the variance of its seeds", () => {
  const createModelResults = (gain: number) => ({
    model: `${gain}`,
    perPrompt: range(20).map((i) => ({ id: `${i}`, values: { score: i + gain } })),
  });
  const [, pooled] = summarizeModels([0, -1, 1, 3].map(createModelResults), [[0], [1, 2, 3]]);
  const { value, low, high } = pooled.differences.score;
  // Three draws of one seed have a chance of 1 in 27, which is above 2.5%.
  expect([value, low, high]).toEqual([expect.closeTo(1, 9), expect.closeTo(-1, 9), expect.closeTo(3, 9)]);
});

test("a directory of seeds is one row, and a directory of different methods is rejected", async () => {
  const directory = await createTemporaryDirectory();
  async function trainAndScore(seed: number, method: string) {
    const config = await createRlConfig({ method, steps: 1 }, { seed, output: join(directory, `${seed}`) });
    config.eval = [{ benchmark: "custom", prompts: config.rl.prompts, samples: 4, seed, embedder: false }];
    return (await run({ config })).evaluations[0].metrics.score.value;
  }
  const scores = [await trainAndScore(0, "grpo"), await trainAndScore(1, "grpo")];
  const [{ rows }] = (await compare({ runs: [directory] })).benchmarks;
  expect(rows).toMatchObject([{ seeds: 2, metrics: { score: { value: expect.closeTo(mean(scores), 9) } } }]);
  await cp(join(directory, "1"), join(directory, "copy"), { recursive: true });
  await expectError(compare({ runs: [directory] }), "ERR_INVALID_SETTING", "copy", "same seed");
  await trainAndScore(2, "dpwriter");
  await expectError(compare({ runs: [directory] }), "ERR_INVALID_SETTING", join(directory, "2"), "differ");
});

test("a batch computes each uncached item once, and caches no failure", async () => {
  const cache = await openResultCache(join(await createTemporaryDirectory(), "cache.jsonl"));
  const computedBatches: number[][] = [];
  const doubleItems = async (items: number[]) => {
    computedBatches.push(items);
    return items.map((item) => (item < 0 ? undefined : 2 * item));
  };
  expect(await cache.getOrComputeMany([0, 1, 1, -1], String, doubleItems)).toEqual([0, 2, 2, undefined]);
  expect(await cache.getOrComputeMany([2, 0, -1], String, doubleItems)).toEqual([4, 0, undefined]);
  expect(computedBatches).toEqual([
    [0, 1, -1],
    [2, -1],
  ]);
  await cache.close();
});
