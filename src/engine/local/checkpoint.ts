// A checkpoint is weights.safetensors (f32 master weights) and optimizer.safetensors. A vector is stored as one row.
import { join } from "node:path";
import { z } from "zod";
import { isPeftAdapter, openPeftAdapter } from "../../model/peft/adapter.ts";
import type { PeftBase } from "../../model/peft/token-rows.ts";
import { checkShape, openSafetensors, type Weights, writeSafetensors } from "../../model/safetensors/tensors.ts";
import { makeDisposable } from "../../util/disposable.ts";
import { FormatError } from "../../util/errors.ts";
import { createVersionSchema, parseJson } from "../../util/files.ts";
import { type AdamWState, getMatrixShape, type TensorStore } from "./backend.ts";

export const WEIGHTS_FILE = "weights.safetensors";
export const OPTIMIZER_FILE = "optimizer.safetensors";

const versionSchema = createVersionSchema(1);
/** The token ids of an adapter's embedding rows, in row order. */
const tokenIdsSchema = z
  .array(z.int().nonnegative())
  .refine((ids) => ids.every((id, i) => i === 0 || id > ids[i - 1]), "expected ids that ascend");
const headerSchema = z.discriminatedUnion("mode", [
  z.object({ version: versionSchema, mode: z.literal("full") }),
  z.object({ version: versionSchema, mode: z.literal("lora"), scale: z.number(), tokens: tokenIdsSchema }),
]);
export type CheckpointHeader = z.infer<typeof headerSchema>;

export async function saveCheckpoint(
  directory: string,
  header: CheckpointHeader,
  optimizer: AdamWState,
): Promise<void> {
  const listTensors = (store: TensorStore, prefix = "") =>
    Array.from(store.specs.values(), (spec) => ({
      name: prefix + spec.name,
      shape: getMatrixShape(spec),
      data: () => store.read(spec.name),
    }));
  await writeSafetensors(join(directory, WEIGHTS_FILE), listTensors(optimizer.masterWeights), {
    dpwriter: JSON.stringify(header),
  });
  const moments = [...listTensors(optimizer.firstMoments, "m."), ...listTensors(optimizer.secondMoments, "v.")];
  await writeSafetensors(join(directory, OPTIMIZER_FILE), moments, { steps: `${optimizer.stepCount}` });
}

/** Opens the weights of a checkpoint, or of a PEFT adapter on `base`, for the duration of `action`. */
export async function withCheckpoint<T>(
  directory: string,
  action: (file: Weights, header: CheckpointHeader) => Promise<T>,
  base?: PeftBase,
): Promise<T> {
  await using file = makeDisposable(
    await (isPeftAdapter(directory)
      ? openPeftAdapter(directory, base)
      : openSafetensors(join(directory, WEIGHTS_FILE))),
  );
  if (!file.metadata.dpwriter) throw new FormatError(`${file.source}: not a dpwriter checkpoint`);
  return await action(file, parseJson(file.metadata.dpwriter, headerSchema, file.source));
}

export async function loadIntoStore(
  file: Weights,
  store: TensorStore,
  signal?: AbortSignal,
  prefix = "",
): Promise<void> {
  for (const [name, spec] of store.specs) {
    signal?.throwIfAborted();
    checkShape(file, prefix + name, getMatrixShape(spec), "this model needs");
    await store.load(name, file, prefix + name, getMatrixShape(spec)[0]);
  }
}

export async function restoreOptimizer(directory: string, optimizer: AdamWState, signal?: AbortSignal): Promise<void> {
  await using file = makeDisposable(await openSafetensors(join(directory, OPTIMIZER_FILE)));
  optimizer.stepCount = parseJson(file.metadata.steps ?? "", z.int().nonnegative(), `${file.source}: steps`);
  await loadIntoStore(file, optimizer.firstMoments, signal, "m.");
  await loadIntoStore(file, optimizer.secondMoments, signal, "v.");
}
