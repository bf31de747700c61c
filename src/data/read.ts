// The reader used by every command that takes data: source → files → records → examples.
import { type Aspect, DEFAULT_ASPECTS } from "../method/aspects.ts";
import type { Example } from "../method/prompt.ts";
import { READER_VERSION, type ReaderVersion } from "../model/config/reader-version.ts";
import { FormatError, type InputError, SettingError } from "../util/errors.ts";
import type { JobOptions } from "../util/progress.ts";
import { validate } from "../util/validation.ts";
import { readRecords } from "./formats/index.ts";
import { locateFiles } from "./locate.ts";
import { type ColumnMapping, computeColumnSignature, getPartValue, inferMapping } from "./records/columns.ts";
import { convertRecord, type ExampleSettings, extractPrompt, type Shape } from "./records/examples.ts";
import { LabelReader } from "./records/labels.ts";
import {
  type ExampleRow,
  type Fields,
  type FileRow,
  formatNameList,
  formatSkippedRow,
  type RecordRow,
  RowError,
  type SkippedRow,
} from "./records/rows.ts";
import { type DataSource, type DataSourceInput, dataSourceSchema } from "./records/source.ts";
import { findImplicitPrompt } from "./records/turns.ts";

export type { ExampleRow, SkippedRow } from "./records/rows.ts";

/** A file is rejected if this many leading rows are all unreadable or have no prompt column. */
const MAX_INITIAL_FAILURES = 1000;
const MAX_CACHED_MAPPINGS = 1000;

/** How a file was parsed. */
export interface FileSummary {
  file: string;
  /** The most frequent shape; absent if every row was skipped. */
  shape?: Shape;
  /** Maps each used column to its part of an example. */
  columns: Record<string, string>;
  unusedColumns: string[];
}

export interface ReadOptions extends JobOptions {
  /** The aspects of plans. Default: the paper's five. */
  aspects?: readonly Aspect[];
  /** With "prompt", a row whose answer is unreadable or masked yields its prompt alone. */
  need?: "prompt" | "answer";
  /** Default: the latest. A stored run passes the version that it started with. */
  readerVersion?: ReaderVersion;
  /** Called after each file has been read. */
  onFile?: (summary: FileSummary) => void;
}

/** Yields every row unchanged, whatever its columns. An unreadable row is an InputError. */
export async function* streamRecords(input: DataSourceInput, options: JobOptions = {}): AsyncGenerator<RecordRow> {
  const source = validate(input, dataSourceSchema, "data source");
  for (const file of await locateFiles(source, options)) {
    for await (const row of readRecords(file, { ...source, ...options })) {
      if ("reason" in row) throw new FormatError(formatSkippedRow(row));
      yield row;
    }
  }
}

/** Yields every example in order, and a `SkippedRow` for each row that has none. */
export async function* streamRows(
  input: DataSourceInput,
  options: ReadOptions = {},
): AsyncGenerator<ExampleRow | SkippedRow> {
  const source = validate(input, dataSourceSchema, "data source");
  for (const file of await locateFiles(source, options)) {
    const reader = new ExampleReader(file, source, options);
    for await (const record of readRecords(file, { ...source, ...options })) {
      for (const row of await reader.readRow(record)) yield row;
    }
    reader.finishFile();
  }
}

/** Reads all of `source`. With `need: "answer"`, rows without one are skipped. An empty result is an InputError. */
export async function readExamples(
  source: DataSourceInput,
  options: ReadOptions = {},
): Promise<{ rows: ExampleRow[]; skipped: SkippedRow[] }> {
  const rows: ExampleRow[] = [];
  const skipped: SkippedRow[] = [];
  for await (const row of streamRows(source, options)) {
    if ("reason" in row) skipped.push(row);
    else if (options.need !== "answer" || row.example.answer) rows.push(row);
    else skipped.push({ file: row.file, line: row.line, reason: "no answer" });
  }
  if (rows.length === 0) throw createNoRowsError(source, skipped);
  return { rows, skipped };
}

export function createNoRowsError(source: DataSourceInput, [firstSkipped]: readonly SkippedRow[]): InputError {
  if (!firstSkipped) return new FormatError(`${typeof source === "string" ? source : source.path}: there are no rows`);
  const advice =
    firstSkipped.reason === "no answer" ? "; if a column holds the answers, name it with columns.answer" : "";
  return new FormatError(`Every row was skipped. ${formatSkippedRow(firstSkipped)}${advice}`);
}

/** Converts the records of one file to examples, and tracks which columns were used and which rows were changed. */
class ExampleReader {
  private readonly file: string;
  private readonly source: DataSource;
  private readonly options: ReadOptions;
  /** Keyed by a record's column signature, which in JSON may differ between rows. */
  private readonly mappings = new Map<string, ColumnMapping>();
  private readonly shapeCounts = new Map<Shape, number>();
  private readonly columns = new Map<string, string>();
  private readonly unusedNames = new Set<string>();
  /** The rows that were skipped before any column was mapped. */
  private readonly failures: SkippedRow[] = [];
  private readonly settings: ExampleSettings;
  private readonly labels?: LabelReader;

  constructor(file: string, source: DataSource, options: ReadOptions) {
    this.file = file;
    this.source = source;
    this.options = options;
    const { aspects = DEFAULT_ASPECTS, readerVersion = READER_VERSION, signal } = options;
    const keepsLastPrompt = options.need === "prompt" && readerVersion > 1;
    this.settings = { aspects, readerVersion, verbatim: source.verbatim, keepsLastPrompt };
    if (readerVersion > 1) this.labels = new LabelReader(() => readRecords(file, { ...source, signal }));
  }

  async readRow(row: FileRow): Promise<(ExampleRow | SkippedRow)[]> {
    if ("reason" in row) return this.skipRow(row);
    const { file, line, record } = row;
    try {
      const { shape, examples } = await this.extractExamples(record);
      this.shapeCounts.set(shape, (this.shapeCounts.get(shape) ?? 0) + 1);
      return examples.map((example) => ({ file, line, example }));
    } catch (error) {
      // The stack overflowed.
      if (error instanceof RangeError) return this.skipRow({ file, line, reason: "its values are nested too deeply" });
      if (!(error instanceof RowError)) throw error;
      return this.skipRow({ file, line, reason: error.reason });
    }
  }

  finishFile(): void {
    const { file, columns, shapeCounts } = this;
    if (columns.size === 0 && this.failures.length > 0) throw new FormatError(formatSkippedRow(this.failures[0]));
    const mappedParts = new Set(columns.values());
    for (const [part, name] of Object.entries(this.source.columns ?? {})) {
      if (name && mappedParts.size > 0 && !mappedParts.has(part))
        throw new SettingError(`${file}: no row has a column "${name}" (columns.${part})`);
    }
    const reportInfo = (message: string): void =>
      this.options.onProgress?.({ type: "info", message: `${file}: ${message}` });
    const unusedColumns = [...this.unusedNames].filter((name) => !columns.has(name));
    if (unusedColumns.length > 0) reportInfo(`columns not used: ${formatNameList(unusedColumns)}`);
    const restoredCount = shapeCounts.get("writingprompts");
    if (restoredCount)
      reportInfo(`removed WritingPrompts' tags and spacing from ${restoredCount} rows; set verbatim to keep them`);
    const shape = [...shapeCounts].sort((a, b) => b[1] - a[1])[0]?.[0];
    this.options.onFile?.({ file, shape, columns: Object.fromEntries(columns), unusedColumns });
  }

  private async extractExamples(record: Fields): Promise<ReturnType<typeof convertRecord>> {
    const mapping = this.getMapping(record);
    try {
      if (mapping.parts.label.length > 0) await this.labels?.assertTrainable(record, mapping.parts.label);
      return convertRecord(record, mapping, this.settings);
    } catch (error) {
      if (!(error instanceof RowError) || !this.settings.keepsLastPrompt) throw error;
      return { shape: "prompts", examples: [this.recoverPrompt(record, mapping, error)] };
    }
  }

  /** Throws `rowError` if the prompt cannot be read either. */
  private recoverPrompt(record: Fields, mapping: ColumnMapping, rowError: RowError): Example {
    try {
      return extractPrompt(record, mapping, this.settings);
    } catch (error) {
      throw error instanceof RowError ? rowError : error;
    }
  }

  private skipRow(row: SkippedRow): SkippedRow[] {
    if (this.columns.size === 0 && this.failures.push(row) === MAX_INITIAL_FAILURES) this.finishFile();
    return [row];
  }

  private getMapping(record: Fields): ColumnMapping {
    const signature = computeColumnSignature(record);
    const cachedMapping = this.mappings.get(signature);
    if (cachedMapping) return cachedMapping;
    const mapping = inferMapping(record, this.source.columns ?? {}, this.settings.aspects);
    const canSplitAnswer = this.settings.readerVersion > 1 && mapping.hasImplicitPrompt;
    const exchange = canSplitAnswer && findImplicitPrompt(record, getPartValue(record, mapping, "answer"));
    if (mapping.hasImplicitPrompt && !exchange) {
      const names = formatNameList(Object.keys(record));
      throw new RowError(`no prompt among the columns ${names}; name it with columns.instruction`);
    }
    if (this.mappings.size < MAX_CACHED_MAPPINGS) this.mappings.set(signature, mapping);
    for (const [part, paths] of Object.entries(mapping.parts)) {
      for (const path of paths) this.columns.set(path.join("."), part);
    }
    for (const [tag, path] of mapping.aspects) this.columns.set(path.join("."), `plan.${tag}`);
    for (const name of mapping.unused) this.unusedNames.add(name);
    return mapping;
  }
}
