// Creative Writing v3 (Paech 2025): three responses for each prompt, scored by a rubric and, given opponents, rated.

import { z } from "zod";
import { selectAnswers } from "../../method/answers.ts";
import { SettingError } from "../../util/errors.ts";
import { readJson } from "../../util/files.ts";
import { mean, range } from "../../util/numbers.ts";
import type { GenerateDrafts, GeneratedDraft } from "../harness/drafts.ts";
import type { Judge } from "../harness/judge.ts";
import { type Benchmark, chooseModel, type Entry, type Question } from "./benchmark.ts";
import {
  type CreativeResponse,
  groupByIteration,
  REPOSITORY,
  RUNS_FILE,
  readRuns,
  serializeRun,
} from "./creative-files.ts";
import { judgeMatches, readOpponents } from "./creative-matches.ts";
import { fillTemplate } from "./python.ts";
import { locateFile, type RepositoryContext, readRepositoryText } from "./repository.ts";

const ITERATION_COUNT = 3;
const MAX_ATTEMPT_COUNT = 3;
const MIN_RESPONSE_LENGTH = 500;
const MAX_SCORE = 20;

const promptsSchema = z.record(
  z.string(),
  z.object({ writing_prompt: z.string(), seed_modifiers: z.array(z.string()).min(1) }),
);

interface CreativeEntry extends Entry {
  responses: CreativeResponse[];
}

/** A name, a number, and optionally the maximum of the number's scale. */
const RUBRIC_ENTRY = /(.*?):\s*(?:Score\s+|\[)?(-?\d+(?:\.\d+)?)\]?(?: ?(?:\/|out of) ?(\d+))?\]?/gy;
/** What may follow a score: nothing, or a comment set off by punctuation. Not a word, a range or a percentage. */
const AFTER_SCORE = /^\s*($|[(|]|[-–—,;.](?!\s*\d)|[,;] )/;

/**
 * Every "Name: 12", "Name: Score 12" or "Name: [12]", known name or not. Numbers off the scale are dropped. A number in
 * prose, or after another score on its line, counts only for one of `criteria` that has no other score.
 */
export function parseRubric(reply: string, criteria: readonly string[] = []): Record<string, number> {
  const scores = new Map<string, number>();
  const fallbackScores = new Map<string, number>();
  for (const line of reply.replaceAll("*", "").split("\n")) {
    for (const match of line.matchAll(RUBRIC_ENTRY)) {
      const [entry, label, value, scaleMax = MAX_SCORE] = match;
      const score = Number(value);
      if (score < 0 || score > MAX_SCORE || Number(scaleMax) !== MAX_SCORE) continue;
      const name = label.replace(/^[-\s#•,;|]*(\d+[.)] )?/, "").trim();
      const criterion = criteria.find((knownCriterion) => knownCriterion.toLowerCase() === name.toLowerCase());
      const isScoreLine = match.index === 0 && AFTER_SCORE.test(line.slice(entry.length));
      if (isScoreLine) scores.set(criterion ?? name, score);
      else if (criterion) fallbackScores.set(criterion, score);
    }
  }
  return Object.fromEntries([...fallbackScores, ...scores]);
}

/** A response's scores with those of the `negative` criteria inverted. */
function getOrientedScores({ scores = {} }: Pick<CreativeResponse, "scores">, negative: readonly string[]): number[] {
  return Object.entries(scores).flatMap(([name, score]) =>
    score > MAX_SCORE ? [] : negative.includes(name) ? MAX_SCORE - score : score,
  );
}

async function readLines(context: RepositoryContext, key: "criteria" | "negative"): Promise<string[]> {
  return (await readRepositoryText(context, REPOSITORY, key)).split("\n").flatMap((line) => line.trim() || []);
}

/** The first of three drafts that reaches the minimum length. `drafts` supplies attempts that already exist. */
async function generateResponse(
  generateDrafts: GenerateDrafts,
  instruction: string,
  drafts: readonly GeneratedDraft[],
): Promise<string | undefined> {
  for (let attempt = 0; attempt < MAX_ATTEMPT_COUNT; attempt++) {
    const { answer = "" } = drafts[attempt] ?? (await generateDrafts({ instruction }, 1, attempt))[0];
    if ([...answer.trim()].length >= MIN_RESPONSE_LENGTH) return answer.trim();
  }
  return undefined;
}

async function judgeResponse(judge: Judge, response: CreativeResponse, text: string, rubric: Rubric): Promise<void> {
  const content = fillTemplate(rubric.template, {
    writing_prompt: response.basePrompt,
    test_model_response: text,
    creative_writing_criteria: rubric.criteria.map((name) => `- ${name}`).join("\n"),
    lower_is_better_criteria: rubric.negative.join(", "),
  });
  function parse(reply: string): Pick<CreativeResponse, "scores" | "reply"> {
    const scores = parseRubric(reply, rubric.criteria);
    if (!rubric.criteria.some((name) => name in scores))
      throw new Error(`the reply scores no criterion from 0 to ${MAX_SCORE}`);
    return { scores, reply };
  }
  const verdict = await judge({ messages: [{ role: "user", content }], temperature: 0, maxTokens: 4096, parse });
  response.scores = verdict?.scores;
  response.reply = verdict?.reply;
}

interface Rubric {
  template: string;
  criteria: string[];
  negative: string[];
}

async function loadRubric(context: RepositoryContext): Promise<Rubric> {
  const template = await readRepositoryText(context, REPOSITORY, "rubric");
  return { template, criteria: await readLines(context, "criteria"), negative: await readLines(context, "negative") };
}

export const creativeWriting: Benchmark<CreativeEntry, Question & { seedModifiers: string[] }> = {
  leaderboard: { promptCount: 32, judge: { name: "Claude 3.7 Sonnet", pattern: /3[.-]7-sonnet/i } },
  sampling: { temperature: 0.7, minP: 0.1, maxTokens: 4000 },

  async listQuestions(context) {
    const prompts = Object.entries(await readJson(await locateFile(context, REPOSITORY, "prompts"), promptsSchema));
    await Promise.all([loadRubric(context), readOpponents(context.settings, context.report.model)]);
    return prompts.map(([id, { writing_prompt: instruction, seed_modifiers: seedModifiers }]) => ({
      id,
      prompt: { instruction },
      seedModifiers,
    }));
  },

  async generateEntry({ id, prompt: { instruction: basePrompt }, seedModifiers }, generateDrafts) {
    const modifiers = range(ITERATION_COUNT).map((i) => seedModifiers[i % seedModifiers.length]);
    const instructions = modifiers.map((modifier) => basePrompt.split("<SEED>").join(modifier));
    // Diversity uses the first iteration only, because each iteration has a different instruction.
    const prompt = { instruction: instructions[0] };
    const drafts = await generateDrafts(prompt);
    const responses = modifiers.map(async (modifier, i) => {
      const text = await generateResponse(generateDrafts, instructions[i], i === 0 ? drafts : []);
      return { id, iteration: `${i + 1}`, basePrompt, modifier, text };
    });
    return { id, prompt, answers: selectAnswers(drafts), responses: await Promise.all(responses) };
  },

  async read(context, files) {
    const runs = (await Promise.all(files.map(readRuns))).flat();
    const modelNames = runs.map(({ model }) => model);
    chooseModel(context.report, modelNames);
    const { responses = [], judge } = runs.findLast(({ model }) => model === context.report.model) ?? {};
    if (judge) context.report.setup.judge ??= judge;
    if (!context.settings.judge && responses.length > 0 && !responses.some(({ scores }) => scores)) {
      throw new SettingError("These responses have no scores yet, so creative-writing needs a judge");
    }
    return [...Map.groupBy(responses, ({ id }) => id)].map(([id, responses]) => ({ id, answers: [], responses }));
  },

  async score(context, entries) {
    const negative = await readLines(context, "negative");
    const { judge, report } = context;
    const rubric = judge && (await loadRubric(context));
    const opponents = await readOpponents(context.settings, context.report.model);
    const responses = entries.flatMap((entry) => entry.responses);
    const getScores = (response: CreativeResponse): number[] => getOrientedScores(response, negative);
    await context.mapPrompts("Judging", responses, async (response) => {
      if (judge && rubric && response.text) await judgeResponse(judge, response, response.text, rubric);
      else if (response.text || getScores(response).length > 0) report.recordJudgment(getScores(response)[0]);
    });
    const missingCount = responses.filter((response) => !response.text && getScores(response).length === 0).length;
    if (missingCount > 0)
      report.caveats.add(
        `${missingCount} of ${responses.length} pieces never reached ${MIN_RESPONSE_LENGTH} characters and are left out.`,
      );

    const computeMeanScores = (subset: readonly CreativeResponse[]): number[] =>
      subset.map((response) => mean(getScores(response))).filter(Number.isFinite);
    const computeScore = (subset: readonly CreativeResponse[]): number =>
      (100 / MAX_SCORE) * mean(computeMeanScores(subset));
    const run = { model: report.model, judge: report.setup.judge, responses };
    const matches = opponents.length > 0 ? await judgeMatches(context, [run, ...opponents], computeScore) : undefined;
    const iterations = [...groupByIteration(responses)].map(([iteration, group]) => [
      `Iteration ${iteration}`,
      (100 / MAX_SCORE) * mean(group.flatMap(getScores)),
    ]);
    return {
      perPrompt: entries.map(({ id, responses: promptResponses }) => ({
        id,
        values: { score: computeScore(promptResponses) },
        weights: { score: computeMeanScores(promptResponses).length },
        matches: matches?.get(id),
      })),
      breakdown: Object.fromEntries(iterations),
      files: { [RUNS_FILE]: serializeRun(run) },
    };
  },
};
