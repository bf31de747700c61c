// What local and served embedders share: pooling over windows, rejection of unreadable text, and a vector cache.

import { removeInvisibleCharacters } from "../../method/text.ts";
import type { Closable } from "../../util/disposable.ts";
import { type InputError, UnsupportedError } from "../../util/errors.ts";
import { dot } from "../../util/numbers.ts";
import type { Embedder } from "../types.ts";

export interface EmbeddingModel extends Closable {
  readonly name: string;
  /** Unit vectors of the complete texts or, with `truncate`, of their first windows. */
  embed(texts: readonly string[], truncate: boolean, signal?: AbortSignal): Promise<Float32Array[]>;
  /** Whether the model's vocabulary covers the script of `text`. */
  canRead(text: string, signal?: AbortSignal): boolean | Promise<boolean>;
}

export interface EmbeddingMode {
  /**
   * Reject a call if "any" text is unreadable (the default), or only if "all" of several texts are. Training and
   * branching use "all", so that one degenerate sample does not stop them.
   */
  rejectUnreadable?: "any" | "all";
  /** As version 1 of the reward: embed only the first window of each text, with no normalization, check or cache. */
  truncate?: boolean;
}

export interface TextEmbedder extends Embedder {
  /** Calls with the same `cacheScope` embed each text once. The vectors are released together with that object. */
  embed(texts: readonly string[], signal?: AbortSignal, cacheScope?: object): Promise<Float32Array[]>;
  /** Throws an InputError if any text is unreadable, whatever the mode. */
  assertReadable(texts: readonly string[], signal?: AbortSignal): Promise<void>;
  /** Shares the model with this embedder. */
  withMode(mode: EmbeddingMode): TextEmbedder;
}

/** A text is unreadable if more than this fraction of its letters is. */
export const MAX_UNREADABLE_FRACTION = 1 / 3;

export function createEmbedder(
  model: EmbeddingModel,
  { rejectUnreadable = "any", truncate = false }: EmbeddingMode = {},
): TextEmbedder {
  const caches = new WeakMap<object, Map<string, Float32Array>>();

  function createUnreadableError(text: string): InputError {
    return new UnsupportedError(
      `The embedder ${model.name} cannot read the text that begins ${JSON.stringify(text.slice(0, 40))}: its ` +
        "vocabulary does not cover the script. Use a multilingual embedder, such as Qwen/Qwen3-Embedding-0.6B",
    );
  }

  async function assertReadable(texts: readonly string[], signal?: AbortSignal): Promise<void> {
    for (const text of texts) if (!(await model.canRead(text, signal))) throw createUnreadableError(text);
  }

  async function assertSomeReadable(texts: readonly string[], signal?: AbortSignal): Promise<void> {
    for (const text of texts) if (await model.canRead(text, signal)) return;
    throw createUnreadableError(texts[0]);
  }

  async function embed(texts: readonly string[], signal?: AbortSignal, cacheScope = {}): Promise<Float32Array[]> {
    if (truncate) return model.embed(texts, true, signal);
    const cache = caches.getOrInsertComputed(cacheScope, () => new Map());
    const missingTexts = [...new Set(texts)].filter((text) => !cache.has(text));
    if (missingTexts.length > 0) {
      // A zero-width space splits a word into other tokens, which would count as diversity.
      const inputs = missingTexts.map((text) => removeInvisibleCharacters(text).normalize("NFC"));
      if (rejectUnreadable === "any") await assertReadable(inputs, signal);
      if (rejectUnreadable === "all" && inputs.length > 1) await assertSomeReadable(inputs, signal);
      const vectors = await model.embed(inputs, false, signal);
      for (const [index, text] of missingTexts.entries()) cache.set(text, vectors[index]);
    }
    return texts.map((text) => cache.get(text) as Float32Array);
  }

  return {
    name: model.name,
    embed,
    assertReadable,
    withMode: (mode) => createEmbedder(model, mode),
    close: () => model.close(),
  };
}

export interface WindowEmbedding {
  /** A unit vector. */
  vector: Float32Array;
  /** The window's length, in any unit. */
  weight: number;
}

/** The weighted mean of one text's window vectors, scaled to unit length. */
export function poolWindows(windows: readonly WindowEmbedding[]): Float32Array {
  if (windows.length === 1) return windows[0].vector;
  const total = new Float64Array(windows[0].vector.length);
  for (const { vector, weight } of windows) {
    for (let index = 0; index < total.length; index++) total[index] += weight * vector[index];
  }
  const norm = Math.sqrt(dot(total, total));
  return Float32Array.from(total, (value) => value / norm);
}
