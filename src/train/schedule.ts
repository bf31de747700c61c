// A step's batch and learning rate. Both are functions of the step number, so there is no state to checkpoint.
import type { Step, Tuning } from "../engine/types.ts";
import type { StageName } from "../run/directory.ts";
import { createRandom, toShuffled } from "../util/random.ts";
import type { RlConfig, SftConfig } from "./settings.ts";

/** LoRA needs far higher learning rates than full fine-tuning. */
const DEFAULT_LEARNING_RATES = { sft: { lora: 3e-4, full: 1e-5 }, rl: { lora: 3e-5, full: 1e-6 } };
/** The embeddings of added tokens start untrained, so the cold start updates them faster than the adapter. */
const TOKEN_LEARNING_RATE_FACTORS = { sft: 10, rl: 1 };

/** The fraction of the peak learning rate at the zero-based `stepIndex`. It is never 0, so no batch is wasted. */
export function getLearningRateScale(
  stepIndex: number,
  stepCount: number,
  { schedule, warmup }: Pick<SftConfig, "schedule" | "warmup">,
): number {
  const warmupSteps = Math.floor(warmup * stepCount);
  if (stepIndex < warmupSteps) return (stepIndex + 1) / (warmupSteps + 1);
  const progress = (stepIndex - warmupSteps) / (stepCount - warmupSteps);
  return { constant: 1, linear: 1 - progress, cosine: (1 + Math.cos(Math.PI * progress)) / 2 }[schedule];
}

export function getOptimizerOptions(
  stage: StageName,
  settings: SftConfig | RlConfig,
  mode: Tuning["mode"],
  scale: number,
): Omit<Step, "divisor"> {
  const { betas, weightDecay, clipNorm, learningRate = DEFAULT_LEARNING_RATES[stage][mode] } = settings;
  const { tokenLearningRate = learningRate * TOKEN_LEARNING_RATE_FACTORS[stage] } = settings;
  const rates = { learningRate: scale * learningRate, tokenLearningRate: scale * tokenLearningRate };
  return { ...rates, betas, weightDecay, clipNorm, epsilon: 1e-8 };
}

type StageLength = Pick<SftConfig, "epochs" | "steps">;

export function countSteps(rowCount: number, batchSize: number, { epochs, steps }: StageLength): number {
  return steps ?? epochs * Math.ceil(rowCount / batchSize);
}

export interface Batches<T> {
  stepCount: number;
  /** `step` is one-based. An epoch's last batch may be smaller than `batchSize`. */
  getBatch(step: number): T[];
}

/** Without a `seed`, the rows are not shuffled. */
export function createBatches<T>(
  rows: readonly T[],
  batchSize: number,
  length: StageLength,
  seed?: number,
): Batches<T> {
  const stepsPerEpoch = Math.ceil(rows.length / batchSize);
  let current = { epoch: -1, rows };
  return {
    stepCount: countSteps(rows.length, batchSize, length),
    getBatch(step) {
      const epoch = Math.floor((step - 1) / stepsPerEpoch);
      const offset = ((step - 1) % stepsPerEpoch) * batchSize;
      if (epoch !== current.epoch) {
        current = { epoch, rows: seed === undefined ? rows : toShuffled(rows, createRandom(seed, epoch)) };
      }
      return current.rows.slice(offset, offset + batchSize);
    },
  };
}
