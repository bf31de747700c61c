import { mkdtemp, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { listWeightSpecs } from "../src/engine/local/model.ts";
import { readModelConfig } from "../src/model/config/model-config.ts";
import { writeSafetensors } from "../src/model/safetensors/tensors.ts";
import { createRandom, sampleGaussian } from "../src/util/random.ts";
import { type TinyTokenizerOptions, writeTinyTokenizer } from "./model/tiny-tokenizer.ts";

export function createTemporaryDirectory() {
  return mkdtemp(join(tmpdir(), "dpwriter-"));
}

export interface TinyModelOptions extends TinyTokenizerOptions {
  directory?: string;
  /** Fields of config.json that override those of a two-layer Llama. */
  config?: Record<string, unknown>;
  /** The number of embedding rows that have no token. */
  paddingRowCount?: number;
  seed?: number;
  /** Changes a tensor before it is written. */
  edit?: (name: string, data: Float32Array, shape: number[]) => void;
}

/** Writes a Hugging Face model directory with random f32 weights, and returns its path. */
export async function writeTinyModel(options: TinyModelOptions = {}) {
  const directory = options.directory ?? (await createTemporaryDirectory());
  const rowCount = (await writeTinyTokenizer(directory, options)) + (options.paddingRowCount ?? 0);
  const json = {
    model_type: "llama",
    vocab_size: rowCount,
    hidden_size: 64,
    intermediate_size: 128,
    num_hidden_layers: 2,
    num_attention_heads: 2,
    num_key_value_heads: 1,
    head_dim: 32,
    max_position_embeddings: 4096,
    tie_word_embeddings: true,
    ...options.config,
  };
  await writeFile(join(directory, "config.json"), JSON.stringify(json));
  const layout = { config: await readModelConfig(directory), baseVocabSize: rowCount, hasHead: true };
  const tensors = listWeightSpecs(layout, "f32").map(({ name, shape: specShape }) => {
    const shape = /embed_tokens|lm_head/.test(name) ? [rowCount, specShape[1]] : [...specShape];
    const random = createRandom(options.seed ?? 0, name);
    const [mean, standardDeviation] = name.includes("norm") ? [1, 0.1] : [0, 0.8 / Math.sqrt(shape.at(-1))];
    const data = new Float32Array(shape.reduce((a, b) => a * b)).map(
      () => mean + standardDeviation * sampleGaussian(random),
    );
    options.edit?.(name, data, shape);
    return { name, shape, data };
  });
  await writeSafetensors(join(directory, "model.safetensors"), tensors, { format: "pt" });
  return directory;
}
