// Reads an embedder's settings from the files that sentence-transformers saves beside a model.
import { join } from "node:path";
import { z } from "zod";
import { readJson, readOptionalJson } from "../../util/files.ts";
import { type EncoderConfig, readEncoderConfig } from "./encoder-config.ts";
import { createUnsupportedError, DECODER_TYPES, readModelConfig } from "./model-config.ts";
import type { ReaderVersion } from "./reader-version.ts";

/** The supported pooling modes, and every mode's flag in older files. */
const POOLINGS = ["mean", "cls", "max", "lasttoken"] as const;
const POOLING_FLAGS = {
  mean: "mean_tokens",
  cls: "cls_token",
  max: "max_tokens",
  lasttoken: "lasttoken",
  mean_sqrt_len_tokens: "mean_sqrt_len_tokens",
  weightedmean: "weightedmean_tokens",
};
export type Pooling = (typeof POOLINGS)[number];

export interface EmbedderConfig {
  /** Absent for a decoder, such as Qwen3-Embedding. */
  encoder?: EncoderConfig;
  pooling: Pooling;
  /** Special tokens included. */
  maxTokens: number;
  lowerCase: boolean;
}

const lengthSchema = z.number().min(3).nullish();

const modelSchema = z.object({ model_type: z.string(), is_causal: z.boolean().nullish() });
const modulesSchema = z.array(z.object({ type: z.string(), path: z.string() }));
const poolingSchema = z.looseObject({ pooling_mode: z.union([z.string(), z.array(z.string())]).optional() });
const inputSchema = z.object({ max_seq_length: lengthSchema, do_lower_case: z.boolean().optional() });
const tokenizerSchema = z.object({ model_max_length: lengthSchema, truncation_side: z.string().optional() });
const pipelineSchema = z.object({ default_prompt_name: z.string().nullish(), truncate_dim: z.int().nullish() });

/** Throws an `UnsupportedError` for any setting under which embeddings would differ from sentence-transformers'. */
export async function readEmbedderConfig(directory: string, readerVersion?: ReaderVersion): Promise<EmbedderConfig> {
  const modelFile = join(directory, "config.json");
  const tokenizerFile = join(directory, "tokenizer_config.json");
  const pipelineFile = join(directory, "config_sentence_transformers.json");
  const { model_type: type, is_causal: isCausal } = await readJson(modelFile, modelSchema);
  const isDecoder = DECODER_TYPES.includes(type);
  if (!isDecoder && type !== "bert")
    throw createUnsupportedError(modelFile, `model_type "${type}"`, `bert, ${DECODER_TYPES.join(", ")}`);
  if (isDecoder && isCausal === false) throw createUnsupportedError(modelFile, "is_causal false", "causal attention");
  const encoder = isDecoder ? undefined : await readEncoderConfig(directory, "bert", readerVersion);
  const { contextLength } = encoder ?? (await readModelConfig(directory, readerVersion));

  const tokenizer = await readOptionalJson(tokenizerFile, tokenizerSchema);
  if (tokenizer?.truncation_side === "left")
    throw createUnsupportedError(tokenizerFile, 'truncation_side "left"', "right");
  for (const [key, value] of Object.entries((await readOptionalJson(pipelineFile, pipelineSchema)) ?? {})) {
    if (value) throw createUnsupportedError(pipelineFile, `${key} "${value}"`, "null");
  }
  const input = await readOptionalJson(join(directory, "sentence_bert_config.json"), inputSchema);
  return {
    encoder,
    pooling: await readPooling(directory, isDecoder ? ["lasttoken"] : POOLINGS),
    maxTokens: Math.min(input?.max_seq_length ?? tokenizer?.model_max_length ?? contextLength, contextLength),
    lowerCase: input?.do_lower_case ?? false,
  };
}

/** A directory without modules.json uses the first of the `supported` modes. */
async function readPooling(directory: string, supported: readonly Pooling[]): Promise<Pooling> {
  const modulesFile = join(directory, "modules.json");
  const modules = await readOptionalJson(modulesFile, modulesSchema);
  if (!modules) return supported[0];
  const chain = modules.map(({ type }) => type.replace(/^sentence_transformers\.(.*\.)?/, "")).join(", ");
  if (!/^Transformer, Pooling(, Normalize)?$/.test(chain)) {
    throw createUnsupportedError(
      modulesFile,
      `the chain of modules "${chain}"`,
      "Transformer, Pooling and optionally Normalize",
    );
  }
  if (modules[0].path)
    throw createUnsupportedError(modulesFile, `a Transformer in ${modules[0].path}`, "one in the top-level directory");

  const file = join(directory, modules[1].path, "config.json");
  const json = await readJson(file, poolingSchema);
  const flaggedModes = Object.entries(POOLING_FLAGS).flatMap(([mode, flag]) =>
    json[`pooling_mode_${flag}`] ? mode : [],
  );
  const mode = [json.pooling_mode ?? flaggedModes].flat().join(" + ") || "mean";
  const pooling = supported.find((name) => name === mode);
  if (!pooling) throw createUnsupportedError(file, `pooling mode "${mode}"`, supported.join(", "));
  return pooling;
}
