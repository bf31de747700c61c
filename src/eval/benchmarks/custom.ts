// A user's own prompts, with every sample scored by a rubric or a reward model.

import { readExamples } from "../../data/read.ts";
import type { DataSource } from "../../data/records/source.ts";
import { normalizeDraft, selectAnswers } from "../../method/answers.ts";
import { type Prompt, toMessages } from "../../method/prompt.ts";
import { openScorer } from "../../registry/scorers.ts";
import { FormatError } from "../../util/errors.ts";
import { mean } from "../../util/numbers.ts";
import { deriveSeed } from "../../util/random.ts";
import { readGroups } from "../harness/groups.ts";
import { createScoreAnswers } from "../harness/scoring.ts";
import type { Benchmark, Entry } from "./benchmark.ts";

interface CustomEntry extends Entry {
  prompt: Prompt;
  /** Includes malformed drafts, since excluding them would inflate the score. */
  answersToScore: string[];
}

/** Hashes the prompt's text, so that evaluations can be paired regardless of row order. */
function computePromptId(prompt: Prompt): string {
  const text = JSON.stringify(toMessages(prompt));
  return deriveSeed(text).toString(36) + deriveSeed(text, 1).toString(36);
}

export const customBenchmark: Benchmark<CustomEntry> = {
  async listQuestions({ settings, signal, onProgress }) {
    const { rows, skipped } = await readExamples(settings.prompts as DataSource, {
      signal,
      onProgress,
      need: "prompt",
    });
    for (const { file, line, reason } of skipped)
      onProgress?.({ type: "warning", message: `${file}:${line}: ${reason}` });
    const prompts = rows.map(({ example: { instruction, system, history } }) => ({ instruction, system, history }));
    const promptsById = new Map(prompts.map((prompt) => [computePromptId(prompt), prompt]));
    return Array.from(promptsById, ([id, prompt]) => ({ id, prompt }));
  },

  async generateEntry({ id, prompt }, generateDrafts) {
    const drafts = await generateDrafts(prompt);
    const answersToScore = drafts.flatMap(({ answer }) => answer ?? []);
    return { id, prompt, answers: selectAnswers(drafts), answersToScore };
  },

  async read(context, files) {
    const groups = (await Promise.all(files.map((file) => readGroups(file, context.registry.options)))).flat();
    const groupWithoutPrompt = groups.find(({ lacksPrompt }) => lacksPrompt);
    if (groupWithoutPrompt && (context.settings.judge || context.settings.quality)) {
      throw new FormatError(
        `Answers are scored against their prompt, and row ${groupWithoutPrompt.prompt.instruction} has none`,
      );
    }
    const entries = new Map<string, CustomEntry>();
    for (const { prompt, drafts } of groups) {
      const id = computePromptId(prompt);
      const { answers = [], answersToScore = [] } = entries.get(id) ?? {};
      entries.set(id, {
        id,
        prompt,
        answers: [...answers, ...selectAnswers(drafts)],
        answersToScore: [...answersToScore, ...drafts.map(normalizeDraft).flatMap(({ answer }) => answer ?? [])],
      });
    }
    return [...entries.values()];
  },

  async score({ settings, registry, report, signal, mapPrompts, scoreQuality }, entries) {
    const { judge, rubric, judgeTokens: maxTokens } = settings;
    if (rubric) report.setup.rubric = rubric;
    const judgeScorer = judge && (await openScorer(registry, { type: "judge", model: judge, rubric, maxTokens }));
    const scoreAnswers = judgeScorer ? createScoreAnswers(judgeScorer, report, signal) : scoreQuality;
    const rows = await mapPrompts("Judging", entries, async ({ prompt, answersToScore: answers }) => {
      const scores = (await scoreAnswers?.(prompt, answers)) ?? [];
      return { prompt: prompt.instruction, answers, scores };
    });
    const meanScores = rows.map(({ scores }) => mean(scores.filter((score) => score !== undefined)));
    const perPrompt = entries.map(({ id }, i) => ({ id, values: { score: meanScores[i] } }));
    return { perPrompt, files: { "scores.jsonl": rows } };
  },
};
