// The benchmark interface, and the helpers that its implementations share.

import { z } from "zod";
import { extractJsonObject } from "../../clients/response-json.ts";
import { streamRecords } from "../../data/read.ts";
import { formatNameList } from "../../data/records/rows.ts";
import type { Prompt } from "../../method/prompt.ts";
import { FormatError, SettingError } from "../../util/errors.ts";
import { validateContent } from "../../util/validation.ts";
import type { EvaluationContext } from "../harness/context.ts";
import type { EvalSampling, GenerateDrafts } from "../harness/drafts.ts";
import type { EvaluationReport } from "../harness/report.ts";
import type { PromptResult } from "../harness/results.ts";

/** One prompt. Each benchmark extends it with the fields that it judges. */
export interface Entry {
  id: string;
  prompt?: Prompt;
  /** The well-formed answers, over which diversity is measured. */
  answers: string[];
}

export interface BenchmarkScores {
  /** In the order of the entries. */
  perPrompt: PromptResult[];
  breakdown?: Record<string, number>;
  /** Output files in the benchmark's formats, by file name. An array is written as JSONL. */
  files: Record<string, unknown>;
}

export interface Question {
  id: string;
  prompt: Prompt;
}

export interface Benchmark<BenchmarkEntry extends Entry, BenchmarkQuestion extends Question = Question> {
  leaderboard?: { promptCount: number; judge?: { name: string; pattern: RegExp } };
  sampling?: EvalSampling;
  /** Overrides the paper's default sampling settings for this benchmark. */
  paperSampling?: EvalSampling;
  /** Also loads what `score` will need, so that a missing file or model fails before generation. */
  listQuestions(context: EvaluationContext): Promise<BenchmarkQuestion[]>;
  generateEntry(question: BenchmarkQuestion, generateDrafts: GenerateDrafts): Promise<BenchmarkEntry>;
  read(context: EvaluationContext, files: readonly string[]): Promise<BenchmarkEntry[]>;
  /** Reuses the verdicts in `entries`, unless a judge or scorer is configured and the entry has a text to judge. */
  score(context: EvaluationContext, entries: BenchmarkEntry[]): Promise<BenchmarkScores>;
}

export const idSchema = z.union([z.string(), z.number()]).transform(String);

export function readRows<Row>(path: string, schema: z.ZodType<Row>, signal: AbortSignal): Promise<Row[]> {
  return Array.fromAsync(streamRecords(path, { signal }), ({ line, record }) =>
    validateContent(record, schema, `${path}:${line}`),
  );
}

/** Reads the rows of one model, and merges rows of different files that have the same id. */
export async function readMergedRows<Row extends { model?: string }>(
  { report, signal }: Pick<EvaluationContext, "report" | "signal">,
  files: readonly string[],
  schema: z.ZodType<Row>,
  getId: (row: Row) => string,
): Promise<Row[]> {
  const tables = await Promise.all(files.map((file) => readRows(file, schema, signal)));
  const modelNames = tables.flat().flatMap(({ model }) => model ?? []);
  chooseModel(report, modelNames);
  const rowsById = new Map<string, Row>();
  for (const [i, table] of tables.entries()) {
    const seenIds = new Set<string>();
    for (const row of table.filter(({ model = report.model }) => model === report.model)) {
      const id = getId(row);
      if (seenIds.has(id)) throw new FormatError(`${files[i]}: two rows have the id ${id}`);
      seenIds.add(id);
      rowsById.set(id, { ...rowsById.get(id), ...row });
    }
  }
  return [...rowsById.values()];
}

/** Sets an empty `report.model` to the only name in `modelNames`. Throws if the model is ambiguous or absent. */
export function chooseModel(report: EvaluationReport, modelNames: readonly string[]): void {
  const names = [...new Set(modelNames)];
  if (names.length === 0 || names.includes(report.model)) return;
  if (report.model || names.length > 1)
    throw new SettingError(`The file contains the models ${formatNameList(names)}: choose one with --model`);
  report.model = names[0];
}

export function getQuestion<Row>(questions: ReadonlyMap<string, Row>, id: string): Row {
  const question = questions.get(id);
  if (question === undefined) throw new FormatError(`The benchmark has no question with the id ${id}`);
  return question;
}

export function parseJsonObject(reply: string): Record<string, unknown> {
  const verdict = extractJsonObject(reply);
  if (!verdict) throw new Error("the reply holds no valid JSON object");
  return verdict;
}
