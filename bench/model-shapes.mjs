// Published models' configs, and the other files that a model of that shape needs to load without a download.
import { createBpeFiles, createWordPieceFiles } from "./generated-tokenizer.mjs";

const QWEN = {
  model_type: "qwen3",
  architectures: ["Qwen3ForCausalLM"],
  vocab_size: 151_936,
  head_dim: 128,
  num_key_value_heads: 8,
  max_position_embeddings: 40_960,
  rope_theta: 1_000_000,
  tie_word_embeddings: true,
};
export const QWEN_SHAPES = {
  "qwen-0.6b": { ...QWEN, num_hidden_layers: 28, hidden_size: 1024, intermediate_size: 3072, num_attention_heads: 16 },
  "qwen-4b": { ...QWEN, num_hidden_layers: 36, hidden_size: 2560, intermediate_size: 9728, num_attention_heads: 32 },
};
/** Fewer than `vocab_size`, as in the published tokenizer. */
const QWEN_TOKEN_COUNT = 151_669;

const LLAMA_8B = {
  model_type: "llama",
  vocab_size: 128_256,
  num_hidden_layers: 32,
  hidden_size: 4096,
  intermediate_size: 14_336,
  num_attention_heads: 32,
  num_key_value_heads: 8,
  head_dim: 128,
  max_position_embeddings: 131_072,
  rms_norm_eps: 1e-5,
  rope_theta: 500_000,
  rope_scaling: {
    rope_type: "llama3",
    factor: 8,
    low_freq_factor: 1,
    high_freq_factor: 4,
    original_max_position_embeddings: 8192,
  },
};

const MINILM = {
  model_type: "bert",
  architectures: ["BertModel"],
  dtype: "float32",
  vocab_size: 30_522,
  num_hidden_layers: 6,
  hidden_size: 384,
  intermediate_size: 1536,
  num_attention_heads: 12,
  max_position_embeddings: 512,
  type_vocab_size: 2,
};

const SMOKE_SHAPE = {
  // The workloads' prompts have ids up to 5,099.
  vocab_size: 5120,
  num_hidden_layers: 2,
  hidden_size: 64,
  intermediate_size: 128,
  num_attention_heads: 2,
  num_key_value_heads: 1,
  head_dim: 32,
};

/** What sentence-transformers saves beside a model. */
function createPoolingFiles(poolingMode, hiddenSize, maxTokenCount) {
  const paths = { Transformer: "", Pooling: "1_Pooling", Normalize: "2_Normalize" };
  return {
    "modules.json": Object.entries(paths).map(([type, path], idx) => ({
      idx,
      name: `${idx}`,
      path,
      type: `sentence_transformers.models.${type}`,
    })),
    "1_Pooling/config.json": { word_embedding_dimension: hiddenSize, pooling_mode: poolingMode },
    "sentence_bert_config.json": { max_seq_length: maxTokenCount },
  };
}

const toRewardModel = (config, family) => ({
  ...config,
  architectures: [`${family}ForSequenceClassification`],
  id2label: { 0: "score" },
});

const CONFIGS = {
  ...QWEN_SHAPES,
  "reward-0.6b": toRewardModel(QWEN_SHAPES["qwen-0.6b"], "Qwen3"),
  "reward-8b": toRewardModel(LLAMA_8B, "Llama"),
  "embedder-0.6b": { ...QWEN_SHAPES["qwen-0.6b"], architectures: ["Qwen3Model"], vocab_size: QWEN_TOKEN_COUNT },
  minilm: MINILM,
};

/** With `isSmoke`, every dimension is tiny. */
export const getModelConfig = (name, isSmoke) => ({ ...CONFIGS[name], ...(isSmoke && SMOKE_SHAPE) });

/** The JSON files, by relative path, of a model with this config and a generated tokenizer. */
export function createModelFiles(config) {
  const { vocab_size: vocabSize, hidden_size: hiddenSize } = config;
  if (config.model_type === "bert")
    return {
      "config.json": config,
      ...createWordPieceFiles(vocabSize),
      ...createPoolingFiles("mean", hiddenSize, 256),
    };
  const isEmbedder = config.architectures[0].endsWith("Model");
  return {
    "config.json": config,
    ...createBpeFiles(Math.min(vocabSize, QWEN_TOKEN_COUNT), { appendsEndOfText: isEmbedder }),
    ...(isEmbedder && createPoolingFiles("lasttoken", hiddenSize, 8192)),
  };
}
