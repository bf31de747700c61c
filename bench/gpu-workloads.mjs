// The workloads of `--device cuda`. Lengths are fixed, so that both sides do the same work.
// `warmUp` holds the changes that turn a workload into our warm-up; `microBatchSize` and `batchSize` are the peer's.
import { generateTexts } from "./generated-tokenizer.mjs";
import { GENERATE, PEFT, repeatForGroup } from "./workloads.mjs";

/** `count` lengths spread evenly from `min` to `max`, unsorted. */
const spreadLengths = (count, min, max) =>
  Array.from({ length: count }, (_, index) => min + Math.floor((((index * 37) % count) * (max - min)) / (count - 1)));

/** `isSmoke` keeps every code path and makes the counts tiny. */
export function listGpuWorkloads({ isSmoke, paperPromptCount }) {
  const scale = (value, smokeValue) => (isSmoke ? smokeValue : value);
  const branching = {
    promptTokens: scale(128, 16),
    aspects: 5,
    branchFactor: 32,
    perParent: 4,
    aspectTokens: scale(32, 3),
    finish: repeatForGroup(scale(96, 5)),
    warmUp: {},
  };
  const responseTokens = branching.aspects * branching.aspectTokens + branching.finish[0];
  const step = { ...branching, kind: "rl", prompts: scale(8, 2) };
  const sft = {
    kind: "sft",
    tokens: scale(4096, 64),
    promptTokens: scale(1024, 16),
    sequenceCount: 8,
    warmUp: { sequenceCount: 2, steps: 1 },
  };

  const listPolicyWorkloads = (size, { rlMicroBatchSize, sftMicroBatchSize, sftStepCount }) => {
    const trlStep = { ...step, peer: "TRL", microBatchSize: scale(rlMicroBatchSize, 8) };
    const sftStep = { ...sft, microBatchSize: sftMicroBatchSize, steps: sftStepCount };
    const cases = [8, scale(128, 16)].flatMap((sequenceCount) =>
      scale([256, 2048], [16, 32]).map((prefixTokens) => ({ sequenceCount, prefixTokens })),
    );
    return [
      { name: "decode", kind: "decode", cases, newTokens: scale(192, 12) },
      { ...branching, name: "rollout", kind: "rollout", peer: GENERATE, prompts: scale(16, 2) },
      { ...trlStep, name: "dpwriter" },
      { ...trlStep, name: "grpo", aspects: 0, finish: repeatForGroup(responseTokens) },
      { ...sftStep, name: "sft-lora", peer: PEFT },
      { ...sftStep, name: "sft-full", peer: "transformers", full: true },
    ].map((work) => ({ ...work, name: `${work.name}-${size}`, model: `qwen-${size}` }));
  };

  // The warm-up's texts have the same lengths as the timed ones, and other words.
  const createScoring = (size, itemCount, batchSize) => {
    const createItems = (seed) => {
      const answers = generateTexts(spreadLengths(scale(itemCount, 6), scale(128, 8), scale(1024, 40)), seed);
      const instructions = generateTexts(Array(answers.length).fill(scale(64, 4)), `${seed} instructions`);
      return answers.map((answer, index) => ({ prompt: { instruction: instructions[index] }, answer }));
    };
    return {
      name: `score-${size}`,
      kind: "score-batch",
      model: `reward-${size}`,
      peer: "transformers",
      items: createItems("timed"),
      batchSize: scale(batchSize, 4),
      warmUp: { items: createItems("warm-up") },
    };
  };
  const createEmbedding = (name, model, textCount, batchSize) => {
    const wordCounts = spreadLengths(scale(textCount, 6), 16, scale(240, 40));
    return {
      name,
      kind: "embed",
      model,
      peer: "sentence-transformers",
      texts: generateTexts(wordCounts, "timed"),
      batchSize: scale(batchSize, 4),
      warmUp: { texts: generateTexts(wordCounts, "warm-up") },
    };
  };

  return [
    ...listPolicyWorkloads("0.6b", { rlMicroBatchSize: 32, sftMicroBatchSize: 2, sftStepCount: 2 }),
    ...listPolicyWorkloads("4b", { rlMicroBatchSize: 16, sftMicroBatchSize: 1, sftStepCount: 1 }),
    createScoring("0.6b", 256, 32),
    createScoring("8b", 96, 8),
    createEmbedding("embed-minilm", "minilm", 2048, 256),
    createEmbedding("embed-0.6b", "embedder-0.6b", 1024, 128),
    {
      ...step,
      name: "lora-24gb",
      model: "qwen-4b",
      prompts: 2,
      promptTokens: scale(4096, 64) - responseTokens,
      local: { memory: 24 },
    },
    {
      ...step,
      name: "paper",
      note: `${paperPromptCount} prompts, where the paper's step has 128`,
      model: "qwen-4b",
      rewardModel: "reward-8b",
      full: true,
      // What the reward model leaves of 80 GB, also on a larger card.
      local: { memory: 65 },
      prompts: paperPromptCount,
      promptTokens: scale(1024, 16),
      finish: repeatForGroup(scale(3072, 48) - branching.aspects * branching.aspectTokens),
      warmUp: { finish: repeatForGroup(16) },
      timeoutSeconds: 120 + 15 * paperPromptCount,
    },
  ];
}
