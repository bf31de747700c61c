// A model's weights on the device, under the checkpoint's own names.

import type { ModelConfig } from "../../model/config/model-config.ts";
import { checkShape, openWeights, type Weights } from "../../model/safetensors/tensors.ts";
import { makeDisposable } from "../../util/disposable.ts";
import { FormatError, InputError, LimitError } from "../../util/errors.ts";
import { roundUp } from "../../util/numbers.ts";
import type { JobOptions } from "../../util/progress.ts";
import {
  type AdaptedModel,
  type Backend,
  type FloatType,
  getMatrixShape,
  type Model,
  type TensorSpec,
  type TensorStore,
  type WeightLayout,
} from "./backend.ts";

export const EMBEDDING = "model.embed_tokens.weight";
const OUTPUT_HEAD = "lm_head.weight";
export const SCORE_HEAD = "score.weight";

/** Embedding rows reserved for plan tags, beyond the tokenizer's own ids. */
export const MAX_ADDED_TOKENS = 64;
/** The row count of an embedding matrix is padded to a multiple of this. */
export const VOCAB_BLOCK_SIZE = 64;

export interface WeightSettings {
  precision: "auto" | FloatType;
  quantize?: "q8" | "q4";
}

export function getHeadName({ tiedEmbeddings }: ModelConfig): string {
  return tiedEmbeddings ? EMBEDDING : OUTPUT_HEAD;
}

/** The linear layers of one decoder layer. Each shape is [outputs, inputs]. */
export function listLinearLayers(config: ModelConfig): { name: string; shape: [number, number]; bias: boolean }[] {
  const { hiddenSize, intermediateSize, qkvBias, outputBias, mlpBias } = config;
  const querySize = config.headCount * config.headDim;
  const keySize = config.kvHeadCount * config.headDim;
  return [
    { name: "self_attn.q_proj", shape: [querySize, hiddenSize], bias: qkvBias },
    { name: "self_attn.k_proj", shape: [keySize, hiddenSize], bias: qkvBias },
    { name: "self_attn.v_proj", shape: [keySize, hiddenSize], bias: qkvBias },
    { name: "self_attn.o_proj", shape: [hiddenSize, querySize], bias: outputBias },
    { name: "mlp.gate_proj", shape: [intermediateSize, hiddenSize], bias: mlpBias },
    { name: "mlp.up_proj", shape: [intermediateSize, hiddenSize], bias: mlpBias },
    { name: "mlp.down_proj", shape: [hiddenSize, intermediateSize], bias: mlpBias },
  ];
}

export function listWeightSpecs(layout: WeightLayout, precision: FloatType, quantize?: "q8" | "q4"): TensorSpec[] {
  const { config } = layout;
  const createVectorSpec = (name: string, length = config.hiddenSize): TensorSpec => ({
    name,
    type: "f32",
    shape: [length],
  });
  const shape = [roundUp(layout.baseVocabSize + MAX_ADDED_TOKENS, VOCAB_BLOCK_SIZE), config.hiddenSize];
  const getStorageType = (inputSize: number, bits = quantize): TensorSpec["type"] =>
    bits && inputSize % 32 === 0 ? `${bits}_0` : precision;
  // Embedding matrices keep at least 8 bits, because their error affects every logit.
  const embeddingSpec = { type: getStorageType(config.hiddenSize, quantize && "q8"), shape };

  const specs: TensorSpec[] = [{ name: EMBEDDING, ...embeddingSpec }];
  for (let layerIndex = 0; layerIndex < config.layerCount; layerIndex++) {
    const layerPath = `model.layers.${layerIndex}`;
    specs.push(
      createVectorSpec(`${layerPath}.input_layernorm.weight`),
      createVectorSpec(`${layerPath}.post_attention_layernorm.weight`),
    );
    if (config.qkNorm)
      specs.push(...["q", "k"].map((x) => createVectorSpec(`${layerPath}.self_attn.${x}_norm.weight`, config.headDim)));
    for (const { name, shape, bias } of listLinearLayers(config)) {
      specs.push({ name: `${layerPath}.${name}.weight`, type: getStorageType(shape[1]), shape });
      if (bias) specs.push(createVectorSpec(`${layerPath}.${name}.bias`, shape[0]));
    }
  }
  specs.push(createVectorSpec("model.norm.weight"));
  if (layout.hasHead && config.head === "score")
    specs.push({ ...createVectorSpec(SCORE_HEAD), shape: [1, config.hiddenSize] });
  else if (layout.hasHead && !config.tiedEmbeddings) specs.push({ name: OUTPUT_HEAD, ...embeddingSpec });
  return specs;
}

/** A bare backbone, such as an embedder, is saved without the "model." prefix. */
export function getStoredName(file: Weights, name: string): string {
  const unprefixedName = name.replace(/^model\./, "");
  return !file.has(name) && file.has(unprefixedName) ? unprefixedName : name;
}

/** An f32 model stays f32. A 16-bit one takes the 16-bit type that the device is fastest in. */
export function resolvePrecision(file: Weights, settings: WeightSettings, halfType: FloatType): FloatType {
  if (settings.precision !== "auto") return settings.precision;
  return file.getInfo(getStoredName(file, EMBEDDING)).dtype === "F32" ? "f32" : halfType;
}

export async function loadModel(
  backend: Backend,
  directory: string,
  layout: WeightLayout,
  settings: WeightSettings,
  options: JobOptions = {},
): Promise<Model> {
  await using file = makeDisposable(await openWeights(directory));
  // Validate config.json's dimensions against the safetensors header before allocating device memory.
  checkShapes(file, layout);
  const model = backend.createModel(layout, resolvePrecision(file, settings, backend.halfType), settings.quantize);
  using onError = new DisposableStack();
  onError.defer(() => model.weights.free());
  await readWeights(file, model.weights, layout, options);
  onError.move();
  return model;
}

/** Fills a store that was created from `listWeightSpecs`. */
export async function readWeights(
  file: Weights,
  store: TensorStore,
  { baseVocabSize }: WeightLayout,
  { signal }: JobOptions,
): Promise<void> {
  for (const [name, spec] of store.specs) {
    signal?.throwIfAborted();
    await store.load(
      name,
      file,
      getStoredName(file, name),
      isEmbeddingWeight(name) ? baseVocabSize : getMatrixShape(spec)[0],
    );
  }
}

export function isEmbeddingWeight(name: string): boolean {
  return name === EMBEDDING || name === OUTPUT_HEAD;
}

/** `getTensorName` returns the stored name of any one tensor of a layer. */
export function checkLayerCount(file: Weights, count: number, getTensorName: (layerIndex: number) => string): void {
  if (!file.has(getTensorName(count - 1)) || file.has(getTensorName(count))) {
    throw new FormatError(`${file.source}: the weights do not have the ${count} layers that config.json states`);
  }
}

export function checkShapes(file: Weights, layout: WeightLayout): void {
  const { vocabSize, layerCount } = layout.config;
  if (layout.baseVocabSize > vocabSize) {
    throw new FormatError(
      `${file.source}: the tokenizer has ${layout.baseVocabSize} ids, but the model has ${vocabSize} rows`,
    );
  }
  checkLayerCount(file, layerCount, (index) => getStoredName(file, `model.layers.${index}.input_layernorm.weight`));
  const specs = listWeightSpecs(layout, "f32");
  const expectedNames = new Set(specs.map(({ name }) => getStoredName(file, name)));
  const unknownName = file
    .listNames()
    .find((name) => /^(model\.)?layers\..*\.(weight|bias)$/.test(name) && !expectedNames.has(name));
  if (unknownName) throw new FormatError(`${file.source}: it has ${unknownName}, which config.json does not describe`);
  for (const { name, shape } of specs) {
    const expected = isEmbeddingWeight(name) ? [vocabSize, shape[1]] : shape;
    checkShape(file, getStoredName(file, name), expected, "config.json implies");
  }
}

/** An id outside the embedding matrix would abort the process. */
export function checkTokens({ model, vocabSize }: AdaptedModel, tokens: readonly number[]): void {
  const { contextLength } = model.config;
  if (tokens.length > contextLength) {
    throw new LimitError(`A sequence of ${tokens.length} tokens exceeds the model's context of ${contextLength}`);
  }
  const invalidIndex = tokens.findIndex((token) => !Number.isInteger(token) || token < 0 || token >= vocabSize);
  if (invalidIndex >= 0)
    throw new InputError(`${tokens[invalidIndex]} is not one of the model's ${vocabSize} token ids`);
}
