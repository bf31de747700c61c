// Sentence embedders on the local engine: BERT encoders, and decoders such as Qwen3-Embedding.
import { join } from "node:path";
import { openEncoder } from "../../engine/local/encoder.ts";
import type { LocalEngine } from "../../engine/local/engine.ts";
import { type Pooling, readEmbedderConfig } from "../../model/config/embedder-config.ts";
import type { EncoderConfig } from "../../model/config/encoder-config.ts";
import { READER_VERSION } from "../../model/config/reader-version.ts";
import { removeCommitSuffix } from "../../model/hub/model-name.ts";
import { resolveModel } from "../../model/hub/resolve.ts";
import { openWeights } from "../../model/safetensors/tensors.ts";
import { getSpecialTokenFrame } from "../../model/tokenizer/encoder-input.ts";
import { readTokenizerFiles } from "../../model/tokenizer/files.ts";
import { computeUnreadableFraction, getVocabularyType } from "../../model/tokenizer/script-coverage.ts";
import { createTokenizer } from "../../model/tokenizer/tokenizer.ts";
import type { Closable } from "../../util/disposable.ts";
import { FormatError, UnsupportedError } from "../../util/errors.ts";
import { computeOffsets, dot, splitIntoChunks, sum } from "../../util/numbers.ts";
import type { LocalModel } from "../settings.ts";
import type { LocalModelLoader } from "../types.ts";
import { createEmbedder, MAX_UNREADABLE_FRACTION, poolWindows, type TextEmbedder } from "./embedder.ts";

interface HiddenStateModel extends Closable {
  /** One vector for each sequence, of any length. */
  computeLastHiddenStates(sequences: readonly (readonly number[])[], signal?: AbortSignal): Promise<Float32Array[]>;
}

export async function openLocalEmbedder(
  loader: LocalModelLoader,
  { model, device }: LocalModel,
): Promise<TextEmbedder> {
  const { options } = loader;
  const name = removeCommitSuffix(model);
  const { modelReaderVersion: readerVersion = READER_VERSION } = options;
  const directory = await locateEmbedder(loader, model);
  const { encoder, pooling, maxTokens, lowerCase } = await readEmbedderConfig(directory, readerVersion);
  const [files, source] = [await readTokenizerFiles(directory, readerVersion), join(directory, "tokenizer.json")];
  const tokenizer = { ...createTokenizer(files, source), readerVersion };
  const vocabularyType = getVocabularyType(files);
  const { opening, closing } = getSpecialTokenFrame(files.definition.post_processor, source);
  if (closing.length === 0)
    throw new UnsupportedError(`${name} is not an embedder: its tokenizer adds no closing token`);
  const engine = await loader.getLocalEngine(device);
  const embeddingModel: HiddenStateModel = encoder
    ? await openPooledEncoder(loader, engine, directory, encoder, pooling)
    : await engine.openFrozen({ ...options, directory, tokenizer }, "embed");

  const windowSize = maxTokens - opening.length - closing.length;
  const applyCasing = (text: string): string => (lowerCase ? text.toLowerCase() : text);

  /** An empty text has one empty window. */
  function splitIntoWindows(text: string, truncate: boolean): number[][] {
    const tokens = tokenizer.encode(applyCasing(text));
    return truncate || tokens.length === 0 ? [tokens.slice(0, windowSize)] : splitIntoChunks(tokens, windowSize);
  }

  function normalizeVector(vector: Float32Array): Float32Array {
    const norm = Math.sqrt(dot(vector, vector));
    if (!(norm > 0 && Number.isFinite(norm))) throw new FormatError(`${name} gave a vector of length ${norm}`);
    return vector.map((value) => value / norm);
  }

  async function embed(texts: readonly string[], truncate: boolean, signal?: AbortSignal): Promise<Float32Array[]> {
    const windowsByText = texts.map((text) => splitIntoWindows(text, truncate));
    const sequences = windowsByText.flat().map((window) => [...opening, ...window, ...closing]);
    const vectors = (await embeddingModel.computeLastHiddenStates(sequences, signal)).map(normalizeVector);
    const offsets = computeOffsets(windowsByText.map(({ length }) => length));
    return windowsByText.map((windows, textIndex) =>
      poolWindows(
        windows.map(({ length }, index) => ({ vector: vectors[offsets[textIndex] + index], weight: length })),
      ),
    );
  }

  return createEmbedder({
    name,
    embed,
    canRead: (text) =>
      computeUnreadableFraction(applyCasing(text), tokenizer, vocabularyType) <= MAX_UNREADABLE_FRACTION,
    close: () => embeddingModel.close(),
  });
}

async function locateEmbedder({ options }: LocalModelLoader, model: string): Promise<string> {
  const check = (directory: string): Promise<unknown> => readEmbedderConfig(directory, options.modelReaderVersion);
  return (await resolveModel(model, { ...options, check })).directory;
}

/** Estimates the size of its weights from the safetensors header. */
export async function estimateEmbedderBytes(loader: LocalModelLoader, model: string): Promise<number> {
  const file = await openWeights(await locateEmbedder(loader, model));
  try {
    return sum(file.listNames().map((name) => (name.endsWith(".weight") ? file.getInfo(name).byteLength : 0)));
  } finally {
    await file.close();
  }
}

async function openPooledEncoder(
  loader: LocalModelLoader,
  engine: LocalEngine,
  directory: string,
  config: EncoderConfig,
  pooling: Pooling,
): Promise<HiddenStateModel> {
  const { local, signal } = loader.options;
  const encoder = await openEncoder(engine, directory, config, { ...local, signal });
  return {
    computeLastHiddenStates(sequences, signal) {
      const inputs = sequences.map((tokens) => ({ tokens }));
      return encoder.run(inputs, pooling, signal);
    },
    close: () => encoder.close(),
  };
}
