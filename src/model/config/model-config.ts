import { join } from "node:path";
import { z } from "zod";
import { FormatError, UnsupportedError } from "../../util/errors.ts";
import { readJson } from "../../util/files.ts";
import { clamp } from "../../util/numbers.ts";
import { validateContent } from "../../util/validation.ts";
import { READER_VERSION, type ReaderVersion } from "./reader-version.ts";

/** Llama 3's scaling of the low rotary frequencies. */
export interface RopeScaling {
  factor: number;
  lowFreqFactor: number;
  highFreqFactor: number;
  originalContextLength: number;
}

export interface ModelConfig {
  architecture: "llama" | "qwen2" | "qwen3";
  /** "score" is a reward model: one number per sequence in place of next-token logits. */
  head: "causal" | "score";
  layerCount: number;
  hiddenSize: number;
  intermediateSize: number;
  headCount: number;
  kvHeadCount: number;
  headDim: number;
  /** The row count of the embedding matrix, which may exceed the tokenizer's size. */
  vocabSize: number;
  normEps: number;
  contextLength: number;
  /** Whether the output head shares the embedding matrix. */
  tiedEmbeddings: boolean;
  qkvBias: boolean;
  /** Bias on attention's output projection. */
  outputBias: boolean;
  mlpBias: boolean;
  qkNorm: boolean;
  ropeTheta: number;
  ropeScaling?: RopeScaling;
  /** A reward model's score is read at the last token whose id differs from this one. */
  padTokenId?: number;
}

const QWEN_DEFAULTS = {
  vocab_size: 151_936,
  intermediate_size: 22_016,
  max_position_embeddings: 32_768,
  num_key_value_heads: 32,
};

/** Each family's class prefix in transformers, and the defaults in which the families differ. */
const FAMILIES = {
  llama: {
    prefix: "Llama",
    defaults: { vocab_size: 32_000, intermediate_size: 11_008, max_position_embeddings: 2048 },
  },
  qwen2: { prefix: "Qwen2", defaults: QWEN_DEFAULTS },
  qwen3: { prefix: "Qwen3", defaults: { ...QWEN_DEFAULTS, head_dim: 128 } },
};

export const DECODER_TYPES = Object.keys(FAMILIES);

const countSchema = z.int().positive();
const positiveSchema = z.number().positive();
/** Bounded, because each layer's tensor specs are allocated before they are validated against the weights. */
export const layerCountSchema = countSchema.max(1000);

const ropeSchema = z.object({
  rope_type: z.string().optional(),
  type: z.string().optional(),
  rope_theta: positiveSchema.optional(),
  partial_rotary_factor: z.number().nullish(),
  factor: positiveSchema.optional(),
  low_freq_factor: positiveSchema.optional(),
  high_freq_factor: positiveSchema.optional(),
  original_max_position_embeddings: countSchema.optional(),
});

const configSchema = z.object({
  architectures: z.array(z.string()).nullish(),
  vocab_size: countSchema,
  hidden_size: countSchema.default(4096),
  intermediate_size: countSchema,
  num_hidden_layers: layerCountSchema.default(32),
  num_attention_heads: countSchema.default(32),
  num_key_value_heads: countSchema.nullish(),
  head_dim: countSchema.nullish(),
  hidden_act: z.string().default("silu"),
  max_position_embeddings: countSchema,
  rms_norm_eps: positiveSchema.default(1e-6),
  tie_word_embeddings: z.boolean().default(false),
  attention_bias: z.boolean().default(false),
  mlp_bias: z.boolean().default(false),
  rope_theta: positiveSchema.nullish(),
  rope_scaling: ropeSchema.nullish(),
  rope_parameters: ropeSchema.nullish(),
  partial_rotary_factor: z.number().nullish(),
  use_sliding_window: z.boolean().default(false),
  sliding_window: z.number().nullable().default(4096),
  max_window_layers: z.int().default(28),
  layer_types: z.array(z.string()).nullish(),
  quantization_config: z.unknown().optional(),
  pad_token_id: z.unknown().optional(),
  num_labels: z.int().optional(),
  id2label: z.record(z.string(), z.unknown()).nullish(),
});

type RawConfig = z.infer<typeof configSchema>;

/** Reads `config.json` with transformers' defaults. Throws an `UnsupportedError` for a setting that the engine lacks. */
export async function readModelConfig(
  directory: string,
  readerVersion: ReaderVersion = READER_VERSION,
): Promise<ModelConfig> {
  const file = join(directory, "config.json");
  const json = await readJson(file, z.looseObject({ model_type: z.string() }));
  if (!DECODER_TYPES.includes(json.model_type)) {
    throw createUnsupportedError(file, `model_type "${json.model_type}"`, DECODER_TYPES.join(", "));
  }
  if (readerVersion > 1) rejectCustomCode(json.auto_map, file);
  const architecture = json.model_type as ModelConfig["architecture"];
  const { prefix, defaults } = FAMILIES[architecture];
  const raw = validateContent({ ...defaults, ...json }, configSchema, file);

  if (raw.quantization_config) throw createUnsupportedError(file, "quantization_config", "unquantized weights");
  if (raw.hidden_act !== "silu") throw createUnsupportedError(file, `hidden_act "${raw.hidden_act}"`, "silu");
  if (hasSlidingWindow(raw)) throw createUnsupportedError(file, "sliding window attention", "full attention");

  const head = parseHeadType(raw, prefix, file);
  const readsPadToken = head === "score" && readerVersion > 1;
  return {
    architecture,
    head,
    padTokenId: readsPadToken
      ? validateContent(raw.pad_token_id ?? undefined, z.int().optional(), `${file}: pad_token_id`)
      : undefined,
    layerCount: raw.num_hidden_layers,
    hiddenSize: raw.hidden_size,
    intermediateSize: raw.intermediate_size,
    ...parseAttentionShape(raw, file),
    vocabSize: raw.vocab_size,
    normEps: raw.rms_norm_eps,
    contextLength: raw.max_position_embeddings,
    tiedEmbeddings: raw.tie_word_embeddings,
    qkvBias: architecture === "qwen2" || raw.attention_bias,
    outputBias: architecture !== "qwen2" && raw.attention_bias,
    mlpBias: architecture === "llama" && raw.mlp_bias,
    qkNorm: architecture === "qwen3",
    ...parseRope(raw, file),
  };
}

export function createUnsupportedError(file: string, feature: string, supported: string): UnsupportedError {
  return new UnsupportedError(`${file}: ${feature} is not supported (supported: ${supported})`);
}

/** Throws if `autoMap` replaces one of transformers' config, model or tokenizer classes with the repository's Python code. */
export function rejectCustomCode(autoMap: unknown, file: string): void {
  // Older tokenizer configs hold the two tokenizer classes as a list.
  const entries = Object.entries(Array.isArray(autoMap) ? { AutoTokenizer: autoMap } : (autoMap ?? {}));
  const customEntry = entries.find(([autoClass]) => /^Auto(Config|Model|Tokenizer)/.test(autoClass));
  if (!customEntry) return;
  throw new UnsupportedError(
    `${file}: auto_map sets ${customEntry[0]} to the custom code ${JSON.stringify(customEntry[1])}, which dpwriter cannot run. If that code equals transformers' own, remove auto_map from a local copy of the model`,
  );
}

function hasSlidingWindow(raw: RawConfig): boolean {
  if (raw.layer_types) return raw.layer_types.includes("sliding_attention");
  return raw.use_sliding_window && raw.sliding_window !== null && raw.max_window_layers < raw.num_hidden_layers;
}

function parseHeadType(raw: RawConfig, prefix: string, file: string): ModelConfig["head"] {
  const causalClass = `${prefix}ForCausalLM`;
  const scoreClass = `${prefix}ForSequenceClassification`;
  const name = raw.architectures?.[0] ?? causalClass;
  // An embedder may be saved as the bare backbone.
  if (name === causalClass || name === `${prefix}Model`) return "causal";
  if (name !== scoreClass)
    throw createUnsupportedError(file, `architecture "${name}"`, `${causalClass}, ${scoreClass}`);
  const labelCount = raw.id2label ? Object.keys(raw.id2label).length : (raw.num_labels ?? 2);
  if (labelCount !== 1)
    throw createUnsupportedError(file, `a classifier with ${labelCount} labels`, "a reward model with one label");
  return "score";
}

function parseAttentionShape(raw: RawConfig, file: string): Pick<ModelConfig, "headCount" | "kvHeadCount" | "headDim"> {
  const headCount = raw.num_attention_heads;
  const kvHeadCount = raw.num_key_value_heads ?? headCount;
  const headDim = raw.head_dim ?? raw.hidden_size / headCount;
  if (headCount % kvHeadCount !== 0) {
    throw new FormatError(
      `${file}: num_attention_heads (${headCount}) is not a multiple of num_key_value_heads (${kvHeadCount})`,
    );
  }
  if (headDim % 2 !== 0) {
    const origin = raw.head_dim ? "head_dim" : "hidden_size / num_attention_heads";
    throw new FormatError(`${file}: ${origin} is ${headDim}, but rotary embeddings need an even integer`);
  }
  return { headCount, kvHeadCount, headDim };
}

/** transformers 5 writes `rope_parameters`; earlier versions write `rope_theta` and `rope_scaling`. */
function parseRope(raw: RawConfig, file: string): Pick<ModelConfig, "ropeTheta" | "ropeScaling"> {
  const rope = { ...raw.rope_parameters, ...raw.rope_scaling };
  const rotaryFraction = rope.partial_rotary_factor ?? raw.partial_rotary_factor ?? 1;
  if (rotaryFraction !== 1) throw createUnsupportedError(file, `partial_rotary_factor ${rotaryFraction}`, "1");

  const ropeTheta = rope.rope_theta ?? raw.rope_theta ?? 10_000;
  const type = raw.rope_scaling?.rope_type ?? raw.rope_scaling?.type ?? rope.rope_type ?? rope.type ?? "default";
  if (type === "default") return { ropeTheta };
  if (type !== "llama3") throw createUnsupportedError(file, `rope type "${type}"`, "default, llama3");

  const { factor, low_freq_factor: lowFreqFactor, high_freq_factor: highFreqFactor } = rope;
  if (!factor || !lowFreqFactor || !highFreqFactor) {
    throw new FormatError(`${file}: llama3 rope scaling needs factor, low_freq_factor and high_freq_factor`);
  }
  const originalContextLength = rope.original_max_position_embeddings ?? raw.max_position_embeddings;
  return { ropeTheta, ropeScaling: { factor, lowFreqFactor, highFreqFactor, originalContextLength } };
}

/** The divisor of each rotary frequency. Llama 3 scales the low ones, keeps the high ones, and interpolates between. */
export function computeRopeDivisors({ headDim, ropeTheta, ropeScaling }: ModelConfig): Float32Array {
  return Float32Array.from({ length: headDim / 2 }, (_, i) => {
    if (!ropeScaling) return 1;
    const { factor, lowFreqFactor: low, highFreqFactor: high, originalContextLength } = ropeScaling;
    const rotationCount = originalContextLength / (2 * Math.PI * ropeTheta ** ((2 * i) / headDim));
    const interpolationWeight = clamp((rotationCount - low) / (high - low), 0, 1);
    return 1 / ((1 - interpolationWeight) / factor + interpolationWeight);
  });
}
