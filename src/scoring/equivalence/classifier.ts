// NoveltyBench's test of whether two answers are the same: a DeBERTa-v3 classifier that sees the start of each.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { openEncoder } from "../../engine/local/encoder.ts";
import type { EncoderInput } from "../../engine/local/nn/ops.ts";
import { type EncoderConfig, readEncoderConfig } from "../../model/config/encoder-config.ts";
import { downloadHubFiles, resolveModel } from "../../model/hub/resolve.ts";
import { encodeTruncated } from "../../model/tokenizer/encoder-input.ts";
import { loadSentencePiece, SENTENCEPIECE_FILE } from "../../model/tokenizer/sentencepiece.ts";
import { FormatError } from "../../util/errors.ts";
import { resolveUserPath } from "../../util/files.ts";
import type { JobOptions } from "../../util/progress.ts";
import type { ClassifierSettings } from "../settings.ts";
import type { Equivalence, LocalModelLoader } from "../types.ts";

type Pairs = readonly (readonly [string, string])[];

/** The benchmark's defaults. */
const NOVELTY_BENCH = {
  model: "yimingzhang/deberta-v3-large-generation-similarity",
  tokenizer: "microsoft/deberta-v3-large",
  threshold: 0.102,
};
const TOKENS_PER_ANSWER = 128;

interface Classifier extends Equivalence {
  /** The probability that each pair is equivalent. The order within a pair matters. */
  probabilities(pairs: Pairs, signal?: AbortSignal): Promise<number[]>;
}

export async function openClassifier(loader: LocalModelLoader, settings: ClassifierSettings): Promise<Classifier> {
  const { options } = loader;
  const { model = NOVELTY_BENCH.model, threshold = NOVELTY_BENCH.threshold } = settings;
  const file = await locateTokenizer(settings.tokenizer ?? NOVELTY_BENCH.tokenizer, options);
  const tokenizer = await loadSentencePiece(file);
  const [cls, sep] = ["[CLS]", "[SEP]"].map((token) => {
    const id = tokenizer.idOf(token);
    if (id === undefined) throw new FormatError(`${file}: there is no ${token} token`);
    return id;
  });
  const readConfig = (directory: string): Promise<EncoderConfig> =>
    readEncoderConfig(directory, "deberta", options.modelReaderVersion);
  const { directory } = await resolveModel(model, { ...options, check: readConfig });
  const config = await readConfig(directory);
  const engine = await loader.getLocalEngine(settings.device);
  const encoder = await openEncoder(engine, directory, config, { ...options.local, signal: options.signal });

  let hasWarned = false;
  function encodeAnswer(answer: string): number[] {
    const { tokens, cut } = encodeTruncated(tokenizer, answer, TOKENS_PER_ANSWER);
    if (cut && !hasWarned) {
      hasWarned = true;
      const message = `${model} compares the first ${TOKENS_PER_ANSWER} tokens of each answer, as NoveltyBench defines. The embedding and judge tests compare complete answers`;
      options.onProgress?.({ type: "warning", message });
    }
    return tokens;
  }

  function createInput(pair: Pairs[number]): EncoderInput {
    const [first, second] = pair.map(encodeAnswer);
    return { tokens: [cls, ...first, sep, ...second, sep], secondTextStart: first.length + 2 };
  }

  async function probabilities(pairs: Pairs, signal?: AbortSignal): Promise<number[]> {
    return (await encoder.run(pairs.map(createInput), "logits", signal)).map(([different, same]) => {
      if (!Number.isFinite(different - same)) throw new FormatError(`${model} gave logits that are not finite`);
      return 1 / (1 + Math.exp(different - same));
    });
  }

  return {
    name: `${model}, probability > ${threshold}`,
    probabilities,
    areEquivalent: async (_, pairs, signal) => (await probabilities(pairs, signal)).map((p) => p > threshold),
    close: () => encoder.close(),
  };
}

/** Downloads only the tokenizer file of a hub repository. */
async function locateTokenizer(name: string, options: JobOptions): Promise<string> {
  const directory = resolveUserPath(name);
  if (existsSync(directory)) return join(directory, SENTENCEPIECE_FILE);
  const [id, revision] = name.split(/@(.*)/);
  return join(
    await downloadHubFiles({ type: "model", id, revision }, [SENTENCEPIECE_FILE], options),
    SENTENCEPIECE_FILE,
  );
}
