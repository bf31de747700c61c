import type { Example } from "../../method/prompt.ts";
import type { JobOptions } from "../../util/progress.ts";
import type { DataSource } from "./source.ts";

export interface SourceLocation {
  file: string;
  /** 1-based: the line on which the row starts, its row in a sheet, or its position in a file without lines. */
  line: number;
}

export type Fields = Record<string, unknown>;
export type RecordRow = SourceLocation & { record: Fields };
export type ExampleRow = SourceLocation & { example: Example };
export type SkippedRow = SourceLocation & { reason: string };
export type FileRow = RecordRow | SkippedRow;

export type FileOptions = Omit<DataSource, "path"> & JobOptions;

/** Implemented by each file format. Empty rows are omitted; an unreadable row is yielded as a `SkippedRow`. */
export type FileReader = (file: string, options: FileOptions) => AsyncIterable<FileRow>;

/** The reasons for skipping a row that is known to contain no prompt. */
export const NO_PROMPT = "no prompt";
export const REPEATED_HEADER = "repeats the header";

/** Thrown to skip the current row. It does not extend Error, because capturing a stack trace per row is slow. */
export class RowError {
  readonly reason: string;

  constructor(reason: string) {
    this.reason = reason;
  }
}

export function isRecord(value: unknown): value is Fields {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** False for undefined, null, NaN, a blank string and an empty array. */
export function isNonEmpty(value: unknown): boolean {
  if (typeof value === "string") return /\S/.test(value);
  if (Array.isArray(value)) return value.length > 0;
  return value !== undefined && value !== null && !Number.isNaN(value);
}

export function formatSkippedRow({ file, line, reason }: SkippedRow): string {
  return `${file}:${line}: ${reason}`;
}

/** Formats the first 12 names for a message, quoted and truncated. */
export function formatNameList(names: readonly string[]): string {
  const quotedNames = names
    .slice(0, 12)
    .map((name) => JSON.stringify(name.length > 80 ? `${name.slice(0, 80)}…` : name));
  return (
    quotedNames.join(", ") + (names.length > quotedNames.length ? ` and ${names.length - quotedNames.length} more` : "")
  );
}
