// The group-aware diversity reward (the paper's equations 5 and 6).
import { dot, findMax, findMin, sum } from "../util/numbers.ts";
import { detectDegeneration } from "./degeneration.ts";
import type { Group, Preset, Reward } from "./group.ts";
import { countExclusiveNgrams } from "./ngrams.ts";
import { foldUnicode, NGRAM_SIZES, tokenizeWords } from "./text.ts";

export interface RewardSettings {
  preset: Preset;
  /** λ */
  diversityWeight: number;
  /** τ */
  threshold: number;
  /** Default 2. Version 1 is the reward of release 0.1.0: docs/methods.md lists the differences. */
  version?: 1 | 2;
}

/** The answers' unit-norm embeddings, and the weight of their distances in the diversity score d. */
export interface SemanticInputs {
  vectors: readonly Float32Array[];
  weight: number;
}

export function diversityReward(
  { prompt, samples, broken }: Group,
  settings: RewardSettings,
  semanticInputs?: SemanticInputs,
): Reward[] {
  const isPaperPreset = settings.preset === "paper";
  const answers = samples.map(({ answer }) => answer);
  const tokenize = (text: string): string[] => tokenizeWords(settings.version === 1 ? text : foldUnicode(text));
  const words = answers.map(tokenize);
  // Duplicates get d = 0, since normalization alone would give d = 1 to a group of identical answers.
  const isDuplicate = isPaperPreset || settings.version === 1 ? [] : flagDuplicates(words);
  const degenerations = isPaperPreset ? [] : detectDegeneration(prompt.instruction, answers, words);
  const nonDegenerateAnswerWords = words.filter((_, i) => !degenerations[i]);
  const malformedTexts = isPaperPreset
    ? broken.map(({ plan, reasoning, answer }) => answer || [...Object.values(plan), reasoning].join("\n"))
    : [];
  const lexical = normalizeDiversities(
    computeExclusiveNgramRatios([...nonDegenerateAnswerWords, ...malformedTexts.map(tokenize)], settings.preset),
    settings.preset,
  );
  const { vectors = [], weight = 0 } = semanticInputs ?? {};
  const semantic = normalizeDiversities(
    computeMeanDistances(vectors.filter((_, i) => !degenerations[i])),
    settings.preset,
  );
  const diversities = lexical.map((d, i) => (1 - weight) * d + weight * (semantic[i] ?? 0));

  let validIndex = 0;
  return samples.map(({ quality }, i) => {
    const scaledDiversity = degenerations[i] ? 0 : diversities[validIndex++];
    const diversity = isDuplicate[i] ? 0 : scaledDiversity;
    return { reward: combineRewards(quality, diversity, settings), diversity, junk: degenerations[i] };
  });
}

/** For each answer, whether another has the same sequence of words. */
function flagDuplicates(words: readonly string[][]): boolean[] {
  const keys = words.map((answerWords) => answerWords.join(" "));
  return keys.map((key) => keys.indexOf(key) !== keys.lastIndexOf(key));
}

/**
 * The paper's x: each answer's count of n-grams that no other answer has, divided by its length. Divided by L words, as
 * in the paper, an entirely new answer scores 3 − 6/L, which rewards length alone. Divided by its n-grams, it scores 1.
 */
export function computeExclusiveNgramRatios(words: readonly string[][], preset: Preset): number[] {
  const countNgrams = (length: number): number => sum(NGRAM_SIZES.map((size) => Math.max(length - size + 1, 0)));
  const totals = words.map(({ length }) => (preset === "paper" ? length : countNgrams(length)));
  return countExclusiveNgrams(words, NGRAM_SIZES).map((count, i) => count / Math.max(totals[i], 1));
}

/** Each vector's mean cosine distance to the others. New words for the same idea raise the n-gram term, but not this one. */
function computeMeanDistances(vectors: readonly Float32Array[]): number[] {
  const sumDistances = (vector: Float32Array, i: number): number =>
    sum(vectors.map((other, j) => (j === i ? 0 : 1 - dot(vector, other))));
  return vectors.map((vector, i) => sumDistances(vector, i) / Math.max(vectors.length - 1, 1));
}

/** d, in 0..1. The paper's min-max amplifies tiny differences; the default's floor on the range does not. */
export function normalizeDiversities(values: readonly number[], preset: Preset): number[] {
  const highest = findMax(values);
  const range = Math.max(highest - findMin(values), preset === "paper" ? 0 : 0.1);
  return values.map((x) => (range === 0 ? 1 : 1 - (highest - x) / range));
}

/** Whether diversity is rewarded at this quality. The paper requires q > τ, which a top score equal to τ never meets. */
export function passesThreshold(quality: number, { preset, threshold, version }: RewardSettings): boolean {
  return preset === "paper" || version === 1 ? quality > threshold : quality >= threshold;
}

/** r. In the paper's form, passing τ can lower the reward; dividing by 1 − λ removes that drop. */
export function combineRewards(q: number, d: number, settings: RewardSettings): number {
  if (!passesThreshold(q, settings)) return q;
  const { preset, diversityWeight: λ } = settings;
  const r = (1 - λ) * q + λ * q * d;
  return preset === "paper" ? r : r / (1 - λ);
}
