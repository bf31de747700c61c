// The model to export: its settings, its files and the shapes of its tensors.
import { getMatrixShape } from "../engine/local/backend.ts";
import { openWeightMath, type WeightMath } from "../engine/local/backends/ggml/weight-math.ts";
import { withCheckpoint } from "../engine/local/checkpoint.ts";
import { checkShapes, isEmbeddingWeight, listWeightSpecs } from "../engine/local/model.ts";
import { getUntrainedSettings, loadRenderer, type Renderer, type RendererSettings } from "../model/chat/renderer.ts";
import type { LocatedModel } from "../model/checkpoint/metadata.ts";
import { type ModelConfig, readModelConfig } from "../model/config/model-config.ts";
import { openWeights, type Weights } from "../model/safetensors/tensors.ts";
import { FormatError, UnsupportedError } from "../util/errors.ts";
import { range } from "../util/numbers.ts";
import type { JobOptions } from "../util/progress.ts";

export interface ExportSource extends JobOptions {
  located: LocatedModel;
  /** `vocabSize` covers every token, and is never less than the base model's. */
  config: ModelConfig;
  settings: RendererSettings;
  renderer: Renderer;
  math: WeightMath;
  base: Weights;
  /** At most one of these two. */
  lora?: { file: Weights; scale: number; tokens: number[] };
  full?: Weights;
}

export interface TensorShape {
  name: string;
  /** Outermost first. */
  shape: number[];
}

export async function withSource<T>(
  located: LocatedModel,
  options: JobOptions,
  use: (source: ExportSource) => Promise<T>,
): Promise<T> {
  const { directory, checkpoint } = located;
  const baseConfig = await readModelConfig(directory, checkpoint?.metadata.readerVersion);
  if (baseConfig.head !== "causal")
    throw new UnsupportedError(`${directory} is a reward model: only causal language models are exported`);
  const settings = checkpoint?.metadata ?? getUntrainedSettings();
  const renderer = await loadRenderer(directory, settings);
  const { size, baseSize } = renderer.tokenizer;
  const config = { ...baseConfig, vocabSize: Math.max(baseConfig.vocabSize, size) };
  const math = await openWeightMath(options);
  await using base = await openWeights(directory);
  checkShapes(base, { config: baseConfig, baseVocabSize: baseSize, hasHead: true });
  const source = { ...options, located, config, settings, renderer, math, base };
  if (!checkpoint || checkpoint.directory === directory) return await use(source);
  return await withCheckpoint(
    checkpoint.directory,
    (file, header) => {
      const trainedSource =
        header.mode === "lora" ? { ...source, lora: { file, ...header } } : { ...source, full: file };
      checkCheckpointShapes(trainedSource, file);
      return use(trainedSource);
    },
    { directory, tokenizer: renderer.tokenizer },
  );
}

export function listTensors({ config }: ExportSource): TensorShape[] {
  return listWeightSpecs({ config, baseVocabSize: config.vocabSize, hasHead: true }, "f32").map(({ name, shape }) => ({
    name,
    shape: isEmbeddingWeight(name) ? [config.vocabSize, config.hiddenSize] : [...shape],
  }));
}

/** Throws unless every tensor of the checkpoint matches a weight of the base model; any other would be dropped silently. */
function checkCheckpointShapes(source: ExportSource, file: Weights): void {
  const { config, lora, renderer } = source;
  const { size, baseSize } = renderer.tokenizer;
  const expected = new Map<string, number[]>();
  for (const { name, shape } of listWeightSpecs({ config, baseVocabSize: baseSize, hasHead: true }, "f32")) {
    const moduleName = name.replace(/\.weight$/, "");
    if (!lora) expected.set(name, getMatrixShape({ shape }));
    else if (isEmbeddingWeight(name)) {
      if (lora.tokens.length > 0) expected.set(`${name}.rows`, [lora.tokens.length, shape[1]]);
    } else if (file.has(`${moduleName}.lora_A`)) {
      const [rank] = file.getInfo(`${moduleName}.lora_A`).shape;
      expected.set(`${moduleName}.lora_A`, [rank, shape[1]]).set(`${moduleName}.lora_B`, [rank, shape[0]]);
    }
  }
  const mismatchedName = [...expected.keys(), ...file.listNames()].find(
    (name) => `${file.getInfo(name).shape}` !== `${expected.get(name)}`,
  );
  const addedIds = range(size - baseSize, baseSize);
  const newTokens = lora?.tokens.filter((id) => id >= baseSize) ?? addedIds;
  if (mismatchedName || `${newTokens}` !== `${addedIds}`) {
    throw new FormatError(
      `${file.source}: it was made for another model (${mismatchedName ?? "its new tokens"} would not fit)`,
    );
  }
}
