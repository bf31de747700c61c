// Arena-Hard v2.0's creative subset (Li et al.): each answer is judged against a baseline's, once in each order.

import { parse as parseYaml } from "yaml";
import { z } from "zod";
import { extractAnswer, selectAnswers } from "../../method/answers.ts";
import type { Message } from "../../method/prompt.ts";
import { SettingError } from "../../util/errors.ts";
import { withErrorContext } from "../../util/files.ts";
import { mean } from "../../util/numbers.ts";
import { validateContent } from "../../util/validation.ts";
import type { EvaluationContext } from "../harness/context.ts";
import type { PromptResult } from "../harness/results.ts";
import { type Benchmark, type Entry, getQuestion, idSchema, readMergedRows, readRows } from "./benchmark.ts";
import { extractPythonString, fillTemplate } from "./python.ts";
import { locateFile, type RepositoryContext, readRepositoryText } from "./repository.ts";
import { computeStyleFeatures, measureStyle, type StyleCounts } from "./style-control.ts";

const CATEGORY = "creative_writing";
const BASELINE = "gemini-2.0-flash-001";
const REPOSITORY = {
  name: "lmarena/arena-hard-auto",
  commit: "196f6b826783b3da7310e361a805fa36f0be83f3",
  files: {
    questions: ["data/arena-hard-v2.0/question.jsonl", "d0f2eaa1f57865106498af9b45187618c1b9d404"],
    baseline: [
      "data/arena-hard-v2.0/model_answer/gemini-2.0-flash-001.jsonl",
      "75513a4feb8e2f642a9bdb952d1c3ed245b9c952",
    ],
    config: ["config/arena-hard-v2.0.yaml", "a3096afaf0f05a6f57cf6ce1336a1b8dadf99029"],
    system: ["utils/judge_utils.py", "21de9f77b5ae8f7d6d2fe31715235eb59570cdb6"],
  },
} as const;

const countsSchema = z.record(z.string(), z.number());
const styleSchema = z.object({
  token_len: z.number(),
  header_count: countsSchema,
  list_count: countsSchema,
  bold_count: countsSchema,
});
const questionSchema = z.object({ uid: idSchema, category: z.string(), prompt: z.string() });
const gameSchema = z.looseObject({ score: z.string().nullish() }).nullable();
const rowSchema = z
  .object({
    uid: idSchema,
    model: z.string().optional(),
    category: z.string().optional(),
    judge: z.string().optional(),
    messages: z
      .array(z.object({ content: z.union([z.string(), z.object({ answer: z.string() })]) }))
      .min(1)
      .optional(),
    metadata: styleSchema.optional().catch(undefined),
    games: z.array(gameSchema).length(2).optional(),
  })
  .refine(({ messages, games }) => messages || games, "expected messages or games");

type Row = z.output<typeof rowSchema>;
type Game = z.output<typeof gameSchema>;

interface ArenaEntry extends Entry {
  answer?: string;
  style?: StyleCounts;
  /** The baseline is A in the first, and B in the second. */
  games?: Game[];
}

/** A's outcome in each battle that a verdict counts as. */
const OUTCOMES_BY_OPERATOR: Record<string, number[]> = {
  ">>": [1, 1, 1],
  ">": [1],
  "=": [0.5],
  "<": [0],
  "<<": [0, 0, 0],
};

function getOutcomes(verdict: string, side: "A" | "B"): number[] | undefined {
  const [, first, operator] = verdict.match(/^([AB])(>>?|=|<<?)(?!\1)[AB]$/) ?? [];
  return OUTCOMES_BY_OPERATOR[operator]?.map((result) => (first === side ? result : 1 - result));
}

/**
 * The last verdict in double brackets, else in single ones. Throws if that contradicts the one that the reply calls its
 * final verdict, since it is then a correction or a verdict on one criterion.
 */
export function parseVerdict(reply: string): string {
  const text = reply.toUpperCase();
  const findVerdicts = (pattern: RegExp): RegExpExecArray[] =>
    [...text.matchAll(pattern)].filter(([, verdict]) => getOutcomes(verdict, "A"));
  const doubleBracketed = findVerdicts(/\[\[([AB<>=]+)\]\]/g);
  const matches = doubleBracketed.length > 0 ? doubleBracketed : findVerdicts(/\[([AB<>=]+)\]/g);
  const last = matches.at(-1);
  if (!last) throw new Error("the reply has no verdict such as [[A>B]]");
  const labels = [...text.slice(0, last.index).matchAll(/(FINAL|OVERALL) VERDICT/g)];
  const labelIndex = labels.at(-1)?.index ?? last.index;
  if (matches.find(({ index }) => index >= labelIndex)?.[1] !== last[1]) {
    throw new Error("the reply has another verdict after its final verdict");
  }
  return last[1];
}

function getAnswer({ messages }: Row): string | undefined {
  const content = messages?.at(-1)?.content;
  return typeof content === "object" ? content.answer : content;
}

async function loadQuestions(context: RepositoryContext): Promise<Map<string, z.output<typeof questionSchema>>> {
  const rows = await readRows(await locateFile(context, REPOSITORY, "questions"), questionSchema, context.signal);
  return new Map(rows.map((row) => [row.uid, row]));
}

async function loadBaseline(context: RepositoryContext): Promise<Map<string, Row>> {
  const rows = await readRows(await locateFile(context, REPOSITORY, "baseline"), rowSchema, context.signal);
  return new Map(rows.map((row) => [row.uid, row]));
}

type JudgeGame = (question: string, answerA: string, answerB: string) => Promise<Game>;

async function loadGameJudge(context: EvaluationContext): Promise<JudgeGame> {
  const marker = /"creative_writing"\s*:\s*\{[^}]*?"system_prompt"\s*:/;
  const [configFile] = REPOSITORY.files.config;
  const source = await readRepositoryText(context, REPOSITORY, "system");
  const yaml = await readRepositoryText(context, REPOSITORY, "config");
  const system = extractPythonString(source, marker, REPOSITORY.files.system[0], "the creative system prompt");
  const configSchema = z.object({ prompt_template: z.string(), temperature: z.number(), max_tokens: z.int() });
  const settings = withErrorContext(configFile, () => parseYaml(yaml, { logLevel: "error" }));
  const config = validateContent(settings, configSchema, configFile);
  return async (QUESTION, ANSWER_A, ANSWER_B) => {
    const messages: Message[] = [
      { role: "system", content: system },
      { role: "user", content: fillTemplate(config.prompt_template, { QUESTION, ANSWER_A, ANSWER_B }) },
    ];
    const parse = (answer: string): Game => ({ score: parseVerdict(answer), judgment: { answer }, prompt: messages });
    const { temperature, max_tokens: maxTokens } = config;
    return (await context.judge?.({ messages, temperature, maxTokens, parse })) ?? null;
  };
}

export const arenaHard: Benchmark<ArenaEntry> = {
  leaderboard: {
    promptCount: 250,
    judge: { name: "GPT-4.1 and Gemini 2.5 together", pattern: /^(?=.*gpt-4\.1)(?=.*gemini-2\.5)/i },
  },

  async listQuestions(context) {
    const questions = [...(await loadQuestions(context)).values()].filter(({ category }) => category === CATEGORY);
    await loadBaseline(context);
    await loadGameJudge(context);
    return questions.map(({ uid, prompt }) => ({ id: uid, prompt: { instruction: prompt } }));
  },

  async generateEntry({ id, prompt }, generateDrafts) {
    const drafts = await generateDrafts(prompt);
    return { id, prompt, answers: selectAnswers(drafts), answer: drafts[0].answer };
  },

  async read(context, files) {
    const rows = await readMergedRows(context, files, rowSchema, ({ uid }) => uid);
    if (!context.settings.judge && !rows.some(({ games }) => games)) {
      throw new SettingError("These answers have no judgments yet, so arena-hard needs a judge");
    }
    const questions =
      context.settings.judge || rows.some(({ category }) => !category) ? await loadQuestions(context) : undefined;
    const judges = new Set(rows.flatMap(({ judge }) => judge ?? []));
    if (judges.size > 0) context.report.setup.judge ??= [...judges].join(", ");
    return rows.flatMap((row) => {
      const question = questions && getQuestion(questions, row.uid);
      const response = getAnswer(row);
      const answer = response && extractAnswer(response);
      if ((row.category ?? question?.category) !== CATEGORY) return [];
      const prompt = question && { instruction: question.prompt };
      return { id: row.uid, prompt, answers: answer ? [answer] : [], answer, style: row.metadata, games: row.games };
    });
  },

  async score(context, entries) {
    const { judge, report } = context;
    const judgeGame = judge && (await loadGameJudge(context));
    const baselines = entries.some(({ answer }) => answer !== undefined) ? await loadBaseline(context) : new Map();
    if (baselines.size > 0)
      report.caveats.add("Style control depends on the pool of models, and barely corrects one alone.");

    const perPrompt = await context.mapPrompts("Judging", entries, async (entry): Promise<PromptResult> => {
      const { id, prompt, answer } = entry;
      let style: number[] | undefined;
      let newGames: Game[] | undefined;
      if (answer !== undefined) {
        const baseline: Row = getQuestion(baselines, id);
        const baselineAnswer = getAnswer(baseline) ?? "";
        entry.style ??= await measureStyle(answer);
        style = computeStyleFeatures(entry.style, baseline.metadata ?? (await measureStyle(baselineAnswer)));
        const question = prompt?.instruction ?? "";
        if (judgeGame)
          newGames = await Promise.all([
            judgeGame(question, baselineAnswer, answer),
            judgeGame(question, answer, baselineAnswer),
          ]);
      }
      entry.games = newGames ?? entry.games;
      const results = (entry.games ?? []).map((game, i) => getOutcomes(game?.score ?? "", i === 0 ? "B" : "A"));
      if (!newGames) for (const result of results) report.recordJudgment(result);
      if (!results[0] || !results[1]) return { id, values: {} };
      const battles = [...results[0], ...results[1]];
      return { id, values: { winRate: 100 * mean(battles) }, weights: { winRate: battles.length }, style };
    });

    const { model, setup } = report;
    const answers = entries.flatMap(({ id, prompt, answer, style }) => {
      const messages = [
        { role: "user", content: prompt?.instruction ?? "" },
        { role: "assistant", content: { answer } },
      ];
      return answer === undefined ? [] : { uid: id, model, messages, metadata: style };
    });
    const judgments = entries.flatMap(({ id, games }) =>
      games ? { uid: id, category: CATEGORY, judge: setup.judge, model, baseline: BASELINE, games } : [],
    );
    return { perPrompt, files: { "answers.jsonl": answers, "judgments.jsonl": judgments } };
  },
};
