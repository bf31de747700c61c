// Maps the columns of a record to the parts of an example.
import { isDeepStrictEqual } from "node:util";
import type { Aspect } from "../../method/aspects.ts";
import { type Fields, formatNameList, isNonEmpty, isRecord, RowError } from "./rows.ts";
import type { Columns } from "./source.ts";

export type ExamplePart = keyof Columns;

/** Each part's default column names, in tiers: a tier applies only to a row that has no name of an earlier tier. */
const DEFAULT_COLUMN_NAMES: Record<ExamplePart, string[]> = {
  messages: ["messages conversations conversation chat"],
  instruction: [
    "instruction prompt query question writing_prompt 指令 提示 提示词 问题",
    "instructions prompts user human request problem 题目",
    "input inputs 输入",
  ],
  input: ["input context 输入"],
  system: ["system system_prompt system_message"],
  history: ["history"],
  plan: ["plan"],
  reasoning: ["reasoning thought thinking reasoning_content chain_of_thought cot 思考 思考过程 推理"],
  answer: [
    "answer output completion response story solution 回答 答案 输出 回复",
    "assistant chosen target targets poem 故事 正文",
    "text content extra_info.answer 内容",
  ],
  label: ["label kto_tag train loss"],
};
const PARTS = Object.keys(DEFAULT_COLUMN_NAMES) as ExamplePart[];

/** The keys from a record to a nested value. */
export type ColumnPath = string[];

export interface ColumnMapping {
  /** The columns of each part. If there are several, their non-empty values in a row must be equal. */
  parts: Record<ExamplePart, ColumnPath[]>;
  /** A column for each aspect of the plan, by tag. */
  aspects: [string, ColumnPath][];
  unused: string[];
  /** There is no prompt column, so the answer column must contain the prompt too. */
  hasImplicitPrompt: boolean;
}

/** Removes differences of case, character width, spacing and punctuation. */
export function normalizeColumnName(name: string): string {
  const key = name.normalize("NFKC").toLowerCase();
  return key.replace(/[^\p{L}\p{N}]/gu, "") || key;
}

function createColumnMatcher(parts: ExamplePart[], columns: Columns = {}): (name: string) => boolean {
  const names = parts.flatMap((part) => columns[part] ?? DEFAULT_COLUMN_NAMES[part].join(" ").split(" "));
  const keys = new Set(names.flatMap((name) => [normalizeColumnName(name), normalizeColumnName(name.split(".")[0])]));
  return (name) => keys.has(normalizeColumnName(name));
}

export const createPromptColumnMatcher = (columns?: Columns): ((name: string) => boolean) =>
  createColumnMatcher(["messages", "instruction"], columns);

/** Matches the column names by which a header row is detected. */
export const createKnownColumnMatcher = (columns?: Columns): ((name: string) => boolean) =>
  createColumnMatcher(["messages", "instruction", "answer"], columns);

export function getNestedValue(record: Fields, path: ColumnPath): unknown {
  let value: unknown = record;
  for (const key of path) value = typeof value === "object" && value !== null ? (value as Fields)[key] : undefined;
  return value;
}

export function getPartValue(record: Fields, { parts }: ColumnMapping, part: ExamplePart): unknown {
  let partValue: unknown;
  for (const path of parts[part]) {
    const value = getNestedValue(record, path);
    if (!isNonEmpty(value)) continue;
    if (partValue !== undefined && !isDeepStrictEqual(partValue, value)) {
      const names = formatNameList(parts[part].map((path) => path.join(".")));
      throw new RowError(`each of the columns ${names} could be the ${part}; choose with columns.${part}`);
    }
    partValue = value;
  }
  return partValue;
}

export function hasAnswerColumn({ parts }: ColumnMapping, answerColumn: string): boolean {
  return parts.answer.length > 0 && parts.answer[0][0].toLowerCase() === answerColumn;
}

/** Equal for records with the same columns, including nested ones. Such records share a mapping. */
export function computeColumnSignature(record: Fields, depth = 3): string {
  let signature = "";
  for (const name in record) {
    const value = record[name];
    signature += depth > 1 && isRecord(value) ? `${name}{${computeColumnSignature(value, depth - 1)}}` : `${name}\0`;
  }
  return signature;
}

/** Finds the top-level columns that match `name`, or else, if `name` is dotted, the nested ones. */
function findColumnPaths(record: Fields, name: string): ColumnPath[] {
  const findColumns = (key: string): string[] =>
    Object.keys(record).filter((column) => normalizeColumnName(column) === normalizeColumnName(key));
  const [outer, ...inner] = name.split(".");
  if (findColumns(name).length > 0 || inner.length === 0) return findColumns(name).map((column) => [column]);
  return findColumns(outer).flatMap((column) => {
    const value = record[column];
    const nested = isRecord(value) || Array.isArray(value) ? findColumnPaths(value as Fields, inner.join(".")) : [];
    return nested.map((path) => [column, ...path]);
  });
}

/** The user's `columns` take precedence; the other parts use the default names. */
export function inferMapping(record: Fields, columns: Columns, aspects: readonly Aspect[]): ColumnMapping {
  const assignedPaths = new Set<string>();
  const parts = {} as Record<ExamplePart, ColumnPath[]>;
  const assignPaths = (part: ExamplePart, paths: ColumnPath[]): void => {
    parts[part] = paths;
    for (const path of paths) assignedPaths.add(path.join("."));
  };
  const findUnassignedPaths = (name: string): ColumnPath[] =>
    findColumnPaths(record, name).filter((path) => !assignedPaths.has(path.join(".")));

  for (const part of PARTS) {
    const name = columns[part];
    if (name) assignPaths(part, Object.hasOwn(record, name) ? [[name]] : findColumnPaths(record, name));
    if (name === null) assignPaths(part, []);
    if (name && parts[part].length === 0 && ["messages", "instruction", "answer"].includes(part)) {
      throw new RowError(`no column "${name}" among ${formatNameList(Object.keys(record))}`);
    }
  }
  if (columns.instruction) parts.messages ??= [];
  for (const part of PARTS.filter((part) => !parts[part])) {
    // In a row with a chat, a prompt column repeats a turn, and "text" is the chat rendered with some template.
    const isCoveredByChat = ["instruction", "input", "history"].includes(part);
    const tierCount = parts.messages?.length > 0 ? (isCoveredByChat ? 0 : 2) : undefined;
    const tiers = DEFAULT_COLUMN_NAMES[part].slice(0, tierCount);
    const candidates = tiers.map((names) => names.split(" ").flatMap(findUnassignedPaths));
    assignPaths(part, candidates.find((paths) => paths.length > 0) ?? []);
  }

  const aspectMatches = aspects.map(({ tag, label, chineseLabel = label }): [string, ColumnPath] => {
    const [path] = [`plan.${tag}`, tag, label, chineseLabel].flatMap(findUnassignedPaths);
    return [tag, path];
  });
  // Every aspect must have a column: "lang" or "info" alone is an unrelated column.
  const hasAspectColumns = parts.plan.length === 0 && columns.plan !== null && aspectMatches.every(([, path]) => path);
  const aspectPaths = hasAspectColumns ? aspectMatches : [];
  const usedPaths = [...Object.values(parts).flat(), ...aspectPaths.map(([, path]) => path)];
  const usedNames = new Set(usedPaths.map((path) => path[0]));
  const unused = Object.keys(record).filter((name) => !usedNames.has(name));
  const hasImplicitPrompt = parts.messages.length + parts.instruction.length === 0;
  return { parts, aspects: aspectPaths, unused, hasImplicitPrompt };
}
