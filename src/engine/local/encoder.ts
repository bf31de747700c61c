// Loads a bidirectional encoder, and runs texts through it in packed batches.

import type { Pooling } from "../../model/config/embedder-config.ts";
import type { EncoderConfig } from "../../model/config/encoder-config.ts";
import { checkShape, openWeights, type Weights } from "../../model/safetensors/tensors.ts";
import { type Closable, makeDisposable } from "../../util/disposable.ts";
import { FormatError, LimitError } from "../../util/errors.ts";
import { range } from "../../util/numbers.ts";
import { type Backend, type EncoderModel, getMatrixShape, type TensorSpec } from "./backend.ts";
import { checkLayerCount, type WeightSettings } from "./model.ts";
import { bert } from "./nn/bert.ts";
import { classify, deberta } from "./nn/deberta.ts";
import type { EncoderInput, EncoderOps } from "./nn/ops.ts";

const ARCHITECTURES = { bert, deberta };

/** The last hidden states of all tokens or, for `output` "logits", the classifier's two logits for each input. */
export function runEncoderLayers<Hidden>(ops: EncoderOps<Hidden>, output: Pooling | "logits"): Hidden {
  const hidden = ARCHITECTURES[ops.config.architecture].forward(ops);
  return output === "logits" ? classify(ops, hidden) : hidden;
}

export interface Encoder extends Closable {
  /** One vector for each input: its pooled hidden states, or a DeBERTa classifier's two logits. */
  run(inputs: readonly EncoderInput[], output: Pooling | "logits", signal?: AbortSignal): Promise<Float32Array[]>;
}

/** An id outside the embedding matrix would abort the process. */
function checkInput({ tokens }: EncoderInput, { contextLength, vocabSize }: EncoderConfig): void {
  if (tokens.length === 0 || tokens.length > contextLength) {
    throw new LimitError(`An encoder input must have 1 to ${contextLength} tokens; received ${tokens.length}`);
  }
  const invalidId = tokens.find((id) => !(id >= 0 && id < vocabSize));
  if (invalidId !== undefined) {
    throw new FormatError(`The tokenizer produced id ${invalidId}, but the model has ${vocabSize} embedding rows`);
  }
}

/** Batches of input indices, longest first, so that equal lengths are adjacent and the workspace is sized once. */
export function packEncoderInputs(inputs: readonly EncoderInput[], maxTokenCount: number): number[][] {
  const getLength = (index: number): number => inputs[index].tokens.length;
  const batches: number[][] = [];
  let availableTokens = -1;
  for (const index of range(inputs.length).sort((a, b) => getLength(b) - getLength(a))) {
    if (getLength(index) > availableTokens) {
      batches.push([]);
      availableTokens = maxTokenCount;
    }
    batches[batches.length - 1].push(index);
    availableTokens -= getLength(index);
  }
  return batches;
}

export async function openEncoder(
  { backend }: { backend: Backend },
  directory: string,
  config: EncoderConfig,
  {
    precision: requestedPrecision = "auto",
    signal,
  }: Partial<Pick<WeightSettings, "precision">> & { signal?: AbortSignal } = {},
): Promise<Encoder & AsyncDisposable> {
  const { prefix, getShapes: shapes } = ARCHITECTURES[config.architecture];
  await using file = makeDisposable(await openWeights(directory));
  const resolveName = (name: string): string => getStoredName(file, prefix, name);
  // Validate config.json's dimensions against the safetensors header before allocating device memory.
  checkLayerCount(file, config.layerCount, (index) => resolveName(`encoder.layer.${index}.output.dense.weight`));
  const expected = Object.entries(shapes(config));
  for (const [name, shape] of expected) checkShape(file, resolveName(name), shape, "config.json implies");

  const storedPrecision = file.getInfo(resolveName(expected[0][0])).dtype === "F32" ? "f32" : backend.halfType;
  const precision = requestedPrecision === "auto" ? storedPrecision : requestedPrecision;
  const specs = expected.map(([name, shape]): TensorSpec => ({ name, shape, type: shape[1] ? precision : "f32" }));
  using onError = new DisposableStack();
  const weights = onError.adopt(backend.createStore(specs), (store) => store.free());
  for (const spec of specs) {
    signal?.throwIfAborted();
    await weights.load(spec.name, file, resolveName(spec.name), getMatrixShape(spec)[0]);
  }
  onError.move();
  const model: EncoderModel = { config, weights, precision };
  return makeDisposable<Encoder>({
    async run(inputs, output, runSignal) {
      for (const input of inputs) checkInput(input, config);
      return backend.runEncoder(model, inputs, output, runSignal);
    },
    close: () => backend.withLock(() => weights.free()),
  });
}

/** A checkpoint with a task head prefixes its names. Legacy checkpoints name a norm's parameters gamma and beta. */
function getStoredName(file: Weights, prefix: string, name: string): string {
  const legacyName = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
  return [prefix + name, prefix + legacyName, legacyName].find((candidate) => file.has(candidate)) ?? name;
}
