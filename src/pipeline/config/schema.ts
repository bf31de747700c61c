// Every setting of a run, with its default. docs/config.md describes them.
import { z } from "zod";
import { localSchema } from "../../engine/local/settings.ts";
import { tinkerSchema } from "../../engine/tinker/settings.ts";
import { evalStageSchema } from "../../eval/harness/settings.ts";
import { aspectsSchema, DEFAULT_ASPECTS } from "../../method/aspects.ts";
import { LAYOUTS } from "../../method/format.ts";
import {
  DEFAULT_EMBEDDER,
  DEFAULT_EQUIVALENCE,
  DEFAULT_SCORER,
  equivalenceSchema,
  modelSchema,
  scorerSchema,
} from "../../scoring/settings.ts";
import { dataSchema } from "../../synthesis/settings.ts";
import { heldOutComparisonSchema, rlSchema, sftSchema, tokenLimitsSchema } from "../../train/settings.ts";
import { deviceSchema } from "../../util/device.ts";

const LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"] as const;

export const configSchema = z.strictObject({
  /** A hub id, a model directory, or a run whose last checkpoint is the starting point. */
  model: z.string().min(1),
  /** Default: runs/<the config's name>. */
  output: z.string().min(1),
  seed: z.int().default(0),
  engine: z.enum(["local", "tinker"]).default("local"),
  tinker: tinkerSchema.optional(),
  device: deviceSchema.default("auto"),
  local: localSchema.prefault({}),
  format: z
    .strictObject({
      layout: z.enum(LAYOUTS).default("plan+reasoning"),
      aspects: aspectsSchema.default(DEFAULT_ASPECTS),
    })
    .prefault({}),
  limits: tokenLimitsSchema.prefault({}),
  tuning: z
    .strictObject({
      mode: z.enum(["lora", "full"]).default("lora"),
      rank: z.int().positive().max(1024).default(16),
      alpha: z.number().positive().default(32),
      targets: z
        .array(z.enum(LORA_TARGETS))
        .min(1)
        .default([...LORA_TARGETS]),
    })
    .prefault({}),
  quality: scorerSchema.default(DEFAULT_SCORER),
  embedder: modelSchema.default(DEFAULT_EMBEDDER),
  equivalence: equivalenceSchema.default(DEFAULT_EQUIVALENCE),
  data: dataSchema.optional(),
  sft: sftSchema.optional(),
  rl: rlSchema.optional(),
  /** Benchmarks to run on the trained model. */
  eval: evalStageSchema.optional(),
  /** Quality and diversity on held-out prompts, before and after RL. */
  check: heldOutComparisonSchema.optional(),
});

/** For the data stages alone. */
export const dataConfigSchema = configSchema.partial({ model: true });

export type DataConfig = z.output<typeof dataConfigSchema>;
export type ConfigInput = z.input<typeof configSchema>;
export type Config = z.output<typeof configSchema>;
