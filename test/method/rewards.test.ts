import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { createDarling } from "../../src/method/algorithms/darling.ts";
import { createDpwriter } from "../../src/method/algorithms/dpwriter.ts";
import { createGapo } from "../../src/method/algorithms/gapo.ts";
import { grpo } from "../../src/method/algorithms/grpo.ts";
import { unlikeliness } from "../../src/method/algorithms/unlikeliness.ts";
import { calibrate, fitCalibration } from "../../src/method/calibration.ts";
import { advantagesOf, computeGroupRewards } from "../../src/method/group.ts";
import { combineRewards, computeExclusiveNgramRatios, diversityReward } from "../../src/method/reward.ts";
import { detectLanguage, tokenizeWords } from "../../src/method/text.ts";
import { closeTo, createSample, DEFAULT_REWARD, SEEDED, WORKED_EXAMPLES } from "./helpers.ts";

const prompt = { instruction: "Write a line." };
const computeTextRatios = (answers, preset) => computeExclusiveNgramRatios(answers.map(tokenizeWords), preset);
const PAPER = { ...DEFAULT_REWARD, preset: "paper" } as const;

const haveCommonEnd = async (_prompt, pairs) =>
  pairs.map(([a, b]) => [0, -1].some((end) => a.split(" ").at(end) === b.split(" ").at(end)));

describe.each([
  ["grpo", grpo],
  ["dpwriter", createDpwriter(DEFAULT_REWARD)],
  ["dpwriter, paper", createDpwriter(PAPER)],
  ["unlikeliness", unlikeliness],
  ["darling", createDarling(haveCommonEnd)],
  ["gapo", createGapo(haveCommonEnd)],
])("%s", (name, method) => {
  const preset = name.includes("paper") ? "paper" : "default";

  test("gives the worked examples' rewards and advantages", async () => {
    for (const { answers, qualities, logprobs, broken: malformed, expected } of WORKED_EXAMPLES.groups) {
      const drafts = [
        ...answers.map((answer, i) => createSample(answer, qualities[i], { logprob: logprobs[i] })),
        ...malformed.map((answer) => createSample(answer, undefined, { problem: "broken" })),
      ];
      const rewards = (await computeGroupRewards(prompt, drafts, method.reward, preset)).map(({ reward }) => reward);
      expect(rewards).toEqual(closeTo(expected[name].rewards));
      expect(advantagesOf(rewards, method.scalesAdvantages)).toEqual(closeTo(expected[name].advantages));
    }
  });

  test("gives any group finite, centred advantages, and leaves out only the unscored", async () => {
    const draft = fc.record({
      answer: fc.oneof(fc.lorem(), fc.string({ unit: "grapheme" })),
      quality: fc.option(fc.double({ min: -99, max: 99, noNaN: true }), { nil: undefined }),
      problem: fc.constantFrom(undefined, undefined, "broken"),
    });
    const property = fc.property(fc.array(draft, { minLength: 1, maxLength: 8 }), async (drafts) => {
      const samples = drafts.map(({ answer, quality, problem }) => createSample(answer, quality, { problem }));
      const rewards = await computeGroupRewards(prompt, samples, method.reward, preset);
      const advantages = advantagesOf(rewards.map((value) => value?.reward));
      expect(advantages.map(Number.isFinite)).toEqual(drafts.map((d) => !!d.problem || d.quality !== undefined));
      expect(advantages.reduce((total, value = 0) => total + value, 0)).toBeCloseTo(0, 5);
    });
    await fc.assert(property, { ...SEEDED, numRuns: 50 });
  });
});

test("equal rewards and a group of one have advantages of exactly 0, and a failed score is left out", () => {
  expect(advantagesOf(Array(8).fill(0.2))).toEqual(Array(8).fill(0));
  expect(advantagesOf([3])).toEqual([0]);
  const [high, low] = closeTo([0.1, -0.1].map((gap) => gap / (Math.sqrt(0.02) + 1e-6)));
  expect(advantagesOf([0.9, undefined, 0.7])).toEqual([high, undefined, low]);
});

test("a user's reward that gives too few numbers, or NaN, is rejected", async () => {
  for (const given of [[1], [1, Number.NaN], undefined]) {
    const rewards = computeGroupRewards(prompt, [createSample("a", 1), createSample("b", 2)], () => given, "default");
    await expect(rewards).rejects.toThrow("one finite number for each sample");
  }
});

test("passing the threshold lowers a reward only in the paper's form", async () => {
  expect([9.9, 10.1].map((q) => combineRewards(q, 0.5, PAPER))).toEqual(closeTo([9.9, 7.07]));
  expect([-4, 3, 25].map((q) => combineRewards(q, 1, DEFAULT_REWARD))).toEqual(closeTo([-4, 3, 62.5]));
  const [quality, share] = [fc.double({ min: -50, max: 50, noNaN: true }), fc.double({ min: 0, max: 1, noNaN: true })];
  const property = fc.property(quality, share, share, (q, d, more) => {
    expect(combineRewards(q + more, d, DEFAULT_REWARD)).toBeGreaterThanOrEqual(
      combineRewards(q, d, DEFAULT_REWARD) - 1e-9,
    );
    for (const settings of [DEFAULT_REWARD, PAPER]) {
      expect(combineRewards(q, Math.min(1, d + more), settings)).toBeGreaterThanOrEqual(combineRewards(q, d, settings));
    }
    expect(combineRewards(q, d, { ...DEFAULT_REWARD, diversityWeight: 0 })).toBe(q);
  });
  await fc.assert(property, SEEDED);
});

test("a wholly new answer is paid for its length only in the paper's form", () => {
  const answers = ["a b c d", "e f g h i j k l m n o p"];
  expect(computeTextRatios(answers, "paper")).toEqual(closeTo([3 - 6 / 4, 3 - 6 / 12]));
  expect(computeTextRatios(answers, "default")).toEqual([1, 1]);
});

test("the order of a group does not matter, and d stays within 0 and 1", async () => {
  const answer = fc.array(fc.constantFrom("the", "rain", "fell", "on", "us"), { maxLength: 20 });
  const property = fc.property(fc.array(answer, { minLength: 1, maxLength: 8 }), (answers) => {
    const samples = answers.map((words, i) => createSample(words.join(" "), 8 + i));
    const computeMethodRewards = (samples) => diversityReward({ prompt, samples, broken: [] }, DEFAULT_REWARD);
    expect(computeMethodRewards(samples.toReversed()).toReversed()).toEqual(computeMethodRewards(samples));
    expect(computeMethodRewards(samples).every(({ diversity }) => diversity > -1e-9 && diversity <= 1)).toBe(true);
  });
  await fc.assert(property, SEEDED);
});

test("in the paper's form, a draft that never reached its answer still counts against a copy of its text", () => {
  const samples = [createSample("rain on the roof", 20), createSample("wind in the barn", 20)];
  const malformed = [createSample("", undefined, { reasoning: "rain on the roof", problem: "cut off" })];
  expect(diversityReward({ prompt, samples, broken: malformed }, PAPER).map(({ diversity }) => diversity)).toEqual([
    0, 1,
  ]);
});

test("Chinese stories one character apart are near copies", () => {
  const story = "老人每天清晨走到河边，把昨夜折好的纸船放进水里，看它慢慢漂过石桥，再一个人走回没有点灯的家。";
  const [first, second, other] = computeTextRatios(
    [story, story.replace("石", "木"), "火车停在雪原上，孩子数着窗外的狼。"],
    "default",
  );
  expect(Math.max(first, second)).toBeLessThan(0.1);
  expect(other).toBe(1);
});

test("a curly quote does not turn words into characters", () => {
  expect(tokenizeWords("“Don’t,” said Zoë 你好")).toEqual(["don't", "said", "zoë", "你", "好"]);
  expect(["写一首关于 rain 的诗", "Explain what 雨 means to a poet", "雨の詩を書いて"].map(detectLanguage)).toEqual([
    "zh",
    "en",
    "en",
  ]);
});

test("calibration lifts scores in 0..1 to a median of 10 and a spread of 5, and needs two scores", () => {
  const scores = [0.2, 0.3, 0.4];
  expect(scores.map((score) => calibrate(score, fitCalibration(scores)))).toEqual(closeTo([5, 10, 15]));
  expect(() => fitCalibration([])).toThrow("only 0 were");
});

describe("tied scores", () => {
  function computeRewards(score: number, scores: number[]) {
    const quality = calibrate(score, fitCalibration(scores));
    return [0, 1].map((diversity) => combineRewards(quality, diversity, DEFAULT_REWARD));
  }

  test("diversity is rewarded for a pass and never for a failure, whichever fraction passes", async () => {
    const count = fc.integer({ min: 1, max: 95 });
    const levels = fc.constantFrom([0, 1], [-1, 1], [1, 10], [0.1, 0.7], [-5, -2]);
    const property = fc.property(count, count, levels, (failCount, passCount, [failScore, passScore]) => {
      const scores = [...Array(failCount).fill(failScore), ...Array(passCount).fill(passScore)];
      const [failedCopy, failedNovel] = computeRewards(failScore, scores);
      const [passedCopy, passedNovel] = computeRewards(passScore, scores);
      expect(failedNovel).toBe(failedCopy);
      expect(passedCopy).toBeGreaterThan(failedNovel);
      expect(passedNovel).toBeGreaterThan(passedCopy);
    });
    await fc.assert(property, SEEDED);
  });

  test.each([
    [[5, 6, 7, 7, 7, 7, 8], 6.5],
    [[6, 7, 7, 7, 7, 8, 9], 7.5],
    [[0, 0.3, 0.3, 0.1 + 0.2, 0.1 + 0.2], 0.15],
    [[1, 2, 2, 3, 3, 9], 2.5],
  ])("%j has its threshold at %d", (scores, boundary) => {
    expect(calibrate(boundary, fitCalibration(scores))).toBeCloseTo(10, 9);
  });

  test("a constant score passes if it is positive, and otherwise a higher score does", () => {
    expect(computeRewards(0.2, [0.2, 0.2, 0.2])).toEqual(closeTo([15, 37.5]));
    expect(computeRewards(0, [1, 1])).toEqual(closeTo([5, 5]));
    expect(computeRewards(0, [0, 0])).toEqual(closeTo([5, 5]));
    expect(computeRewards(1, [0, 0])).toEqual(closeTo([15, 37.5]));
  });

  test("a quality equal to the threshold passes, except in the paper's form and in version 1", () => {
    const presets = [DEFAULT_REWARD, PAPER, { ...DEFAULT_REWARD, version: 1 }];
    expect(presets.map((settings) => combineRewards(10, 0.5, settings))).toEqual(closeTo([17.5, 10, 10]));
    expect(calibrate(1, fitCalibration([0, 1, 1, 1], 1))).toBeCloseTo(10, 9);
  });
});

test("copies have d = 0 whatever their Unicode form, their vectors and the rest of the group", () => {
  const text = "the café lit its five lamps";
  const variants = [
    text,
    text.normalize("NFD"),
    "The café lit its \ufb01ve \uff4camps!",
    text.replace("lit", "l\u200bit"),
  ];
  function computeDiversities(answers: string[], settings = {}) {
    const group = { prompt, samples: answers.map((answer) => createSample(answer, 12)), broken: [] };
    const vectors = answers.map(() => Float32Array.of(1, 0));
    return diversityReward(group, { ...DEFAULT_REWARD, ...settings }, { vectors, weight: 0.5 }).map((r) => r.diversity);
  }
  expect(computeDiversities(variants)).toEqual([0, 0, 0, 0]);
  expect(computeDiversities([text, text, "a train stopped in the snow"])).toEqual([0, 0, 1]);
  expect(computeDiversities([text, text, "a train stopped in the snow"], { version: 1 })).toEqual([0.5, 0.5, 1]);
  expect(computeDiversities([text, text], PAPER)).toEqual([1, 1]);
});

test("the semantic term rewards distance in meaning among answers that share no n-gram, and never degenerate text", async () => {
  const answers = [
    "the cat sat down",
    "a kitten took its seat",
    "markets fell sharply today",
    "ha ha ha ha ha ha ha ha",
  ];
  const vectors = [Float32Array.of(1, 0), Float32Array.of(1, 0), Float32Array.of(0.6, 0.8), Float32Array.of(-1, 0)];
  const samples = answers.map((answer) => ({ plan: {}, reasoning: "", cut: false, logprob: -1, answer, quality: 12 }));
  const method = createDpwriter(DEFAULT_REWARD, { weight: 0.25, embed: async () => vectors });
  const rewards = await method.reward({ prompt, samples, broken: [] });
  // Mean distances of 0.2, 0.2 and 0.4 are scaled to 0, 0 and 1.
  expect(rewards.map(({ diversity }) => diversity)).toEqual(closeTo([0.75, 0.75, 1, 0]));
  expect(rewards.map(({ reward }) => reward)).toEqual(closeTo([25.5, 25.5, 30, 12]));
});
