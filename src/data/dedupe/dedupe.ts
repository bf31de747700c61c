import { z } from "zod";
import { type Example, toMessages } from "../../method/prompt.ts";
import { FormatError } from "../../util/errors.ts";
import { validate } from "../../util/validation.ts";
import {
  type ExampleRow,
  formatSkippedRow,
  NO_PROMPT,
  REPEATED_HEADER,
  type SkippedRow,
  type SourceLocation,
} from "../records/rows.ts";
import { type Match, SketchIndex } from "./minhash.ts";
import { OverlapIndex } from "./overlap.ts";
import { computeShingles, extendHash } from "./shingles.ts";

/** A shorter answer, such as "Yes.", can be valid for many prompts. */
const MIN_ANSWER_TOKENS = 40;
const MAX_LISTED_ROWS = 10;

export const dedupeSchema = z.strictObject({
  /** The minimum Jaccard similarity of two duplicates' five-token shingles. 1 removes exact duplicates only. */
  threshold: z.number().min(0.5).max(1).default(0.8),
  /** "example" keeps different answers to one prompt; "prompt" keeps each prompt once; "none" keeps all duplicates. */
  by: z.enum(["example", "prompt", "none"]).default("example"),
});

type Rows<T> = AsyncIterable<T> | Iterable<T>;

export interface DedupeOptions extends z.input<typeof dedupeSchema> {
  /** An evaluation set: rows that contain one of its prompts are dropped. An unreadable row in it is an InputError. */
  exclude?: Rows<ExampleRow | SkippedRow>;
  signal?: AbortSignal;
}

export interface DroppedRow extends SkippedRow {
  duplicate: "exact" | "near" | "evaluation";
  /** The location of the retained duplicate, or of the evaluation prompt. */
  of: SourceLocation;
}

/** Yields the first row of each set of duplicates, and a `DroppedRow` for each of the others. No text is retained. */
export async function* dedupeRows<Row extends ExampleRow | SkippedRow>(
  rows: Rows<Row>,
  { exclude = [], signal, ...settings }: DedupeOptions = {},
): AsyncGenerator<Row | DroppedRow> {
  const { threshold, by } = validate(settings, dedupeSchema, "dedupe");
  const evaluationIndex = await indexEvaluationSet(exclude, threshold);

  const sketchIndex = new SketchIndex(threshold);
  const keptLocations = new LocationList();
  for await (const row of rows) {
    signal?.throwIfAborted();
    if (!("example" in row)) {
      yield row;
      continue;
    }
    const overlap = evaluationIndex.isEmpty() ? undefined : evaluationIndex.findPrompt(listUserTurns(row.example));
    const match = !overlap && by !== "none" ? addExample(sketchIndex, row.example, by) : undefined;
    if (overlap) yield createDroppedRow(row, "evaluation", overlap);
    else if (match) yield createDroppedRow(row, match.exact ? "exact" : "near", keptLocations.at(match.index));
    else {
      keptLocations.push(row);
      yield row;
    }
  }
}

async function indexEvaluationSet(rows: Rows<ExampleRow | SkippedRow>, threshold: number): Promise<OverlapIndex> {
  const evaluationIndex = new OverlapIndex(threshold);
  const unreadableRows: string[] = [];
  let previousPrompts: string[] = [];
  for await (const row of rows) {
    if ("reason" in row) {
      if (![NO_PROMPT, REPEATED_HEADER].includes(row.reason)) unreadableRows.push(formatSkippedRow(row));
      continue;
    }
    // A turn whose answer is masked occurs only in the history. The other turns were added with the previous example.
    const prompts = listUserTurns(row.example);
    for (const [index, prompt] of prompts.entries()) {
      if (prompt !== previousPrompts[index]) evaluationIndex.add(prompt, { file: row.file, line: row.line });
    }
    previousPrompts = prompts;
  }
  if (unreadableRows.length > 0) {
    throw new FormatError(
      `Cannot read ${unreadableRows.length} of the rows to exclude, so their prompts would be trained on. Correct or delete them:\n  ${unreadableRows.slice(0, MAX_LISTED_ROWS).join("\n  ")}`,
    );
  }
  return evaluationIndex;
}

function listUserTurns(example: Example): string[] {
  return toMessages(example).flatMap(({ role, content }) => (role === "user" ? content : []));
}

/**
 * A long answer is compared alone: a shared prompt does not make two answers similar, and an answer is still a duplicate
 * under another prompt. Otherwise the instruction is compared, among rows whose other texts are equal.
 */
function addExample(sketchIndex: SketchIndex, example: Example, by: "example" | "prompt"): Match | undefined {
  let salt = 1;
  if (by === "example" && example.answer) {
    const shingles = computeShingles(example.answer);
    if (shingles.tokenCount >= MIN_ANSWER_TOKENS) return sketchIndex.add(shingles, 0);
    salt = extendHash(salt, shingles.textHash);
  }
  for (const { content } of toMessages(example).slice(0, -1))
    salt = extendHash(salt, computeShingles(content).textHash);
  return sketchIndex.add(computeShingles(example.instruction), salt);
}

const REASONS = { exact: "a copy of", near: "a near copy of", evaluation: "overlaps the evaluation prompt at" };

function createDroppedRow(row: SourceLocation, duplicate: DroppedRow["duplicate"], of: SourceLocation): DroppedRow {
  return { file: row.file, line: row.line, reason: `${REASONS[duplicate]} ${of.file}:${of.line}`, duplicate, of };
}

/** Two flat arrays use a third of the memory of one array of objects. */
class LocationList {
  private readonly files: string[] = [];
  private readonly lines: number[] = [];

  push({ file, line }: SourceLocation): void {
    this.files.push(file);
    this.lines.push(line);
  }

  at(index: number): SourceLocation {
    return { file: this.files[index], line: this.lines[index] };
  }
}
