import { join } from "node:path";
import { readModelConfig } from "../../model/config/model-config.ts";
import { openWeights, writeSafetensors } from "../../model/safetensors/tensors.ts";
import { makeDisposable } from "../../util/disposable.ts";
import { FormatError } from "../../util/errors.ts";
import type { SamplerSpec } from "../types.ts";
import { getMatrixShape } from "./backend.ts";
import { type CheckpointHeader, WEIGHTS_FILE } from "./checkpoint.ts";
import { getStoredName, isEmbeddingWeight, listWeightSpecs } from "./model.ts";

/** A run's base model, with the tokenizer as that run reads it. */
export type BaseModel = Pick<SamplerSpec, "directory" | "tokenizer">;

/** Converts a fine-tuned copy of `base`, in Hugging Face's layout, into a checkpoint's weights. */
export async function importFullWeights(
  sourceDirectory: string,
  base: BaseModel,
  checkpointDirectory: string,
): Promise<void> {
  const { readerVersion, baseSize } = base.tokenizer;
  const config = await readModelConfig(base.directory, readerVersion);
  await using file = makeDisposable(await openWeights(sourceDirectory));
  const tensors = [];
  for (const { name, shape } of listWeightSpecs({ config, baseVocabSize: baseSize, hasHead: true }, "f32")) {
    const [rowCount, columnCount] = getMatrixShape({ shape });
    const storedValues = await file.readFloat32(getStoredName(file, name));
    // The file's embedding matrices may be padded to a different row count.
    const usedLength = columnCount * (isEmbeddingWeight(name) ? baseSize : rowCount);
    if (storedValues.length < usedLength || (storedValues.length > usedLength && !isEmbeddingWeight(name))) {
      throw new FormatError(`${file.source}: the shape of ${name} does not fit the model at ${base.directory}`);
    }
    const data = isEmbeddingWeight(name) ? new Float32Array(columnCount * rowCount) : storedValues;
    if (data !== storedValues) data.set(storedValues.subarray(0, usedLength));
    tensors.push({ name, shape: [rowCount, columnCount], data });
  }
  const header: CheckpointHeader = { version: 1, mode: "full" };
  await writeSafetensors(join(checkpointDirectory, WEIGHTS_FILE), tensors, { dpwriter: JSON.stringify(header) });
}
