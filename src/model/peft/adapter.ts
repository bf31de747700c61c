// Converts a PEFT LoRA adapter to dpwriter's checkpoint format.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { FormatError } from "../../util/errors.ts";
import { transpose } from "../../util/numbers.ts";
import {
  getLoraParameters,
  PEFT_CONFIG,
  PEFT_WEIGHTS,
  type PeftConfig,
  readPeftConfig,
} from "../config/adapter-config.ts";
import { createUnsupportedError } from "../config/model-config.ts";
import {
  createMemoryWeights,
  type FloatTensor,
  MODEL_WEIGHTS_FILE,
  openSafetensors,
  SHARD_INDEX_FILE,
  type Weights,
  writeSafetensors,
} from "../safetensors/tensors.ts";
import { listTargetModules } from "./targets.ts";
import { convertTrainedRows, getEmbeddingModule, type PeftBase, readBaseConfig } from "./token-rows.ts";

/** PEFT's prefix to the model's own tensor names. */
export const PEFT_PREFIX = "base_model.model.";
const LORA_TENSOR = /^base_model\.model\.(model\.layers\.\d+\.(?:self_attn|mlp)\.\w+_proj)\.lora_[AB]\.weight$/;

interface ConvertedAdapter {
  tensors: FloatTensor[];
  metadata: { dpwriter: string };
}

/** A directory that also holds full weights counts as a model, not an adapter. */
export function isPeftAdapter(directory: string): boolean {
  const hasFile = (name: string): boolean => existsSync(join(directory, name));
  return hasFile(PEFT_CONFIG) && !hasFile(MODEL_WEIGHTS_FILE) && !hasFile(SHARD_INDEX_FILE);
}

/** Returns the adapter's tensors in memory, in the checkpoint format. */
export async function openPeftAdapter(directory: string, base?: PeftBase): Promise<Weights> {
  const { tensors, metadata } = await convertAdapter(directory, base);
  return createMemoryWeights(join(directory, PEFT_WEIGHTS), tensors, metadata);
}

/** Writes weights.safetensors into an existing directory. `base` is required only if the adapter has token rows. */
export async function importPeft(
  adapterDirectory: string,
  checkpointDirectory: string,
  base?: PeftBase,
): Promise<void> {
  const { tensors, metadata } = await convertAdapter(adapterDirectory, base);
  await writeSafetensors(join(checkpointDirectory, "weights.safetensors"), tensors, metadata);
}

/** PEFT would leave a missing module at its initial value and ignore an untargeted one, so either means a damaged adapter. */
async function checkTargetModules(
  storedModules: ReadonlySet<string>,
  config: PeftConfig,
  base: PeftBase,
  source: string,
): Promise<void> {
  const { layerCount } = await readBaseConfig(base);
  const expected = new Set(listTargetModules(config, layerCount));
  const [missingModule] = expected.difference(storedModules);
  if (missingModule) {
    throw new FormatError(
      `${source}: it has no LoRA weights for ${missingModule}, which ${PEFT_CONFIG} targets. If the omission is intended, list the module in exclude_modules`,
    );
  }
  const [untargetedModule] = storedModules.difference(expected);
  if (untargetedModule) {
    throw new FormatError(
      `${source}: it has LoRA weights for ${untargetedModule}, which ${PEFT_CONFIG} does not target in the ${layerCount} layers of ${base.directory}`,
    );
  }
}

async function convertAdapter(directory: string, base?: PeftBase): Promise<ConvertedAdapter> {
  const config = await readPeftConfig(directory);
  if (!existsSync(join(directory, PEFT_WEIGHTS)) && existsSync(join(directory, "adapter_model.bin"))) {
    throw createUnsupportedError(directory, "adapter_model.bin", PEFT_WEIGHTS);
  }
  await using file = await openSafetensors(join(directory, PEFT_WEIGHTS));
  const unsupportedName = file.listNames().find((name) => !LORA_TENSOR.test(name) && !getEmbeddingModule(name));
  if (unsupportedName) {
    throw createUnsupportedError(
      file.source,
      `the tensor ${unsupportedName}`,
      "target_modules among the attention and MLP layers",
    );
  }
  const moduleNames = new Set(file.listNames().flatMap((name) => name.match(LORA_TENSOR)?.[1] ?? []));
  // Without target_modules, the tensors are the only record of the targets.
  if (base && config.target_modules && base.tokenizer?.readerVersion !== 1)
    await checkTargetModules(moduleNames, config, base, file.source);
  const { scale } = getLoraParameters({ ...config, rank_pattern: null, alpha_pattern: null }, "");
  const tensors: FloatTensor[] = [];
  for (const moduleName of moduleNames) {
    const nameA = `${PEFT_PREFIX}${moduleName}.lora_A.weight`;
    const nameB = `${PEFT_PREFIX}${moduleName}.lora_B.weight`;
    const { rank, scale: moduleScale } = getLoraParameters(config, moduleName);
    const shapeA = file.getInfo(nameA).shape;
    const shapeB = file.getInfo(nameB).shape;
    const [, inputSize] = shapeA;
    const [outputSize] = shapeB;
    if (`${shapeA}` !== `${[rank, inputSize]}` || `${shapeB}` !== `${[outputSize, rank]}` || !inputSize) {
      throw new FormatError(`${file.source}: ${moduleName} does not have the rank ${rank} that ${PEFT_CONFIG} states`);
    }
    // A checkpoint has one scale, so a per-layer scale is folded into that layer's B.
    const scaledB = transpose(await file.readFloat32(nameB), rank).map((value) => value * (moduleScale / scale));
    tensors.push(
      { name: `${moduleName}.lora_A`, shape: [rank, inputSize], data: await file.readFloat32(nameA) },
      { name: `${moduleName}.lora_B`, shape: [rank, outputSize], data: scaledB },
    );
  }
  const { tokens, rows } = await convertTrainedRows(directory, file, config, base);
  const header = { version: 1, mode: "lora", scale, tokens };
  return { tensors: [...tensors, ...rows], metadata: { dpwriter: JSON.stringify(header) } };
}
