// Loads the training data sets. A row that exceeds a token limit is skipped and reported, never truncated.
import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import {
  createNoRowsError,
  type ExampleRow,
  type ReadOptions,
  readExamples,
  type SkippedRow,
  streamRows,
} from "../data/read.ts";
import type { DataSourceInput } from "../data/records/source.ts";
import type { Sequence } from "../engine/types.ts";
import { findMissingSection } from "../method/format.ts";
import type { Example, Prompt } from "../method/prompt.ts";
import type { Renderer } from "../model/chat/renderer.ts";
import { READER_VERSION, type ReaderVersion } from "../model/config/reader-version.ts";
import type { JobOptions } from "../util/progress.ts";
import type { TokenLimits } from "./settings.ts";

export interface Dataset<T> {
  rows: T[];
  skipped: SkippedRow[];
  /** A hash of `rows`, with which a resume detects changed data. */
  digest: string;
}

export interface DataContext extends JobOptions {
  renderer: Renderer;
  limits: TokenLimits;
  /** The run's reader version. Default: the latest. */
  readerVersion?: ReaderVersion;
}

/** `convert` returns a row, a reason to skip it, or undefined to skip it without a warning. */
async function loadDataset<T extends object>(
  source: DataSourceInput,
  need: "prompt" | "answer",
  { renderer, readerVersion = READER_VERSION, signal, onProgress }: DataContext,
  convert: (example: Example) => T | string | undefined,
): Promise<Dataset<T>> {
  const options = { need, aspects: renderer.format.aspects, signal };
  const parsed = await readExamples(source, { ...options, readerVersion, onProgress });
  if (onProgress && readerVersion !== READER_VERSION && (await isReadDifferently(source, parsed.rows, options))) {
    onProgress({
      type: "warning",
      message: `${parsed.rows[0].file}: this run keeps reading the data as release 0.1.0 did. The current reader gives other rows ("dpwriter data inspect" lists them); to train on those, set output to a new directory`,
    });
  }
  const { skipped } = parsed;
  const rows: T[] = [];
  const hash = createHash("sha256");
  for (const [index, { file, line, example }] of parsed.rows.entries()) {
    // Tokenizing a large data set is slow, so yield to the event loop for timers and signals.
    if (index % 64 === 63) await new Promise(setImmediate).then(() => signal?.throwIfAborted());
    const row = convert(example);
    if (typeof row === "string") skipped.push({ file, line, reason: row });
    else if (row) {
      rows.push(row);
      hash.update(JSON.stringify(row));
    }
  }
  if (rows.length === 0) throw createNoRowsError(source, skipped);
  if (skipped.length > 0) {
    const details = skipped.slice(0, 3).map(({ file, line, reason }) => `\n  ${file}:${line}: ${reason}`);
    onProgress?.({
      type: "warning",
      message: `Left out ${skipped.length} of ${skipped.length + rows.length} rows:${details.join("")}`,
    });
  }
  return { rows, skipped, digest: hash.digest("hex").slice(0, 16) };
}

async function isReadDifferently(source: DataSourceInput, rows: ExampleRow[], options: ReadOptions): Promise<boolean> {
  let rowCount = 0;
  for await (const row of streamRows(source, options)) {
    if ("reason" in row || (options.need === "answer" && !row.example.answer)) continue;
    if (!isDeepStrictEqual(row, rows[rowCount++])) return true;
  }
  return rowCount !== rows.length;
}

function checkTokenLimit(part: "prompt" | "response", tokenCount: number, { limits }: DataContext): string | undefined {
  const limit = limits[`${part}Tokens`];
  return tokenCount > limit ? `the ${part} has ${tokenCount} tokens, over limits.${part}Tokens (${limit})` : undefined;
}

export function loadColdStart(source: DataSourceInput, context: DataContext): Promise<Dataset<Sequence>> {
  return loadDataset<Sequence>(source, "answer", context, (example) => {
    const { format } = context.renderer;
    const missing = findMissingSection(example, format);
    if (missing) return `no ${missing}, which format.layout=${format.layout} needs ("dpwriter data build" writes it)`;
    const sequence = context.renderer.example(example);
    return (
      checkTokenLimit("prompt", sequence.trained[0], context) ??
      checkTokenLimit("response", sequence.trained.length, context) ??
      sequence
    );
  });
}

/** Returns each distinct prompt once. */
export function loadPrompts(source: DataSourceInput, context: DataContext): Promise<Dataset<Prompt>> {
  const seenKeys = new Set<string>();
  return loadDataset<Prompt>(source, "prompt", context, ({ instruction, system, history }) => {
    const prompt = { instruction, system, history };
    const key = JSON.stringify(prompt);
    if (seenKeys.has(key)) return undefined;
    seenKeys.add(key);
    return checkTokenLimit("prompt", context.renderer.prompt(prompt).length, context) ?? prompt;
  });
}
