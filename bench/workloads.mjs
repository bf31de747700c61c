// Lengths are fixed, so that both sides do the same work. ours.mjs and peer.py each run one of these.
export const repeatForGroup = (length) => Array(8).fill(length);
const rollout = {
  kind: "rollout",
  model: "smol",
  prompts: 1,
  promptTokens: 64,
  aspects: 5,
  branchFactor: 32,
  perParent: 4,
  aspectTokens: 40,
  finish: repeatForGroup(192),
};
/** Two aspects and a short ending, which limits the peer's run time. */
const shortRollout = { ...rollout, aspects: 2, finish: repeatForGroup(32) };
const sft = { kind: "sft", model: "smol", tokens: 512, promptTokens: 0, steps: 4 };

const WORDS =
  "the river kept its own counsel while a tired ferryman counted lanterns and wondered who had paid for them".split(
    " ",
  );
const texts = Array.from({ length: 256 }, (_, i) =>
  Array.from({ length: 8 + ((i * 37) % 150) }, (_, j) => WORDS[(i + j * j) % WORDS.length]).join(" "),
);

export const GENERATE = "transformers generate";
export const PEFT = "transformers + PEFT";

export const MAIN_WORKLOADS = [
  { ...rollout, name: "rollout", peer: GENERATE },
  { ...rollout, name: "rollout-llama", peer: "llama.cpp server" },
  { ...rollout, name: "grpo", peer: "TRL", kind: "rl", aspects: 0, finish: repeatForGroup(328) },
  { ...rollout, name: "dpwriter", peer: "TRL, branching rollout", kind: "rl" },
  { ...sft, name: "sft", peer: PEFT },
];

export const WIDE_WORKLOADS = [
  { ...shortRollout, name: "qwen-rollout", peer: GENERATE, model: "qwen-0.6b" },
  { ...sft, name: "qwen-sft", peer: PEFT, model: "qwen-0.6b", steps: 1 },
  { ...shortRollout, name: "four-prompts", peer: GENERATE, prompts: 4, aspectTokens: 20 },
  { ...shortRollout, name: "32-children", peer: GENERATE, perParent: 32, aspectTokens: 20 },
  { ...shortRollout, name: "k-128", peer: GENERATE, branchFactor: 128, perParent: 16, aspectTokens: 20 },
  { ...shortRollout, name: "uneven", peer: GENERATE, aspects: 1, finish: [14, 31, 47, 66, 83, 120, 171, 260] },
  { ...sft, name: "long", peer: PEFT, tokens: 4096, promptTokens: 1024, steps: 1 },
  { ...sft, name: "full", peer: "transformers", full: true, steps: 2 },
  {
    name: "score",
    peer: "transformers",
    kind: "score",
    model: "smol-reward",
    lengths: [61, 95, 133, 170, 214, 262, 347, 480],
  },
  { name: "embed", peer: "sentence-transformers", kind: "embed", model: "minilm", texts },
  { name: "load", peer: "transformers", kind: "first-token", model: "smol", promptTokens: 64, cold: true },
  { name: "first-token", peer: GENERATE, kind: "first-token", model: "smol", promptTokens: 256 },
  { name: "data", peer: "datasets + datasketch", directory: "data", generator: ["make-rows.mjs", "430000"] },
  { name: "lexical", peer: "plain Python", directory: "lexical", generator: ["make-answers.mjs", "1000"] },
];

/** With no peer: one training pass on 4,096 tokens and a short branching rollout, at Qwen3-4B's shape. */
export const LARGE_WORKLOADS = [undefined, "q8", "q4"].map((quantize) => ({
  ...shortRollout,
  name: quantize ? `4b-${quantize}` : "4b",
  kind: "large",
  model: "qwen-4b",
  aspectTokens: 4,
  finish: repeatForGroup(4),
  tokens: 4096,
  local: { quantize, memory: { q8: 10, q4: 8 }[quantize] ?? 20 },
}));

export const createTokens = (length, salt = 0) => Array.from({ length }, (_, i) => 100 + ((salt * 977 + i * i) % 5000));

/** The optimizer's settings, which do not affect the time. */
export const OPTIMIZER_OPTIONS = {
  learningRate: 1e-5,
  tokenLearningRate: 1e-5,
  betas: [0.9, 0.999],
  epsilon: 1e-8,
  weightDecay: 0.01,
  clipNorm: 1,
};
