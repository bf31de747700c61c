// Embeds texts of any length on a server whose token limit and tokenizer are unknown. Some servers reject a text past
// the limit; others, such as Ollama, truncate it without notice, which shows only in their vectors.

import { countLetters, tokenizeWords } from "../../method/text.ts";
import { InputError } from "../../util/errors.ts";
import { dot, findMax } from "../../util/numbers.ts";
import { type EmbeddingModel, MAX_UNREADABLE_FRACTION, poolWindows, type WindowEmbedding } from "./embedder.ts";

/** For each text, its unit vector or the server's reason for rejecting it. */
export type RequestVectors = (texts: readonly string[], signal?: AbortSignal) => Promise<(Float32Array | string)[]>;

/** A token covers at least one byte, and no embedder's window is shorter than this many tokens. */
const MIN_WINDOW_BYTES = 128;
/** Allows for a server's rounding to depend on the batch. */
const MAX_EQUAL_DISTANCE = 1e-4;
const UNRELATED_TEXT = " Quartz turbines audited seven volcanic mortgages.";
const MIN_PROBE_WORD_COUNT = 8;
const MAX_PROBE_WORD_COUNT = 24;

export function createServedModel(
  url: string,
  requestVectors: RequestVectors,
): Pick<EmbeddingModel, "embed" | "canRead"> {
  const truncationByTokenCount = new Map<number, Promise<boolean>>();
  const readabilityByBlock = new Map<number, Promise<boolean>>();

  /** Whether the vector of `text` stays the same when unrelated text is appended. */
  async function isTruncated(text: string, signal?: AbortSignal): Promise<boolean> {
    const suffix = UNRELATED_TEXT.repeat(Math.ceil(Buffer.byteLength(text) / 4 / UNRELATED_TEXT.length));
    const [vector, extendedVector] = await requestVectors([text, text + suffix], signal);
    return areVectorsEqual(vector, extendedVector);
  }

  /** One probe for each power of two, so that a server that does not truncate receives each text only once. */
  function mayTruncate(text: string, signal?: AbortSignal): Promise<boolean> {
    const tokenCount = 2 ** Math.ceil(Math.log2(Buffer.byteLength(text)));
    return memoize(truncationByTokenCount, tokenCount, () => isTruncated("a b ".repeat(tokenCount / 2), signal));
  }

  /** Halves each text until the server reads every part to its end. */
  async function embedWindows(
    texts: readonly string[],
    truncate: boolean,
    signal?: AbortSignal,
  ): Promise<WindowEmbedding[][]> {
    const results = await requestVectors(texts, signal);
    async function splitIfNeeded(text: string, index: number): Promise<WindowEmbedding[]> {
      const result = results[index];
      const isLong = Buffer.byteLength(text) > MIN_WINDOW_BYTES;
      if (typeof result !== "string") {
        const needsCheck = isLong && !truncate && (await mayTruncate(text, signal));
        if (!needsCheck || !(await isTruncated(text, signal))) return [{ vector: result, weight: text.length }];
      } else if (!isLong) {
        const description = `${JSON.stringify(text.slice(0, 40))} (${text.length} characters)`;
        throw new InputError(`${url}: cannot embed the text that begins ${description}: ${result}`);
      }
      return (await embedWindows(splitInHalf(text), truncate, signal)).flat();
    }
    return Promise.all(texts.map(splitIfNeeded));
  }

  /** Words outside the vocabulary all become the unknown token, so they have equal vectors. */
  async function canRead(text: string, signal?: AbortSignal): Promise<boolean> {
    const { letterCount, nonLatinCount } = countLetters(text);
    if (nonLatinCount <= MAX_UNREADABLE_FRACTION * letterCount) return true;
    const words = [...new Set(tokenizeWords(text))].filter((word) => countLetters(word).nonLatinCount > 0);
    if (words.length < MIN_PROBE_WORD_COUNT) return true;
    // One probe for each block of 256 code points.
    return memoize(readabilityByBlock, (words[0].codePointAt(0) as number) >> 8, async () => {
      const vectors = await requestVectors(words.slice(0, MAX_PROBE_WORD_COUNT), signal);
      const equalCounts = vectors.map((vector) => vectors.filter((other) => areVectorsEqual(vector, other)).length);
      return findMax(equalCounts) <= MAX_UNREADABLE_FRACTION * vectors.length;
    });
  }

  return {
    embed: async (texts, truncate, signal) => (await embedWindows(texts, truncate, signal)).map(poolWindows),
    canRead,
  };
}

/** A probe that fails is not kept. */
function memoize(cache: Map<number, Promise<boolean>>, key: number, probe: () => Promise<boolean>): Promise<boolean> {
  return cache.getOrInsertComputed(key, () =>
    probe().catch((error) => {
      cache.delete(key);
      throw error;
    }),
  );
}

function areVectorsEqual(first: Float32Array | string, second: Float32Array | string): boolean {
  return typeof first !== "string" && typeof second !== "string" && 1 - dot(first, second) < MAX_EQUAL_DISTANCE;
}

/** Splits at whitespace near the middle, or else between two code points. */
function splitInHalf(text: string): [string, string] {
  const characters = [...text];
  const middle = characters.length >> 1;
  const offset = characters.slice(middle, middle + (middle >> 2)).findIndex((character) => /\s/.test(character));
  const splitIndex = middle + Math.max(offset, 0);
  return [characters.slice(0, splitIndex).join(""), characters.slice(splitIndex).join("")];
}
