// Writes a GGUF with llama.cpp's tensor names and conventions.
import type { StoredType } from "../engine/local/backends/ggml/weight-math.ts";
import { isEmbeddingWeight } from "../engine/local/model.ts";
import { computeRopeDivisors, createUnsupportedError, type ModelConfig } from "../model/config/model-config.ts";
import { encodeGguf, type GgufMetadata } from "./gguf-file.ts";
import { buildTokenizerMetadata } from "./gguf-tokenizer.ts";
import { formatModelfile } from "./modelfile.ts";
import { writeFiles } from "./output-directory.ts";
import { type OutputTensor, type QuantizationReport, Quantizer } from "./quantization.ts";
import { type ExportSource, listTensors, type TensorShape } from "./source.ts";
import { readTensorChunks, type TensorChunk } from "./tensor-chunks.ts";
import { SAMPLING } from "./tokenizer.ts";

const GGUF_FILE = "model.gguf";

const FILE_TYPES: Record<StoredType, number> = { f32: 0, f16: 1, q4_0: 2, q8_0: 7, bf16: 32 };
/** The number of values that share a scale in the quantized types. */
const QUANTIZATION_BLOCK_SIZE = 32;

const GGUF_MODULE_NAMES: Record<string, string> = {
  embed_tokens: "token_embd",
  norm: "output_norm",
  lm_head: "output",
  input_layernorm: "attn_norm",
  q_proj: "attn_q",
  k_proj: "attn_k",
  v_proj: "attn_v",
  o_proj: "attn_output",
  q_norm: "attn_q_norm",
  k_norm: "attn_k_norm",
  post_attention_layernorm: "ffn_norm",
  gate_proj: "ffn_gate",
  up_proj: "ffn_up",
  down_proj: "ffn_down",
};

export async function writeGguf(
  source: ExportSource,
  directory: string,
  type: StoredType,
  name: string,
): Promise<QuantizationReport> {
  const { config, math } = source;
  checkArchitecture(source);
  const metadata = { ...buildModelMetadata(config, type, name), ...(await buildTokenizerMetadata(source)) };
  const tensors = listTensors(source).map(
    (tensor): OutputTensor => ({
      name: toGgufName(tensor.name),
      shape: tensor.shape,
      type: selectTensorType(tensor, type),
      readChunks: () => readGgufChunks(source, tensor),
    }),
  );
  if (config.ropeScaling) {
    const values = computeRopeDivisors(config);
    tensors.push({ name: "rope_freqs.weight", shape: [values.length], type: "f32", readChunks: () => [{ values }] });
  }
  const quantizer = new Quantizer(source, tensors);
  const ggufTensors = tensors.map((tensor) => ({
    ...tensor,
    typeId: math.getTypeId(tensor.type),
    byteLength: quantizer.getByteLength(tensor),
    readBytes: () => quantizer.quantize(tensor),
  }));
  await writeFiles(directory, {
    Modelfile: formatModelfile(source, GGUF_FILE, metadata),
    [GGUF_FILE]: encodeGguf(metadata, ggufTensors),
  });
  return quantizer.getReport();
}

/** Throws for settings that llama.cpp's Qwen architectures do not support. */
function checkArchitecture({ config, located }: ExportSource): void {
  const { architecture, ropeScaling, outputBias, headCount, headDim, hiddenSize } = config;
  const problem =
    architecture !== "llama" &&
    ((ropeScaling && "llama3 rope scaling") ||
      (outputBias && "attention_bias") ||
      (architecture === "qwen2" &&
        headCount * headDim !== hiddenSize &&
        "a head_dim other than hidden_size / num_attention_heads"));
  if (problem)
    throw createUnsupportedError(located.directory, `a GGUF of ${architecture} with ${problem}`, "peft, merged");
}

function toGgufName(name: string): string {
  const [module, kind] = name.split(".").slice(-2);
  const layer = name.match(/layers\.(\d+)/)?.[1];
  return `${layer ? `blk.${layer}.` : ""}${GGUF_MODULE_NAMES[module]}.${kind}`;
}

/** Norms and biases stay f32. Embedding matrices keep at least 8 bits, since they affect every logit. */
function selectTensorType({ name, shape }: TensorShape, type: StoredType): StoredType {
  if (shape.length === 1) return "f32";
  if (!type.startsWith("q")) return type;
  if (shape[1] % QUANTIZATION_BLOCK_SIZE !== 0) return "f16";
  return isEmbeddingWeight(name) ? "q8_0" : type;
}

async function* readGgufChunks(source: ExportSource, tensor: TensorShape): AsyncGenerator<TensorChunk> {
  const { architecture, headDim } = source.config;
  const needsPermutation = architecture === "llama" && /\.[qk]_proj\./.test(tensor.name);
  const reorder = (values: Float32Array): Float32Array => interleaveRows(values, headDim, tensor.shape[1] ?? 1);
  for await (const chunk of readTensorChunks(source, tensor)) {
    yield needsPermutation
      ? { values: reorder(chunk.values), baseValues: chunk.baseValues && reorder(chunk.baseValues) }
      : chunk;
  }
}

/** transformers rotates a head's row i with row i + headDim / 2. llama.cpp's Llama rotates neighbouring rows. */
function interleaveRows(values: Float32Array, headDim: number, rowLength: number): Float32Array {
  const result = new Float32Array(values.length);
  for (let row = 0; row < values.length / rowLength; row++) {
    const i = row % headDim;
    const sourceRow = row - i + (i >> 1) + (i % 2) * (headDim / 2);
    result.set(values.subarray(sourceRow * rowLength, (sourceRow + 1) * rowLength), row * rowLength);
  }
  return result;
}

function buildModelMetadata(config: ModelConfig, type: StoredType, name: string): GgufMetadata {
  const shape = {
    vocab_size: config.vocabSize,
    context_length: config.contextLength,
    block_count: config.layerCount,
    embedding_length: config.hiddenSize,
    feed_forward_length: config.intermediateSize,
    "attention.head_count": config.headCount,
    "attention.head_count_kv": config.kvHeadCount,
    "attention.key_length": config.headDim,
    "attention.value_length": config.headDim,
    "attention.layer_norm_rms_epsilon": { float: config.normEps },
    "rope.dimension_count": config.headDim,
    "rope.freq_base": { float: config.ropeTheta },
  };
  return {
    "general.architecture": config.architecture,
    "general.type": "model",
    "general.name": name,
    "general.file_type": FILE_TYPES[type],
    "general.quantization_version": 2,
    "general.sampling.temp": { float: SAMPLING.temperature },
    "general.sampling.top_p": { float: SAMPLING.topP },
    ...Object.fromEntries(Object.entries(shape).map(([key, value]) => [`${config.architecture}.${key}`, value])),
  };
}
