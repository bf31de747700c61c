// Writes a Hugging Face model directory with the adapter merged into the weights.
import { join } from "node:path";
import { z } from "zod";
import type { StoredType } from "../engine/local/backends/ggml/weight-math.ts";
import type { FloatType } from "../model/safetensors/floats.ts";
import { encodeSafetensorsHeader, MODEL_WEIGHTS_FILE } from "../model/safetensors/tensors.ts";
import { readJson } from "../util/files.ts";
import { formatJson, writeFiles } from "./output-directory.ts";
import { type QuantizationReport, Quantizer } from "./quantization.ts";
import { type ExportSource, listTensors } from "./source.ts";
import { readTensorChunks } from "./tensor-chunks.ts";
import { buildTokenizerFiles } from "./tokenizer.ts";

const TORCH_TYPES: Partial<Record<StoredType, string>> = { f32: "float32", f16: "float16", bf16: "bfloat16" };
const CLASSES = { llama: "LlamaForCausalLM", qwen2: "Qwen2ForCausalLM", qwen3: "Qwen3ForCausalLM" };

export async function writeMerged(
  source: ExportSource,
  directory: string,
  type: StoredType,
): Promise<QuantizationReport> {
  const tensors = listTensors(source).map((tensor) => ({
    ...tensor,
    type,
    readChunks: () => readTensorChunks(source, tensor),
  }));
  const quantizer = new Quantizer(source, tensors);
  async function* encodeWeights(): AsyncGenerator<Uint8Array> {
    const dtype = type.toUpperCase() as FloatType;
    const entries = tensors.map(({ name, shape }) => ({ name, shape, dtype }));
    yield encodeSafetensorsHeader(entries, { format: "pt" });
    for (const tensor of tensors) yield* quantizer.quantize(tensor);
  }
  await writeFiles(directory, {
    ...(await buildTokenizerFiles(source)),
    "config.json": formatJson(await buildConfig(source, type)),
    [MODEL_WEIGHTS_FILE]: encodeWeights(),
  });
  return quantizer.getReport();
}

/** transformers 5 renamed the type and the rotary settings, and older readers silently miss the new names. */
async function buildConfig({ located, config, renderer }: ExportSource, type: StoredType): Promise<object> {
  const { ropeTheta, ropeScaling } = config;
  const scaling = ropeScaling && {
    rope_type: "llama3",
    factor: ropeScaling.factor,
    low_freq_factor: ropeScaling.lowFreqFactor,
    high_freq_factor: ropeScaling.highFreqFactor,
    original_max_position_embeddings: ropeScaling.originalContextLength,
  };
  return {
    ...(await readJson(join(located.directory, "config.json"), z.looseObject({}))),
    _name_or_path: undefined,
    auto_map: undefined,
    architectures: [CLASSES[config.architecture]],
    vocab_size: config.vocabSize,
    tie_word_embeddings: config.tiedEmbeddings,
    eos_token_id: renderer.chat.stops.length > 1 ? renderer.chat.stops : renderer.chat.endOfTurn,
    dtype: TORCH_TYPES[type],
    torch_dtype: TORCH_TYPES[type],
    rope_theta: ropeTheta,
    rope_scaling: scaling,
    rope_parameters: { rope_type: "default", ...scaling, rope_theta: ropeTheta },
  };
}
