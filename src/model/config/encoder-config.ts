// config.json of the bidirectional encoders: BERT, and DeBERTa as its v3 checkpoints set it up.
import { join } from "node:path";
import { z } from "zod";
import { FormatError } from "../../util/errors.ts";
import { readJson } from "../../util/files.ts";
import { validateContent } from "../../util/validation.ts";
import { createUnsupportedError, layerCountSchema, rejectCustomCode } from "./model-config.ts";
import { READER_VERSION, type ReaderVersion } from "./reader-version.ts";

export interface EncoderConfig {
  architecture: "bert" | "deberta";
  layerCount: number;
  hiddenSize: number;
  intermediateSize: number;
  headCount: number;
  vocabSize: number;
  normEps: number;
  contextLength: number;
  /** The number of token type embeddings. With 0, the input does not mark where a second text begins. */
  tokenTypeCount: number;
  /** The number of DeBERTa's relative position buckets, for both directions. */
  positionBucketCount: number;
}

const countSchema = z.int().positive();

const sizesSchema = z.looseObject({
  vocab_size: countSchema,
  hidden_size: countSchema,
  intermediate_size: countSchema,
  num_hidden_layers: layerCountSchema,
  num_attention_heads: countSchema,
  max_position_embeddings: countSchema.default(512),
  layer_norm_eps: z.number().positive().optional(),
  type_vocab_size: z.int().nonnegative().optional(),
  position_buckets: z.int().default(0),
});

const settingSchema = z.union([z.string(), z.number(), z.boolean(), z.array(z.string())]);

type Sizes = z.output<typeof sizesSchema>;

/** Settings that affect the computation: the supported value, then transformers' default if it differs. */
function getFixedSettings(architecture: EncoderConfig["architecture"], raw: Sizes): Record<string, unknown[]> {
  if (architecture === "bert") return { position_embedding_type: ["absolute"], is_decoder: [false] };
  return {
    relative_attention: [true, false],
    position_biased_input: [false, true],
    share_att_key: [true, false],
    norm_rel_ebd: ["layer_norm", "none"],
    pos_att_type: ["c2p|p2c", "none"],
    max_relative_positions: [-1],
    conv_kernel_size: [0],
    pooler_hidden_act: ["gelu"],
    embedding_size: [raw.hidden_size],
    attention_head_size: [raw.hidden_size / raw.num_attention_heads],
  };
}

/** Throws an `UnsupportedError` for another `architecture`, or a setting that the engine does not implement. */
export async function readEncoderConfig(
  directory: string,
  architecture: EncoderConfig["architecture"],
  readerVersion: ReaderVersion = READER_VERSION,
): Promise<EncoderConfig> {
  const file = join(directory, "config.json");
  const json = await readJson(file, z.looseObject({ model_type: z.string() }));
  const isBert = architecture === "bert";
  const type = isBert ? "bert" : "deberta-v2";
  if (json.model_type !== type) throw createUnsupportedError(file, `model_type "${json.model_type}"`, type);
  if (readerVersion > 1) rejectCustomCode(json.auto_map, file);
  const raw = validateContent(json, sizesSchema, file);
  if (raw.quantization_config) throw createUnsupportedError(file, "quantization_config", "unquantized weights");
  if (raw.hidden_size % raw.num_attention_heads !== 0) {
    throw new FormatError(
      `${file}: hidden_size (${raw.hidden_size}) is not a multiple of num_attention_heads (${raw.num_attention_heads})`,
    );
  }
  const fixedSettings: Record<string, unknown[]> = { hidden_act: ["gelu"], ...getFixedSettings(architecture, raw) };
  for (const [key, [supported, defaultValue = supported]] of Object.entries(fixedSettings)) {
    // A set of options is written as a list or as "a|b", in any order.
    const value = `${validateContent(raw[key] ?? defaultValue, settingSchema, `${file}: ${key}`)}`
      .split(/[|,]/)
      .sort()
      .join("|");
    if (value !== `${supported}`) throw createUnsupportedError(file, `${key} "${value}"`, `${supported}`);
  }
  if (!isBert && raw.position_buckets < 2) {
    throw createUnsupportedError(file, `position_buckets ${raw.position_buckets}`, "2 or more");
  }
  return {
    architecture,
    layerCount: raw.num_hidden_layers,
    hiddenSize: raw.hidden_size,
    intermediateSize: raw.intermediate_size,
    headCount: raw.num_attention_heads,
    vocabSize: raw.vocab_size,
    normEps: raw.layer_norm_eps ?? (isBert ? 1e-12 : 1e-7),
    contextLength: raw.max_position_embeddings,
    tokenTypeCount: raw.type_vocab_size ?? (isBert ? 2 : 0),
    positionBucketCount: raw.position_buckets,
  };
}
