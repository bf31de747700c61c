// Selects the RL prompts: those on which the cold-started model's best score is below the mean of all scores.
import { hash } from "node:crypto";
import { join } from "node:path";
import { bindIdentity } from "../clients/cache-identity.ts";
import { openResponseCache } from "../clients/response-cache.ts";
import type { Prompt } from "../method/prompt.ts";
import { InputError } from "../util/errors.ts";
import { writeJson } from "../util/files.ts";
import { findMax, mean } from "../util/numbers.ts";
import type { JobOptions } from "../util/progress.ts";
import type { OutputOptions } from "./output-files.ts";
import { mapConcurrentOrdered, writeRows } from "./streams.ts";

export const PROMPTS_FILE = "rl-prompts.jsonl";

export interface PromptFilterSettings {
  directory: string;
  prompts: readonly Prompt[];
  /** Every input of the scores except the prompt. It is part of the cache key. */
  identity: readonly unknown[];
  /** Identifies the weights of the sampled model and of the scorer. */
  weightsId: string;
  /** Where `prompts` were read from. */
  sources: OutputOptions["sources"];
  /** Prompts in flight: enough to fill the sampler's batches, but little work to lose if killed. Default 16. */
  concurrency?: number;
  /** Returns the score of each well-formed sample of `prompt`; undefined where scoring failed. */
  scorePrompt(prompt: Prompt, signal: AbortSignal): Promise<(number | undefined)[]>;
}

export interface FilterResult {
  file: string;
  prompts: number;
  kept: number;
  /** The number of prompts that were dropped because no sample was well formed and scored. */
  unscored: number;
  meanScore: number;
}

/** A prompt with no score is not selected: it would give RL no reward signal. */
export function findHardPrompts(scores: readonly (readonly number[])[]): { hard: boolean[]; meanScore: number } {
  const meanScore = mean(scores.flat());
  // Rounding may put the mean of equal scores a little above them.
  const threshold = meanScore - 1e-9 * Math.abs(meanScore);
  return {
    hard: scores.map((promptScores) => promptScores.length > 0 && findMax(promptScores) < threshold),
    meanScore,
  };
}

/** Each prompt's scores are cached as they arrive, so a later call samples only the remaining prompts. */
async function scorePrompts(filter: PromptFilterSettings, { signal, onProgress }: JobOptions): Promise<number[][]> {
  const { prompts, concurrency = 16 } = filter;
  using cleanup = new DisposableStack();
  const cache = await openResponseCache(join(filter.directory, "scores.jsonl"));
  cleanup.defer(() => cache.close());
  const identity = bindIdentity(cache, filter.identity, filter.weightsId);
  async function getScores(prompt: Prompt, signal: AbortSignal): Promise<number[]> {
    const key = hash("sha256", JSON.stringify([identity, prompt]));
    const cached = cache.get(key);
    if (cached) return JSON.parse(cached.text);
    const results = await filter.scorePrompt(prompt, signal);
    const validScores = results.filter((score) => score !== undefined);
    // If the scorer failed on every sample, cache nothing, so that the next call retries.
    if (validScores.length > 0 || results.length === 0)
      cache.put(key, { text: JSON.stringify(validScores), stop: "stop" });
    return validScores;
  }

  const scores: number[][] = [];
  for await (const promptScores of mapConcurrentOrdered(prompts, concurrency, getScores, signal)) {
    const done = scores.push(promptScores);
    onProgress?.({ type: "progress", task: "Filtering prompts", done, total: prompts.length, unit: "samples" });
  }
  return scores;
}

export async function filterPrompts(
  filter: PromptFilterSettings,
  { signal, onProgress }: JobOptions,
): Promise<FilterResult> {
  const { prompts, sources } = filter;
  const scores = await scorePrompts(filter, { signal, onProgress });
  const { hard, meanScore } = findHardPrompts(scores);
  const kept = prompts.filter((_, i) => hard[i]);
  const unscored = scores.filter(({ length }) => length === 0).length;
  if (unscored === prompts.length) {
    throw new InputError(
      "No sample was well formed and scored: lengthen the cold start, raise limits.responseTokens, or check the scorer",
    );
  }
  if (kept.length === 0) {
    throw new InputError(
      `No prompt's best score is under the mean of ${meanScore.toPrecision(3)}: lower data.filter.samples, or go without the filter`,
    );
  }
  const message = `Dropped ${unscored} prompts for which no sample was well formed and scored`;
  if (unscored > 0) onProgress?.({ type: "warning", message });
  const file = join(filter.directory, PROMPTS_FILE);
  await writeRows(file, { sources, onProgress }, async (writeRow) => {
    for (const prompt of kept) await writeRow(prompt);
  });
  const counts = { prompts: prompts.length, kept: kept.length, unscored, meanScore };
  await writeJson(join(filter.directory, "filter.json"), { version: 1, ...counts });
  return { file, ...counts };
}
