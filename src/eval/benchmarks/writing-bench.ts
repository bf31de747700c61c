// WritingBench (Wu et al. 2025): each query has five criteria, and each criterion is judged in a separate request.

import { z } from "zod";
import { extractAnswer, selectAnswers } from "../../method/answers.ts";
import type { Message } from "../../method/prompt.ts";
import { SettingError } from "../../util/errors.ts";
import { mean } from "../../util/numbers.ts";
import type { EvaluationReport } from "../harness/report.ts";
import {
  type Benchmark,
  type Entry,
  getQuestion,
  idSchema,
  parseJsonObject,
  readMergedRows,
  readRows,
} from "./benchmark.ts";
import { extractPythonString, fillTemplate, formatPythonDict } from "./python.ts";
import { locateFile, type RepositoryContext, readRepositoryText } from "./repository.ts";

const REPOSITORY = {
  name: "X-PLUG/WritingBench",
  commit: "ae2d5176449b7b769815482641d35926f26793eb",
  files: {
    queries: ["benchmark_query/benchmark_all.jsonl", "2d04c2d4c82f8c2d615e963393c7808f64b97129"],
    prompt: ["prompt.py", "8f81b8670e2b09717c4d25c7328ecb87a2e657ec"],
  },
} as const;

const querySchema = z.object({
  index: idSchema,
  domain1: z.string().optional(),
  query: z.string(),
  checklist: z.array(z.record(z.string(), z.string()).refine(({ name }) => name, "a criterion needs a name")).min(1),
});
const verdictSchema = z.object({ score: z.int().min(1).max(10), reason: z.string().catch("") });
const rowSchema = z
  .object({
    index: idSchema,
    model: z.string().optional(),
    response: z.string().optional(),
    scores: z.record(z.string(), z.array(z.unknown())).optional(),
  })
  .refine(({ response, scores }) => response !== undefined || scores, "expected response or scores");

type Query = z.output<typeof querySchema>;
type Verdict = z.output<typeof verdictSchema>;
type Scores = Record<string, unknown[]>;
/** `verdict` is undefined if the judgment failed. */
type Judgment = { criterion: string; verdict?: Verdict };

interface WritingEntry extends Entry {
  response?: string;
  scores?: Scores;
}

async function loadBenchmarkFiles(
  context: RepositoryContext,
): Promise<{ queries: Map<string, Query>; system: string; template: string }> {
  const rows = await readRows(await locateFile(context, REPOSITORY, "queries"), querySchema, context.signal);
  const source = await readRepositoryText(context, REPOSITORY, "prompt");
  const extractVariable = (name: string): string =>
    extractPythonString(source, new RegExp(`^${name}\\s*=`, "m"), REPOSITORY.files.prompt[0], name);
  return {
    queries: new Map(rows.map((row) => [row.index, row])),
    system: extractVariable("evaluate_system"),
    template: extractVariable("evaluate_prompt"),
  };
}

export function parseCriterion(reply: string): Verdict {
  const { data } = verdictSchema.safeParse(parseJsonObject(reply));
  if (!data) throw new Error("the score is not an integer from 1 to 10");
  return data;
}

/** Parses a row's stored `scores`. A criterion with no verdict counts as one failed judgment. */
function readJudgments(scores: Scores, report: EvaluationReport): Judgment[] {
  return Object.entries(scores).flatMap(([criterion, values]) => {
    const verdicts = values.length > 0 ? values.map((value) => verdictSchema.safeParse(value).data) : [undefined];
    return verdicts.map((verdict) => ({ criterion, verdict: report.recordJudgment(verdict) }));
  });
}

function groupByCriterion(judgments: readonly Judgment[]): Scores {
  const groups = [...Map.groupBy(judgments, ({ criterion }) => criterion)];
  return Object.fromEntries(groups.map(([name, group]) => [name, group.flatMap(({ verdict }) => verdict ?? [])]));
}

export const writingBench: Benchmark<WritingEntry> = {
  leaderboard: { promptCount: 1000, judge: { name: "Claude Sonnet 4.5", pattern: /sonnet-4[.-]5/i } },
  sampling: { temperature: 0.7, topP: 0.8, topK: 20, maxTokens: 16_000 },

  async listQuestions(context) {
    const { queries } = await loadBenchmarkFiles(context);
    return Array.from(queries, ([id, { query }]) => ({ id, prompt: { instruction: query } }));
  },

  async generateEntry({ id, prompt }, generateDrafts) {
    const drafts = await generateDrafts(prompt);
    return { id, prompt, answers: selectAnswers(drafts), response: drafts[0].answer };
  },

  async read(context, files) {
    const rows = await readMergedRows(context, files, rowSchema, ({ index }) => index);
    if (rows.some(({ scores }) => !scores) && !context.settings.judge) {
      throw new SettingError("Some answers have no scores yet, so writing-bench needs a judge");
    }
    return rows.map(({ index, response: rawResponse, scores }) => {
      const response = rawResponse && extractAnswer(rawResponse);
      return { id: index, answers: response ? [response] : [], response, scores };
    });
  },

  async score(context, entries) {
    const { judge, report } = context;
    const files = judge && (await loadBenchmarkFiles(context));

    async function judgeEntry({ id, response, scores = {} }: WritingEntry): Promise<Judgment[]> {
      if (!judge || !files || response === undefined) return readJudgments(scores, report);
      const { query, checklist } = getQuestion(files.queries, id);
      const judgments = checklist.map(async (criterion) => {
        const content = fillTemplate(files.template, { query, response, criteria: formatPythonDict(criterion) });
        const messages: Message[] = [
          { role: "system", content: files.system },
          { role: "user", content },
        ];
        const verdict = await judge({ messages, temperature: 1, topP: 0.95, maxTokens: 2048, parse: parseCriterion });
        return { criterion: criterion.name, verdict };
      });
      return Promise.all(judgments);
    }

    const judgments = await context.mapPrompts("Judging", entries, judgeEntry);
    const scores = judgments.map((group) => group.flatMap(({ verdict }) => verdict?.score ?? []));
    const breakdown: Record<string, number> = {};
    for (const [domain, groups] of Map.groupBy(scores, (_, i) => files?.queries.get(entries[i].id)?.domain1)) {
      if (domain) breakdown[domain] = mean(groups.flat());
    }
    const indices = entries.map(({ id }) => (/^\d+$/.test(id) ? Number(id) : id));
    const responseRows = entries.map(({ response }, i) => ({ index: indices[i], response }));
    return {
      perPrompt: entries.map(({ id }, i) => ({
        id,
        values: { score: mean(scores[i]) },
        weights: { score: scores[i].length },
      })),
      breakdown,
      files: {
        "responses.jsonl": responseRows.filter(({ response }) => response !== undefined),
        "scores.jsonl": indices.map((index, i) => ({ index, scores: groupByCriterion(judgments[i]) })),
      },
    };
  },
};
