import type { Layout } from "../method/format.ts";
import type { Example } from "../method/prompt.ts";
import { detectLanguage, type Language, tokenizeWords } from "../method/text.ts";
import { mean, quantile } from "../util/numbers.ts";
import { createNoRowsError, type FileSummary, type ReadOptions, streamRows } from "./read.ts";
import type { Shape } from "./records/examples.ts";
import type { SkippedRow, SourceLocation } from "./records/rows.ts";
import type { DataSourceInput } from "./records/source.ts";
import type { RowTokens } from "./tokens.ts";

const MEASURED_PARTS = ["instruction", "reasoning", "answer"] as const;
type MeasuredPart = (typeof MEASURED_PARTS)[number];

export interface InspectOptions extends Omit<ReadOptions, "onFile"> {
  source: DataSourceInput;
  /** The maximum length of `rows` and of `skipped`. Counts and lengths always cover the entire source. */
  limit?: number;
  /** A model or run. If set, each listed row includes its tokens. */
  model?: string;
}

/** In words, with each character of an unspaced script as one, over the rows that have the text. */
export interface Lengths {
  min: number;
  median: number;
  mean: number;
  p95: number;
  max: number;
}

export interface Inspection {
  /** The shape of the files; "mixed" if they differ. */
  shape?: Shape | "mixed";
  files: FileSummary[];
  counts: Record<"rows" | "skipped" | "withAnswer" | "withReasoning" | "withPlan", number>;
  /** Row counts by the language of the plan's labels. */
  languages: Record<Language, number>;
  lengths: Partial<Record<MeasuredPart, Lengths>>;
  /** Messages about what was guessed, ignored or changed. */
  notes: string[];
  /** A text that a row lacks is empty. */
  rows: (SourceLocation & Example & Record<MeasuredPart, string> & { tokens?: RowTokens })[];
  /** The layout that was used for `tokens`. */
  layout?: Layout;
  skipped: SkippedRow[];
}

/** Reports how `source` is parsed: its columns, examples, skipped rows and statistics. */
export async function inspectData({ source, limit = 1000, model, ...options }: InspectOptions): Promise<Inspection> {
  const counts = { rows: 0, skipped: 0, withAnswer: 0, withReasoning: 0, withPlan: 0 };
  const languages = { en: 0, zh: 0 };
  const report: Inspection = { files: [], counts, languages, lengths: {}, notes: [], rows: [], skipped: [] };
  const lengths: Record<MeasuredPart, number[]> = { instruction: [], reasoning: [], answer: [] };
  const rows = streamRows(source, {
    ...options,
    onFile: (summary) => report.files.push(summary),
    onProgress: (event) => (event.type === "progress" ? options.onProgress?.(event) : report.notes.push(event.message)),
  });
  for await (const row of rows) {
    if ("reason" in row) {
      if (++counts.skipped <= limit) report.skipped.push(row);
      continue;
    }
    const { example, ...location } = row;
    const { reasoning = "", answer = "" } = example;
    if (++counts.rows <= limit) report.rows.push({ ...location, ...example, reasoning, answer });
    if (answer) counts.withAnswer++;
    if (reasoning) counts.withReasoning++;
    if (example.plan) counts.withPlan++;
    languages[detectLanguage(example.instruction)]++;
    for (const part of MEASURED_PARTS) if (example[part]) lengths[part].push(tokenizeWords(example[part]).length);
  }
  if (counts.rows + counts.skipped === 0) throw createNoRowsError(source, []);
  for (const part of MEASURED_PARTS)
    if (lengths[part].length > 0) report.lengths[part] = summarizeLengths(lengths[part]);
  if (model !== undefined) {
    const { format, tokenizeRow } = await (await import("./tokens.ts")).loadRowTokenizer(model, report.rows, options);
    for (const row of report.rows) row.tokens = tokenizeRow(row);
    report.layout = format.layout;
  }
  const shapes = new Set(report.files.flatMap(({ shape }) => shape ?? []));
  return { shape: shapes.size > 1 ? "mixed" : [...shapes][0], ...report };
}

function summarizeLengths(values: number[]): Lengths {
  const [min, median, p95, max] = [0, 0.5, 0.95, 1].map((fraction) => Math.round(quantile(values, fraction)));
  return { min, median, mean: Math.round(mean(values)), p95, max };
}
