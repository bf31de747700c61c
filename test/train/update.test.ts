import { expect, test } from "vitest";
import { createBatches, getLearningRateScale } from "../../src/train/schedule.ts";
import { grpoUpdate } from "../../src/train/update.ts";
import { range } from "../../src/util/numbers.ts";
import { closeTo } from "../method/helpers.ts";

const SETTINGS = { clip: 0.2, klWeight: 0, aggregation: "token-mean", temperature: 1, passes: 1 };

const createSample = (length: number, advantage?: number) => ({
  advantage,
  trace: { tokens: range(length + 1), trained: range(length, 1), logprobs: Array(length).fill(-1) },
});

/** Each update's gradients, under a trainer whose log-probabilities rise by 0.1 with every step. */
async function computeGradients(groups, settings = {}) {
  const updates = [];
  let pending = [];
  const getLogprob = () => -1 + 0.1 * updates.length;
  const trainer = {
    logprobs: async (sequences, { under }) =>
      sequences.map(({ trained }) => trained.map(() => (under ? -2 : getLogprob()))),
    async backward(sequences, gradient) {
      pending = sequences.flatMap(({ trained }, i) => trained.map((_, t) => gradient(i, t, getLogprob())));
    },
    step: async ({ divisor }) => ({ applied: updates.push(pending.map((value) => value / divisor)) > 0 }),
  };
  await grpoUpdate(trainer, groups, { ...SETTINGS, ...settings }, {});
  return updates;
}

test("the token mean divides by all sampled tokens, and the sequence mean by N times each length", async () => {
  const groups = [[createSample(1, 1), createSample(9), createSample(3, -1)]];
  expect(await computeGradients(groups)).toEqual([closeTo([-1 / 4, 1 / 4, 1 / 4, 1 / 4])]);
  expect(await computeGradients(groups, { aggregation: "sequence-mean" })).toEqual([
    closeTo([-1 / 2, 1 / 6, 1 / 6, 1 / 6]),
  ]);
  expect(await computeGradients([[createSample(1, 0)]], { klWeight: 0.5 })).toEqual([
    closeTo([0.5 * (1 - Math.exp(-1))]),
  ]);
});

test("every update's ratio is relative to the sampling policy", async () => {
  const updates = await computeGradients([[createSample(1, 1)], [createSample(1, -1)]], {
    promptsPerUpdate: 1,
    passes: 2,
  });
  // The third ratio, e^0.2, is outside the clip range.
  expect(updates.flat()).toEqual(closeTo([-1, Math.exp(0.1), 0, Math.exp(0.3)]));
});

test("groups with no scored sample make no update", async () => {
  expect(await computeGradients([[createSample(2), createSample(2)]], { klWeight: 0.04 })).toEqual([]);
});

test("each epoch has every row once, in a different order", () => {
  const { stepCount, getBatch } = createBatches(range(10), 4, { epochs: 2 }, 7);
  const first = range(3, 1).flatMap(getBatch);
  const second = range(3, 4).flatMap(getBatch);
  expect([stepCount, first.toSorted(), second.toSorted()]).toEqual([6, range(10), range(10)]);
  expect(first).not.toEqual(second);
});

test("the learning rate warms up and decays, and is never 0", () => {
  const getScales = (schedule) => range(6).map((update) => getLearningRateScale(update, 6, { schedule, warmup: 0.34 }));
  expect(getScales("linear")).toEqual(closeTo([1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25]));
  expect(getScales("cosine")[4]).toBeCloseTo(0.5);
});

test("forced tags get the cold start's loss, whatever the advantage, and do not count in the mean", async () => {
  const trace = { tokens: range(6), trained: [2, 5], logprobs: [-1, -1], scaffold: [1, 4] };
  const groups = [[{ trace, advantage: -3 }]];
  expect(await computeGradients(groups, { formatWeight: 0.5 })).toEqual([closeTo([-1 / 4, 3 / 2, -1 / 4, 3 / 2])]);
  expect(await computeGradients(groups, { formatWeight: 0 })).toEqual([closeTo([3 / 2, 3 / 2])]);
});
