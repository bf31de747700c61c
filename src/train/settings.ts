// The config sections that training reads, with their defaults. docs/config.md describes them.
import { z } from "zod";
import { dataSourceSchema } from "../data/records/source.ts";
import type { Method } from "../method/group.ts";
import { AGGREGATIONS } from "../method/loss.ts";
import { modelSchema, SMALL_EMBEDDER } from "../scoring/settings.ts";
import { MODULE_PATH } from "../util/user-module.ts";

export const METHODS = ["dpwriter", "grpo", "unlikeliness", "darling", "gapo"] as const;
const SELECTORS = ["ngram", "embedding", "none"] as const;

const countSchema = z.int().positive();
const positiveSchema = z.number().positive();
const betaSchema = z.number().min(0).lt(1);

function createNameOrModuleSchema(names: readonly string[]): z.ZodString {
  const message = `expected ${names.join(", ")}, or the path of a .js module`;
  return z.string().refine((value) => names.includes(value) || MODULE_PATH.test(value), message);
}

/** Settings of both stages. The default learning rates depend on `tuning.mode`. */
const sharedStageFields = {
  learningRate: positiveSchema.optional(),
  tokenLearningRate: positiveSchema.optional(),
  weightDecay: z.number().min(0).default(0.01),
  clipNorm: z.number().min(0).default(1),
  epochs: countSchema.default(1),
  /** Overrides `epochs`. */
  steps: countSchema.optional(),
  saveEvery: countSchema.default(20),
  keepCheckpoints: countSchema.default(2),
};

export const sftSchema = z.strictObject({
  data: dataSourceSchema.optional(),
  batchSize: countSchema.default(16),
  ...sharedStageFields,
  schedule: z.enum(["constant", "linear", "cosine"]).default("cosine"),
  warmup: z.number().min(0).lt(1).default(0.1),
  betas: z.tuple([betaSchema, betaSchema]).default([0.9, 0.95]),
});

const heldOutFields = {
  prompts: dataSourceSchema,
  samples: countSchema.min(2).max(1024).default(8),
  temperature: z.number().min(0).default(0.7),
  topP: z.number().gt(0).max(1).default(0.8),
};

export const rlSchema = z.strictObject({
  method: createNameOrModuleSchema(METHODS).default("dpwriter"),
  prompts: dataSourceSchema.optional(),
  promptsPerStep: countSchema.default(8),
  /** Default: `promptsPerStep`. */
  promptsPerUpdate: countSchema.optional(),
  /** Optimization epochs over each step's rollouts. */
  passes: countSchema.default(1),
  groupSize: countSchema.min(2).max(1024).default(8),
  temperature: positiveSchema.default(1),
  shuffle: z.boolean().default(true),
  branching: z
    .strictObject({
      /** Default: the method's `branches`. */
      enabled: z.boolean().optional(),
      branchFactor: countSchema.max(4096).default(32),
      perParent: countSchema.max(4096).optional(),
      selector: createNameOrModuleSchema(SELECTORS).default("ngram"),
      aspectTokens: countSchema.default(192),
    })
    .prefault({}),
  reward: z
    .strictObject({
      preset: z.enum(["default", "paper"]).default("default"),
      diversityWeight: z.number().min(0).lt(1).default(0.6),
      /** Default preset only: the fraction of the diversity reward that is embedding distance under `embedder`. */
      semanticWeight: z.number().min(0).max(1).default(0.5),
      embedder: modelSchema.default(SMALL_EMBEDDER),
      threshold: z.number().min(0, "below 0, diversity would be a penalty").default(10),
      calibrate: z.boolean().default(true),
      /** 1 is the reward of release 0.1.0, with which that release's runs continue. */
      version: z.literal([1, 2]).default(2),
    })
    .prefault({}),
  /** ε, the PPO clip range of the probability ratio. */
  clip: positiveSchema.lt(1).default(0.2),
  klWeight: z.number().min(0).default(0.04),
  /** Weight of the cross-entropy loss on the tags and labels that branching forces or corrects. */
  formatWeight: z.number().min(0).default(1),
  aggregation: z.enum(AGGREGATIONS).default("token-mean"),
  ...sharedStageFields,
  schedule: z.enum(["constant", "linear", "cosine"]).default("constant"),
  warmup: z.number().min(0).lt(1).default(0),
  betas: z.tuple([betaSchema, betaSchema]).default([0.9, 0.999]),
  validation: z.strictObject({ ...heldOutFields, every: countSchema.default(20) }).optional(),
});

export const heldOutComparisonSchema = z.strictObject({ ...heldOutFields, show: z.int().min(0).default(2) });

export const tokenLimitsSchema = z.strictObject({
  promptTokens: countSchema.default(1024),
  responseTokens: countSchema.default(3072),
});

export type SftConfig = z.output<typeof sftSchema>;
export type RlConfig = z.output<typeof rlSchema>;
export type HeldOutSettings = z.output<z.ZodObject<typeof heldOutFields>>;
export type HeldOutComparisonSettings = z.output<typeof heldOutComparisonSchema>;
export type TokenLimits = z.output<typeof tokenLimitsSchema>;

/** Whether RL rollouts branch. Without `method`, it assumes the built-in method that `settings.method` names. */
export function shouldBranch(settings: RlConfig, method?: Method): boolean {
  return settings.branching.enabled ?? (method ? method.branches : settings.method === "dpwriter");
}
