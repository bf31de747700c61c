import { describe, expect, test } from "vitest";
import { grpoUpdate } from "../../../src/train/update.ts";
import { mean, range } from "../../../src/util/numbers.ts";
import { createSequence, flattenRows, getRelativeError, openTestEngine } from "./helpers.ts";
import {
  checkChanges,
  checkPass,
  checkSft,
  createReferenceFiles,
  openReferencePolicy,
  readFixture,
  TOLERANCES,
} from "./reference.ts";

const MODES = ["lora", "full"] as const;
const { step, grpo, groups, advantages } = readFixture("settings");

describe.each(["llama", "llama-tied", "qwen2", "qwen3"])("%s against transformers and PEFT", (name) => {
  describe.each(MODES)("%s", (mode) => {
    test("next-token log-probabilities", async () => {
      const { policy, batch, expected } = await openReferencePolicy(name, mode);
      const { stride, logprobs } = expected.next;
      const actual = await policy.logprobs(
        range(logprobs.length).map((i) => createSequence(batch[0].tokens, [i * stride])),
      );
      expect(Math.max(...flattenRows(actual).map((value, i) => Math.abs(value - logprobs[i])))).toBeLessThan(1e-4);
    });

    test("gradients", () => checkPass(name, mode));

    test("gradients with small micro-batches and recomputation", () =>
      checkPass(name, mode, { sizes: { packTokens: 32, keptTokens: 0 } }));

    test("three steps of SFT", () => checkSft(name, mode));

    test.each([0, 1])("GRPO with settings %i", async (index) => {
      const { policy, batch, expected } = await openReferencePolicy(name, mode);
      const { passes } = grpo[index];
      const settings = { ...grpo[index], promptsPerUpdate: passes > 1 ? 1 : undefined };
      const samples = groups.map((members) =>
        members.map((i) => ({ trace: { ...batch[i], logprobs: [] }, advantage: advantages[i] })),
      );
      await checkChanges(policy, expected.grpo[index], async () => {
        const results = [];
        for (const _ of range(passes > 1 ? 1 : 3)) results.push(await grpoUpdate(policy, samples, settings, step));
        const norm = mean(results.map(({ gradientNorm }) => gradientNorm));
        expect(norm / mean(expected.grpo[index].norms)).toBeCloseTo(1, 3);
        expect(results.at(-1).kl).toBeGreaterThan(0);
        expect(results.at(-1).clipped > 0).toBe(passes > 1);
      });
    });
  });
});

describe.each(MODES)("%s", (mode) => {
  test("gradients with small micro-batches and no recomputation", () =>
    checkPass("llama", mode, { sizes: { packTokens: 16 } }));

  describe.each(["llama", "qwen2", "qwen3"])("%s", (name) => {
    test("in f16", () => checkPass(name, mode, { precision: "f16" }, TOLERANCES.f16));
    test("in bf16", () => checkPass(name, mode, { precision: "bf16" }, TOLERANCES.bf16));
  });
});

describe.each(["llama", "qwen3"])("%s on a quantized base", (name) => {
  test("q8", () => checkPass(name, "lora", { quantize: "q8" }, TOLERANCES.q8));
  test("q4", () => checkPass(name, "lora", { quantize: "q4" }, TOLERANCES.q4));
});

test("Llama 3's RoPE settings are equivalent in their legacy form", async () => {
  const { config } = readFixture("llama");
  const { rope_theta, ...rope_scaling } = config.rope_parameters;
  const forms = [{}, { rope_parameters: undefined, rope_theta, rope_scaling }, { rope_parameters: { rope_theta } }];
  const results = [];
  for (const form of forms) {
    await using model = await (await openTestEngine()).openFrozen(
      await createReferenceFiles({ ...config, ...form }, []),
      "write",
    );
    results.push(flattenRows(await model.logprobs([createSequence([1], range(90, 30))])));
  }
  expect(results[1]).toEqual(results[0]);
  expect(getRelativeError(results[2], results[0])).toBeGreaterThan(1e-3);
});
