// Full fine-tuning: f32 master weights, and a working copy in the model's own precision.
import { openWeights } from "../../model/safetensors/tensors.ts";
import { makeDisposable } from "../../util/disposable.ts";
import type { PolicySpec } from "../types.ts";
import type { Model, TensorStore, WeightLayout } from "./backend.ts";
import { isEmbeddingWeight, readWeights } from "./model.ts";
import { initializeTokenEmbeddings } from "./token-embeddings.ts";

/** Fills `masters` with the base weights and the added tokens' embeddings, and copies the result into `model`. */
export async function initializeMasters(
  masters: TensorStore,
  model: Model,
  layout: WeightLayout,
  spec: PolicySpec,
): Promise<void> {
  const { backend } = model;
  await using file = makeDisposable(await openWeights(spec.directory));
  await readWeights(file, masters, layout, spec);
  for (const embedding of [...masters.specs.keys()].filter(isEmbeddingWeight)) {
    for (const [id, row] of await initializeTokenEmbeddings(model, embedding, spec.tokenizer, spec.seed)) {
      await backend.withLock(() => masters.writeRows(embedding, id, row));
    }
  }
  await backend.withLock(() => model.weights.copyFrom(masters));
}
