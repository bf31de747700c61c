import { expect, test, vi } from "vitest";
import { planMemory } from "../../../../../src/engine/local/backends/torch/memory.ts";
import { getResumeLimits } from "../../../../../src/engine/local/settings.ts";
import { expectError } from "../../../../expect-error.ts";

const H100 = { kind: "cuda", index: 0, computeCapability: 9 };
const QWEN3_4B = {
  ...{ head: "causal", tiedEmbeddings: true, qkNorm: true, layerCount: 36, hiddenSize: 2560, intermediateSize: 9728 },
  ...{ headCount: 32, kvHeadCount: 8, headDim: 128 },
};
const LORA = { mode: "lora", rank: 16, alpha: 32, targets: ["proj"] };
const WORKLOAD = {
  layout: { config: QWEN3_4B, baseVocabSize: 151_669, hasHead: true },
  precision: "bf16",
  maxSequenceLength: 4096,
};
const PAPER = {
  ...WORKLOAD,
  tuning: { mode: "full" },
  reference: true,
  concurrentSequenceCount: 1024,
  otherModelBytes: 15e9,
};

function setHostMemory(bytes) {
  vi.spyOn(process, "availableMemory").mockReturnValue(bytes);
  vi.spyOn(process, "constrainedMemory").mockReturnValue(0);
}

test("the paper's recipe fits 80 GB by offloading the optimizer, if the host has the memory", () => {
  setHostMemory(64e9);
  const { limits: sizes, peak } = planMemory(PAPER, H100, 80e9);
  expect(sizes.offloadOptimizer).toBe(true);
  expect(sizes.cacheTokens).toBeGreaterThan(200_000);
  expect(peak).toBeLessThanOrEqual(80e9);
  setHostMemory(32e9);
  expectError(() => planMemory(PAPER, H100, 80e9), "ERR_LIMIT_EXCEEDED", "80.0 GB", "tuning.mode=lora");
});

test("4B with LoRA fits 24 GB, and 16 GB by recomputing layers", () => {
  const workload = { ...WORKLOAD, tuning: LORA, reference: true, concurrentSequenceCount: 64 };
  const [large, small] = [24e9, 16e9].map((budget) => planMemory(workload, H100, budget));
  expect(large.limits.keptTokens).toBeGreaterThan(2048);
  expect(large.peak).toBeLessThanOrEqual(24e9);
  expect(small.limits.keptTokens).toBeLessThan(2048);
  expect(small.peak).toBeLessThanOrEqual(16e9);
});

test("a run resumes with its stored limits only on the CPU back end that planned them", () => {
  const createLimits = (packTokens, plannedFor) => ({
    packTokens,
    keptTokens: 0,
    maxLanes: 1,
    cacheTokens: 1,
    plannedFor,
  });
  const resume = (stored, planned) => getResumeLimits(createLimits(1, stored), createLimits(2, planned)).packTokens;
  expect([resume(undefined, undefined), resume("torch cpu", "torch cpu")]).toEqual([1, 1]);
  expect([
    resume(undefined, "torch cuda"),
    resume("torch cuda", undefined),
    resume("torch cuda", "torch cuda"),
  ]).toEqual([2, 2, 2]);
});
