// Reads answers grouped by prompt from any data format. A row has one answer or a list of answers.

import { z } from "zod";
import { type FileSummary, streamRecords, streamRows } from "../../data/read.ts";
import { createPromptColumnMatcher, normalizeColumnName } from "../../data/records/columns.ts";
import { type ExampleRow, type Fields, formatNameList, isRecord } from "../../data/records/rows.ts";
import type { DataSourceInput } from "../../data/records/source.ts";
import type { RawDraft } from "../../method/answers.ts";
import { type Prompt, toMessages } from "../../method/prompt.ts";
import { FormatError } from "../../util/errors.ts";
import type { JobOptions } from "../../util/progress.ts";

export interface TextGroup {
  prompt: Prompt;
  drafts: RawDraft[];
  /** The row has no prompt, so its id or its file and line serve as one. */
  lacksPrompt?: boolean;
}

const ANSWER_COLUMNS = [
  ..."answers generations responses completions outputs samples drafts texts".split(" "),
  ..."answer response completion output generation text story".split(" "),
];
const MAX_WARNING_COUNT = 10;

/** The fields besides the instruction that distinguish prompts, as `write` stores them. */
const contextSchema = z.object({
  system: z.string().optional().catch(undefined),
  history: z
    .array(z.object({ role: z.enum(["user", "assistant"]), content: z.string() }))
    .optional()
    .catch(undefined),
});

function getProblem({ problem }: Fields): string | undefined {
  return typeof problem === "string" && problem ? problem : undefined;
}

/** Parses a string, or a draft object as `write` stores it. Returns undefined for any other value. */
function parseDraftItem(item: unknown): RawDraft | undefined {
  if (!isRecord(item)) return typeof item === "string" ? { answer: item } : undefined;
  const answer = item.answer ?? item.text;
  const problem = getProblem(item);
  if (typeof answer === "string") return { answer, problem };
  return problem ? { problem } : undefined;
}

export async function readGroups(input: DataSourceInput, options: JobOptions = {}): Promise<TextGroup[]> {
  const source = typeof input === "string" ? { path: input } : input;
  const groups = new Map<string, TextGroup>();
  function addDrafts(prompt: Prompt, drafts: readonly RawDraft[], lacksPrompt?: boolean): void {
    const key = JSON.stringify(toMessages(prompt));
    const group = groups.getOrInsertComputed(key, () => ({ prompt, drafts: [], lacksPrompt }));
    for (const draft of drafts) group.drafts.push(draft);
  }

  const isPromptColumn = createPromptColumnMatcher(source.columns);
  const answerColumn = source.columns?.answer;
  const isAnswerColumn = (name: string): boolean =>
    answerColumn ? name === answerColumn : ANSWER_COLUMNS.includes(normalizeColumnName(name));

  for await (const { file, line, record } of streamRecords(source, options)) {
    const answers = Object.entries(record).find(([name, value]) => Array.isArray(value) && isAnswerColumn(name))?.[1];
    const drafts = Array.isArray(answers) ? answers.map(parseDraftItem) : undefined;
    if (!drafts && groups.size === 0) break;
    const prompt = Object.entries(record).find(([name]) => isPromptColumn(name))?.[1];
    if (prompt === undefined && source.columns?.instruction) {
      throw new FormatError(
        `${file}:${line}: no column "${source.columns.instruction}" among ${formatNameList(Object.keys(record))}`,
      );
    }
    const instruction = prompt || (record.id ?? `${file}:${line}`);
    if (!drafts?.every((draft) => draft !== undefined)) {
      throw new FormatError(`${file}:${line}: expected a list of texts, as in the rows before`);
    }
    const text = typeof instruction === "string" ? instruction : JSON.stringify(instruction);
    addDrafts({ ...contextSchema.parse(record), instruction: text }, drafts, !prompt);
  }
  if (groups.size > 0) return [...groups.values()];

  let unansweredCount = 0;
  const rowErrors: string[] = [];
  const answeredRows: ExampleRow[] = [];
  let hasProblemColumn = false;
  function onFile({ unusedColumns }: FileSummary): void {
    hasProblemColumn ||= unusedColumns.includes("problem");
  }
  const rowSource = { verbatim: true, ...source, columns: { label: null, ...source.columns } };
  for await (const row of streamRows(rowSource, { ...options, onFile })) {
    if ("reason" in row) rowErrors.push(`${row.file}:${row.line}: ${row.reason}`);
    else if (!row.example.answer) unansweredCount++;
    else answeredRows.push(row);
  }
  const problems = new Map<string, string | undefined>();
  for await (const { file, line, record } of hasProblemColumn ? streamRecords(source, options) : []) {
    problems.set(`${file}:${line}`, getProblem(record));
  }
  for (const { file, line, example } of answeredRows) {
    const { instruction, system, history, answer } = example;
    addDrafts({ instruction, system, history }, [{ answer, problem: problems.get(`${file}:${line}`) }]);
  }
  if (groups.size === 0) throw new FormatError(`${source.path}: no row has an answer; name its column with --answer`);
  const warn = (message: string): void => options.onProgress?.({ type: "warning", message });
  rowErrors.slice(0, MAX_WARNING_COUNT).forEach(warn);
  if (rowErrors.length > MAX_WARNING_COUNT)
    warn(`Left out ${rowErrors.length - MAX_WARNING_COUNT} more rows that could not be read`);
  if (unansweredCount > 0) warn(`Left out ${unansweredCount} rows with no answer`);
  return [...groups.values()];
}
