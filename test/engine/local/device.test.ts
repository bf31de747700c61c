// One case of each kind of graph. Every file here runs on DPWRITER_TEST_DEVICE, but only those named device* are
// short enough for a software Vulkan driver, which is hundreds of times slower than the CPU.
import { expect, test } from "vitest";
import { range } from "../../../src/util/numbers.ts";
import {
  createRandomTokens,
  flattenRows,
  getMaxLogprobDifference,
  getRelativeError,
  openTestEngine,
} from "./helpers.ts";
import {
  checkPass,
  checkSft,
  createReferenceFiles,
  openReferencePolicy,
  readFixture,
  TOLERANCES,
} from "./reference.ts";

test("three steps of SFT", () => checkSft("llama-tied", "lora"));

test("all gradients in bf16", () => checkPass("llama", "full", { precision: "bf16" }, TOLERANCES.bf16));

test("gradients on a quantized base", () => checkPass("llama-tied", "lora", { quantize: "q8" }, TOLERANCES.q8));

test.each([
  ["f32", 1e-4],
  ["bf16", 0.2],
] as const)("branches and their follow-ups agree with the trainer in %s", async (precision, tolerance) => {
  const { policy } = await openReferencePolicy("llama", "lora", { precision, sizes: { cacheTokens: 90 } });
  const first = {
    prefix: createRandomTokens(22),
    seeds: range(5),
    maxTokens: 3,
    stops: [],
    temperature: 0.8,
    topP: 0.9,
  };
  const [parents] = await policy.sample([first]);
  const second = { ...first, prefix: [...first.prefix, ...parents[2].tokens, 259], seeds: range(2) };
  const [children] = await policy.sample([second]);
  expect(await getMaxLogprobDifference(policy, first, parents)).toBeLessThan(tolerance);
  expect(await getMaxLogprobDifference(policy, second, children)).toBeLessThan(tolerance);
});

test("a reward model scores at the last token as transformers does, alone or batched with longer sequences", async () => {
  const { config, sequences, scores } = readFixture("reward");
  await using model = await (await openTestEngine()).openFrozen(await createReferenceFiles(config, []), "score");
  expect(getRelativeError(flattenRows(await model.computeLastHiddenStates(sequences)), scores)).toBeLessThan(1e-4);
  expect((await model.computeLastHiddenStates([sequences[0]]))[0][0]).toBeCloseTo(scores[0], 4);
});
