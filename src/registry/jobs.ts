// One call each for a program that only wants vectors, scores or verdicts: it opens the model, uses it and closes it.

import type { z } from "zod";
import { extractAnswer } from "../method/answers.ts";
import type { Prompt } from "../method/prompt.ts";
import {
  DEFAULT_EMBEDDER,
  DEFAULT_EQUIVALENCE,
  DEFAULT_SCORER,
  equivalenceSchema,
  modelSchema,
  scorerSchema,
} from "../scoring/settings.ts";
import type { Answered, Embedder, Scorer } from "../scoring/types.ts";
import { makeDisposable } from "../util/disposable.ts";
import { validate } from "../util/validation.ts";
import { ModelRegistry } from "./model-registry.ts";
import type { ModelJobOptions } from "./types.ts";

export interface EmbedderOptions extends ModelJobOptions {
  embedder?: z.input<typeof modelSchema>;
}

export interface EmbedOptions extends EmbedderOptions {
  texts: readonly string[];
}

export interface ScorerOptions extends ModelJobOptions {
  quality?: z.input<typeof scorerSchema>;
}

export interface ScoreOptions extends ScorerOptions {
  items: readonly Answered[];
}

export interface EquivalentOptions extends ModelJobOptions {
  prompt: Prompt;
  pairs: readonly (readonly [string, string])[];
  equivalence?: z.input<typeof equivalenceSchema>;
}

/** Opens a model in a registry of its own. Closing the result closes the registry. */
async function openStandalone<T extends object>(
  { local, signal, onProgress }: ModelJobOptions,
  open: (registry: ModelRegistry) => Promise<T>,
): Promise<T & AsyncDisposable> {
  await using stack = new AsyncDisposableStack();
  const model = await open(stack.use(new ModelRegistry({ local, signal, onProgress })));
  const resources = stack.move();
  return makeDisposable({ ...model, close: () => resources.disposeAsync() });
}

/** For many calls on one loaded model. Close it afterwards. */
export async function openEmbedder(options: EmbedderOptions = {}): Promise<Embedder & AsyncDisposable> {
  const settings = validate(options.embedder ?? DEFAULT_EMBEDDER, modelSchema, "embedder");
  return openStandalone(options, async (registry) => {
    const { name, embed, close } = await registry.openEmbedder(settings);
    return { name, embed, close };
  });
}

/** Vectors of length 1, so that a dot product is a cosine. */
export async function embed(options: EmbedOptions): Promise<Float32Array[]> {
  await using embedder = await openEmbedder(options);
  return await embedder.embed(options.texts, options.signal);
}

/** For many calls on one loaded model. Close it afterwards. */
export async function openScorer(options: ScorerOptions = {}): Promise<Scorer & AsyncDisposable> {
  const settings = validate(options.quality ?? DEFAULT_SCORER, scorerSchema, "quality");
  const scorers = await import("./scorers.ts");
  return openStandalone(options, async (registry): Promise<Scorer> => {
    const scorer = await scorers.openScorer(registry, settings);
    const normalizeItem = (item: Answered): Answered => ({ ...item, answer: extractAnswer(item.answer) });
    return { ...scorer, score: (items, signal) => scorer.score(items.map(normalizeItem), signal) };
  });
}

/** Raw quality scores; undefined where an answer could not be scored. */
export async function score(options: ScoreOptions): Promise<(number | undefined)[]> {
  await using scorer = await openScorer(options);
  return await scorer.score(options.items, options.signal);
}

/** Whether each pair of answers to the prompt says the same thing. */
export async function equivalent(options: EquivalentOptions): Promise<boolean[]> {
  const { prompt, pairs, local, signal, onProgress } = options;
  const settings = validate(options.equivalence ?? DEFAULT_EQUIVALENCE, equivalenceSchema, "equivalence");
  const answerPairs = pairs.map(([first, second]) => [extractAnswer(first), extractAnswer(second)] as const);
  await using registry = new ModelRegistry({ local, signal, onProgress });
  const equivalence = await registry.openEquivalence(settings);
  return await equivalence.areEquivalent(prompt, answerPairs, signal);
}
