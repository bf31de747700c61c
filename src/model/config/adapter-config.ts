// Reads adapter_config.json. An enabled setting that is not known to be safe to ignore is rejected by name.
import { join } from "node:path";
import { z } from "zod";
import { FormatError } from "../../util/errors.ts";
import { readJson } from "../../util/files.ts";
import { validateContent } from "../../util/validation.ts";
import { createUnsupportedError } from "./model-config.ts";

export const PEFT_CONFIG = "adapter_config.json";
export const PEFT_WEIGHTS = "adapter_model.safetensors";

const idsSchema = z.array(z.int().nonnegative());
const namesSchema = z.union([z.string(), z.array(z.string())]).nullish();
const configSchema = z.object({
  base_model_name_or_path: z.string().nullish(),
  revision: z.string().nullish(),
  target_modules: namesSchema,
  exclude_modules: namesSchema,
  layers_to_transform: z.union([z.int(), z.array(z.int())]).nullish(),
  layers_pattern: namesSchema,
  r: z.int().positive().default(8),
  lora_alpha: z.number().positive().default(8),
  use_rslora: z.boolean().nullish(),
  rank_pattern: z.record(z.string(), z.int().positive()).nullish(),
  alpha_pattern: z.record(z.string(), z.number()).nullish(),
  trainable_token_indices: z.union([idsSchema, z.record(z.string(), idsSchema)]).nullish(),
});

export type PeftConfig = z.output<typeof configSchema> & { file: string };

/** Settings that do not affect inference. */
const IGNORED_SETTINGS =
  `auto_mapping ensure_weight_tying eva_config fan_in_fan_out inference_mode lora_dropout megatron_core
  peft_version qalora_group_size runtime_config`.split(/\s+/);

const SUPPORTED_VALUES: Record<string, unknown[]> = {
  peft_type: ["LORA"],
  task_type: ["CAUSAL_LM"],
  bias: ["none"],
  // Other initializations, such as PiSSA and LoftQ, also change the base model's weights.
  init_lora_weights: [true, "gaussian", "eva", "orthogonal"],
};

export async function readPeftConfig(directory: string): Promise<PeftConfig> {
  const file = join(directory, PEFT_CONFIG);
  const json = await readJson(file, z.looseObject({}));
  // Check peft_type first: another adapter type explains any other unknown setting.
  for (const [key, value] of Object.entries({ peft_type: undefined, ...json })) {
    const isDisabled = !value || (typeof value === "object" && Object.keys(value).length === 0);
    const supportedValues = Object.hasOwn(SUPPORTED_VALUES, key) ? SUPPORTED_VALUES[key] : [];
    if (
      isDisabled ||
      Object.hasOwn(configSchema.shape, key) ||
      IGNORED_SETTINGS.includes(key) ||
      supportedValues.includes(value)
    )
      continue;
    throw createUnsupportedError(
      file,
      `${key} ${JSON.stringify(value)}`,
      supportedValues.join(", ") || "LoRA without it",
    );
  }
  return { ...validateContent(json, configSchema, file), file };
}

/** The rank of the linear layer `moduleName`, and the scale of its B·A. */
export function getLoraParameters(config: PeftConfig, moduleName: string): { rank: number; scale: number } {
  function findPatternValue(setting: "rank_pattern" | "alpha_pattern"): number | undefined {
    try {
      return Object.entries(config[setting] ?? {}).find(([key]) =>
        new RegExp(`^(.*\\.)?(${key})$`).test(moduleName),
      )?.[1];
    } catch (cause) {
      throw new FormatError(`${config.file}: ${setting} has a key that is not a regular expression`, { cause });
    }
  }
  const rank = findPatternValue("rank_pattern") ?? config.r;
  const alpha = findPatternValue("alpha_pattern") ?? config.lora_alpha;
  return { rank, scale: alpha / (config.use_rslora ? Math.sqrt(rank) : rank) };
}
