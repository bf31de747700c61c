import type { Tokenizer } from "../../model/tokenizer/tokenizer.ts";
import { dot, range } from "../../util/numbers.ts";
import { createRandom, sampleGaussian } from "../../util/random.ts";
import type { Model } from "./backend.ts";

/** Noise relative to a row's RMS. It separates tags whose texts encode to the same tokens. */
const RELATIVE_NOISE = 0.05;

/** The initial embedding of each added token: the mean embedding of the tokens of its text, plus noise. */
export async function initializeTokenEmbeddings(
  model: Model,
  embeddingName: string,
  tokenizer: Tokenizer,
  seed: number,
): Promise<Map<number, Float32Array>> {
  const { backend, config, weights } = model;
  const { hiddenSize } = config;
  const ids = range(tokenizer.size - tokenizer.baseSize, tokenizer.baseSize);
  const textEmbeddings = await Promise.all(
    ids.map((id) => backend.withLock(() => weights.readRows(embeddingName, tokenizer.encode(tokenizer.decode([id]))))),
  );
  return new Map(
    textEmbeddings.map((rows, i) => {
      const mean = new Float32Array(hiddenSize);
      rows.forEach((value, offset) => {
        mean[offset % hiddenSize] += (value * hiddenSize) / rows.length;
      });
      const random = createRandom(seed, embeddingName, ids[i]);
      const noiseScale = RELATIVE_NOISE * Math.sqrt(dot(mean, mean) / hiddenSize);
      return [ids[i], mean.map((value) => value + noiseScale * sampleGaussian(random))];
    }),
  );
}
