// Creative Writing v3's pairwise matches, between models that are close in rank by rubric score.

import { stat } from "node:fs/promises";
import { join } from "node:path";
import { SettingError } from "../../util/errors.ts";
import { resolveUserPath } from "../../util/files.ts";
import { sum } from "../../util/numbers.ts";
import { createRandom, toShuffled } from "../../util/random.ts";
import type { EvaluationContext } from "../harness/context.ts";
import { getEvaluationDirectory } from "../harness/results.ts";
import type { EvalSettings } from "../harness/settings.ts";
import { parseJsonObject } from "./benchmark.ts";
import {
  type CreativeResponse,
  type CreativeRun,
  groupByIteration,
  REPOSITORY,
  RUNS_FILE,
  readRuns,
} from "./creative-files.ts";
import { fillTemplate } from "./python.ts";
import { ANCHORS, type Match } from "./rating.ts";
import { readRepositoryText } from "./repository.ts";

const SKIPPED_PROMPTS = ["5", "16", "20", "21", "26", "28", "30"];
/** The maximum match count between models that are 1, 2 and 3 ranks apart. */
const MAX_MATCH_COUNTS = [48, 24, 12];
const BEST_ITERATION_COUNT = 2;
const MAX_TEXT_LENGTH = 4000;
/** The judge prompt's names for the first text and the second. */
const TEXT_CODES = ["A0493", "A0488"];
/** A code and its plus signs, with no other code between them. A comment may name either text. */
const VERDICT = new RegExp(String.raw`(${TEXT_CODES.join("|")})(?:(?!${TEXT_CODES.join("|")})[^+])*(\+[+ ]*)`);
const REASONING_FIELD = /reasoning|chain.of.thought/i;
/** On these criteria the winner's points are also subtracted from the loser's. */
const DOUBLE_WEIGHT_CRITERIA = ["coherence", "avoids_verbosity", "avoids_poetic_overload"];

/** The first text's points minus the second's. */
export function parseMargin(reply: string): number {
  const margins = Object.entries(parseJsonObject(reply)).flatMap(([criterion, value]) => {
    if (typeof value !== "string" || REASONING_FIELD.test(criterion)) return [];
    const [, winner, plusSigns] = value.match(VERDICT) ?? [];
    if (!winner) return [];
    const points = plusSigns.replaceAll(" ", "").length;
    return (winner === TEXT_CODES[0] ? points : -points) * (DOUBLE_WEIGHT_CRITERIA.includes(criterion) ? 2 : 1);
  });
  if (margins.length === 0) throw new Error("the reply names no winner");
  return sum(margins);
}

export async function readOpponents(settings: EvalSettings, model: string): Promise<CreativeRun[]> {
  const runs = new Map<string, CreativeRun>();
  for (const path of settings.opponents.map(resolveUserPath)) {
    const isDirectory = (await stat(path).catch(() => undefined))?.isDirectory();
    const file = isDirectory
      ? join(getEvaluationDirectory(path, settings.name ?? settings.benchmark), RUNS_FILE)
      : path;
    for (const run of await readRuns(file)) if (run.model !== model) runs.set(run.model, run);
  }
  if (settings.opponents.length > 0 && runs.size === 0)
    throw new SettingError(`opponents contains no model other than ${model}`);
  return [...runs.values()];
}

/** Returns the matches by prompt id. `computeScore` gives the rubric score of a set of responses. */
export async function judgeMatches(
  context: EvaluationContext,
  runs: readonly CreativeRun[],
  computeScore: (responses: readonly CreativeResponse[]) => number,
): Promise<Map<string, Match[]>> {
  const { judge, report } = context;
  const template = await readRepositoryText(context, REPOSITORY, "pairwise");
  const promptIds = new Set(runs[0].responses.map(({ id }) => id).filter((id) => !SKIPPED_PROMPTS.includes(id)));
  const sortByScore = <T>(items: readonly T[], getResponses: (item: T) => CreativeResponse[]): T[] =>
    items.toSorted((a, b) => (computeScore(getResponses(b)) || 0) - (computeScore(getResponses(a)) || 0));
  const ranking = sortByScore(runs, ({ responses }) => responses).map(({ model, responses }) => {
    const iterations = [...groupByIteration(responses).values()];
    return { model, best: sortByScore(iterations, (group) => group).slice(0, BEST_ITERATION_COUNT) };
  });

  const pairings = ranking.flatMap((upper, rank) =>
    ranking.slice(rank + 1, rank + 1 + MAX_MATCH_COUNTS.length).flatMap((lower, distance) => {
      const candidates = upper.best.flatMap((responses, i) =>
        responses.flatMap(({ id, basePrompt, text }) => {
          const opponentText = lower.best[i]?.find((response) => response.id === id)?.text;
          return text && opponentText && promptIds.has(id)
            ? { id, basePrompt, a: upper.model, b: lower.model, text, opponentText }
            : [];
        }),
      );
      const random = createRandom("matches", upper.model, lower.model);
      return toShuffled(candidates, random).slice(0, MAX_MATCH_COUNTS[distance]);
    }),
  );

  async function judgePair(prompt: string, ...texts: string[]): Promise<number | undefined> {
    const [first, second] = texts.map((text) => [...text].slice(0, MAX_TEXT_LENGTH).join(""));
    const content = fillTemplate(template, {
      writing_prompt: prompt,
      model_a_analysis: first,
      model_b_analysis: second,
    });
    return judge?.({ messages: [{ role: "user", content }], temperature: 0, maxTokens: 16_000, parse: parseMargin });
  }
  const margins = await context.mapPrompts("Judging pairs", pairings, ({ basePrompt, text, opponentText }) =>
    Promise.all([judgePair(basePrompt, text, opponentText), judgePair(basePrompt, opponentText, text)]),
  );

  const matches = new Map<string, Match[]>();
  for (const [i, { id, a, b }] of pairings.entries()) {
    const [forward, reverse] = margins[i];
    // A single order would include the judge's position bias.
    if (forward === undefined || reverse === undefined) continue;
    matches.getOrInsert(id, []).push({ a, b, margin: forward - reverse });
  }
  const [, ...opponents] = runs.map(({ model }) => model);
  report.setup.opponents = opponents.join(", ");
  report.caveats.add("The rating comes from a fixed ladder of these opponents, not from the leaderboard's matches.");
  const missingAnchors = Object.keys(ANCHORS).filter((anchor) => !runs.some(({ model }) => model === anchor));
  if (missingAnchors.length > 0)
    report.caveats.add(`The rating is on a raw scale, for lack of ${missingAnchors.join(" and ")}.`);
  return matches;
}
