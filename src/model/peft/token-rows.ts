// What a PEFT adapter changes in the vocabulary: added tokens, their rows, and the chat template.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { FormatError, SettingError } from "../../util/errors.ts";
import { readJson } from "../../util/files.ts";
import { clamp, range } from "../../util/numbers.ts";
import type { InheritedTokenizerSettings } from "../chat/chat.ts";
import type { PeftConfig } from "../config/adapter-config.ts";
import { createUnsupportedError, type ModelConfig, readModelConfig } from "../config/model-config.ts";
import { checkShape, type FloatTensor, openWeights, readValues, type Weights } from "../safetensors/tensors.ts";
import { readTokenizerFiles, readTokenizerSettings } from "../tokenizer/files.ts";
import type { Tokenizer } from "../tokenizer/tokenizer.ts";

/** The base model of an adapter. */
export interface PeftBase {
  directory: string;
  /** The tokenizer that the adapter is used with. Default: one of the current reader version. */
  tokenizer?: Pick<Tokenizer, "readerVersion">;
}

export function readBaseConfig(base: PeftBase): Promise<ModelConfig> {
  return readModelConfig(base.directory, base.tokenizer?.readerVersion);
}

const EMBEDDING_TENSOR =
  /^base_model\.model\.(model\.embed_tokens|lm_head)\.(?:token_adapter\.)?(?:base_layer\.)?(weight|trainable_tokens_delta)$/;
/** Trained rows are multiplied separately from the frozen embedding matrix, which is efficient for a few rows only. */
const MAX_TRAINED_ROWS = 1024;
const CHUNK_ROW_COUNT = 1024;

/** The embedding module of which the tensor `name` holds the full matrix or selected rows, if any. */
export function getEmbeddingModule(name: string): string | undefined {
  return name.match(EMBEDDING_TENSOR)?.[1];
}

/** The tokens that the adapter's tokenizer has beyond the base's, and the first one's id. */
async function readAddedTokens(directory: string, base: PeftBase): Promise<{ added: string[]; baseSize: number }> {
  async function readVocabulary(tokenizerDirectory: string): Promise<string[]> {
    const { definition } = await readTokenizerFiles(tokenizerDirectory, base.tokenizer?.readerVersion);
    const tokens: string[] = [];
    const { vocab } = definition.model;
    for (const [token, id] of Array.isArray(vocab) ? [] : Object.entries(vocab)) tokens[id] = token;
    for (const { id, content } of definition.added_tokens) tokens[id] = content;
    return tokens;
  }
  const baseTokens = await readVocabulary(base.directory);
  const file = join(directory, "tokenizer.json");
  if (!existsSync(file) && existsSync(join(directory, "added_tokens.json"))) {
    const listedTokens = Object.keys(await readJson(join(directory, "added_tokens.json"), z.looseObject({})));
    if (listedTokens.some((token) => !baseTokens.includes(token)))
      throw createUnsupportedError(directory, "added_tokens.json alone", file);
  }
  const adapterTokens = existsSync(file) ? await readVocabulary(directory) : baseTokens;
  // The adapter's tokenizer may end before the tokens that the base lists in tokenizer_config.json.
  const changedId = baseTokens.findIndex((token, id) => id < adapterTokens.length && token !== adapterTokens[id]);
  if (changedId >= 0)
    throw new FormatError(`${file}: token ${changedId} is not the base model's ${baseTokens[changedId]}`);
  const missingId = adapterTokens.findIndex((token, id) => id >= baseTokens.length && !token);
  if (missingId >= 0) throw new FormatError(`${file}: its added tokens leave out the id ${missingId}`);
  return { added: adapterTokens.slice(baseTokens.length), baseSize: baseTokens.length };
}

export async function readInheritedSettings(directory: string, base: PeftBase): Promise<InheritedTokenizerSettings> {
  const { chatTemplate, namedTokens } = await readTokenizerSettings(directory);
  return { tokens: (await readAddedTokens(directory, base)).added, chatTemplate, namedTokens };
}

/** PEFT stores a row's final value. A checkpoint stores what to add to the frozen row, which is zero for a new token. */
export async function convertTrainedRows(
  directory: string,
  file: Weights,
  config: PeftConfig,
  base?: PeftBase,
): Promise<{ tokens: number[]; rows: FloatTensor[] }> {
  const hasEmbeddings = file.listNames().some(getEmbeddingModule);
  if (!base && hasEmbeddings)
    throw new SettingError(`${file.source}: its token rows cannot be read without the base model`);
  if (!base || !(hasEmbeddings || existsSync(join(directory, "tokenizer.json")))) return { tokens: [], rows: [] };

  const { tiedEmbeddings, hiddenSize, vocabSize } = await readBaseConfig(base);
  const { added, baseSize } = await readAddedTokens(directory, base);
  const tokenCount = baseSize + added.length;
  const [inputIds, headIds] = ["model.embed_tokens", "lm_head"].map((module) => getTrainableTokenIds(config, module));
  if (tiedEmbeddings && headIds.length > 0 && `${headIds}` !== `${inputIds}`) {
    const feature = "trainable_token_indices that differ between tied embeddings";
    throw createUnsupportedError(config.file, feature, "the same for both");
  }
  const unknownId = [...inputIds, ...headIds].find((id) => id >= Math.max(tokenCount, vocabSize));
  if (unknownId !== undefined) {
    throw new FormatError(`${config.file}: trainable_token_indices has ${unknownId}, which no tokenizer.json names`);
  }

  await using baseWeights = await openWeights(base.directory);
  const modules = tiedEmbeddings ? ["model.embed_tokens"] : ["model.embed_tokens", "lm_head"];
  for (const module of modules)
    checkShape(baseWeights, `${module}.weight`, [vocabSize, hiddenSize], "config.json implies");
  if (baseSize > vocabSize)
    throw new FormatError(`${base.directory}: its tokenizer has more ids than its model has rows`);
  const rowsByModule: Map<number, Float32Array>[] = [];
  for (const module of modules)
    rowsByModule.push(await readChangedRows(file, baseWeights, config, module, baseSize, tokenCount));
  const changedIds = rowsByModule.flatMap((rows) => [...rows.keys()].filter((id) => id < tokenCount));
  const tokens = [...new Set([...changedIds, ...range(added.length, baseSize)])].sort((a, b) => a - b);

  const rows: FloatTensor[] = [];
  for (const [i, module] of tokens.length > 0 ? modules.entries() : []) {
    const data = new Float32Array(tokens.length * hiddenSize);
    for (const [rowIndex, id] of tokens.entries()) {
      const baseRow =
        id < vocabSize ? await readValues(baseWeights, `${module}.weight`, id * hiddenSize, hiddenSize) : undefined;
      const finalRow = rowsByModule[i].get(id) ?? baseRow;
      if (!finalRow)
        throw new FormatError(`${file.source}: ${module} has no row for the added ${added[id - baseSize]}`);
      const delta = baseRow && id < baseSize ? finalRow.map((value, column) => value - baseRow[column]) : finalRow;
      data.set(delta, rowIndex * hiddenSize);
    }
    rows.push({ name: `${module}.weight.rows`, shape: [tokens.length, hiddenSize], data });
  }
  return { tokens, rows };
}

function getTrainableTokenIds({ trainable_token_indices: indices }: PeftConfig, module: string): number[] {
  const byModule = Array.isArray(indices) ? { embed_tokens: indices } : (indices ?? {});
  return Object.entries(byModule).find(([key]) => module.endsWith(key))?.[1] ?? [];
}

/** The rows of `module` in which the adapter differs from the base model, by token id. */
async function readChangedRows(
  file: Weights,
  baseWeights: Weights,
  config: PeftConfig,
  module: string,
  baseSize: number,
  tokenCount: number,
): Promise<Map<number, Float32Array>> {
  const [, hiddenSize] = baseWeights.getInfo(`${module}.weight`).shape;
  const moduleTensors = file.listNames().filter((name) => getEmbeddingModule(name) === module);
  const matrixName = moduleTensors.find((name) => name.endsWith(".weight"));
  const deltaName = moduleTensors.find((name) => !name.endsWith(".weight"));
  const rows = new Map<number, Float32Array>();
  const createMismatchError = (name: string): FormatError =>
    new FormatError(`${file.source}: ${name} does not fit the base model and ${config.file}`);

  // PEFT saves the full matrix after a resize, even if it was not trained.
  if (matrixName) {
    const { shape } = file.getInfo(matrixName);
    if (`${shape.slice(1)}` !== `${hiddenSize}` || shape[0] < tokenCount) throw createMismatchError(matrixName);
    for (let start = 0; start < tokenCount; start += CHUNK_ROW_COUNT) {
      const rowCount = Math.min(CHUNK_ROW_COUNT, tokenCount - start);
      const baseRowCount = clamp(baseSize - start, 0, rowCount);
      const adapterValues = await readValues(file, matrixName, start * hiddenSize, rowCount * hiddenSize);
      const baseValues =
        baseRowCount > 0
          ? await readValues(baseWeights, `${module}.weight`, start * hiddenSize, baseRowCount * hiddenSize)
          : [];
      for (const row of range(rowCount)) {
        const values = adapterValues.subarray(row * hiddenSize, (row + 1) * hiddenSize);
        if (values.some((value, column) => value !== baseValues[row * hiddenSize + column]))
          rows.set(start + row, values.slice());
      }
      if (rows.size > MAX_TRAINED_ROWS) {
        const feature = `a retrained ${module} (save_embedding_layers)`;
        throw createUnsupportedError(file.source, feature, `${MAX_TRAINED_ROWS} changed rows`);
      }
    }
  }
  const ids = getTrainableTokenIds(config, module);
  if (deltaName || ids.length > 0) {
    if (!deltaName || `${file.getInfo(deltaName).shape}` !== `${[ids.length, hiddenSize]}`)
      throw createMismatchError(deltaName ?? module);
    const values = await file.readFloat32(deltaName);
    for (const [rowIndex, id] of ids.entries())
      rows.set(id, values.subarray(rowIndex * hiddenSize, (rowIndex + 1) * hiddenSize));
  }
  return rows;
}
