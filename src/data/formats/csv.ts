import { pipeline } from "node:stream";
import { CsvError, type Options, parse } from "csv-parse";
import { parse as parseAll } from "csv-parse/sync";
import { FormatError, LimitError } from "../../util/errors.ts";
import { type FileOptions, type FileRow, isNonEmpty } from "../records/rows.ts";
import { createRowParser, findHeader, type Header, MAX_HEADER_ROWS } from "./table.ts";
import { MAX_ROW_CHARACTERS, openText, type TextStream } from "./text.ts";

/** The parser accepts ragged rows and stray quotes, because each row is validated against the header afterwards. */
const PARSER_OPTIONS: Options = { record_delimiter: "\n", relax_column_count: true, relax_quotes: true, ltrim: true };

interface Dialect {
  delimiter: string;
  header: Header;
  /** The fraction of rows that have as many cells as the header. */
  consistency: number;
}

export async function* readCsv(file: string, options: FileOptions): AsyncGenerator<FileRow> {
  const text = await openText(file, options);
  const declaredDelimiter = options.delimiter?.replace("\\t", "\t") ?? text.head.match(/^"?sep=(.)"?\n/i)?.[1];
  const defaultDelimiters = options.format === "tsv" ? "\t,;|" : ",;\t|";
  const dialect = findDialect(text.head, declaredDelimiter ? [declaredDelimiter] : [...defaultDelimiters], options);
  if (dialect) yield* readTable(file, text, dialect, options);
  else if (isNonEmpty(text.head)) throw new FormatError(`${file}: no header in the first ${MAX_HEADER_ROWS} rows`);
}

/** Ranks `delimiters` by the header that each yields. Character counts would not work: prose is full of commas. */
export function findDialect(head: string, delimiters: readonly string[], options: FileOptions): Dialect | undefined {
  const dialects = delimiters.flatMap((delimiter) => {
    // The head may end within a row.
    const rows = parseAll(head, { ...PARSER_OPTIONS, delimiter, to: MAX_HEADER_ROWS, skip_records_with_error: true });
    const header = findHeader(rows, options);
    if (!header) return [];
    const nonEmptyRows = rows.filter((cells) => cells.some(isNonEmpty));
    const { length } = rows[header.index];
    // With the wrong delimiter, the first cell retains its quotes.
    const isConsistent = (cells: string[]): boolean => cells.length === length && !/^".*"[,;\t|]/s.test(cells[0]);
    return { delimiter, header, consistency: nonEmptyRows.filter(isConsistent).length / nonEmptyRows.length };
  });
  // A delimiter that never occurs is consistent with every row, so one that yields several columns ranks higher.
  const scoreDialect = ({ header: { hasKnownColumn, width }, consistency }: Dialect): number =>
    (hasKnownColumn ? 4 : 0) + (width > 1 && (hasKnownColumn || consistency > 0.6) ? 2 : 0) + consistency;
  return dialects.sort((a, b) => scoreDialect(b) - scoreDialect(a))[0];
}

export async function* readTable(
  file: string,
  { chunks }: TextStream,
  { delimiter, header }: Dialect,
  options: FileOptions,
): AsyncGenerator<FileRow> {
  const parseRow = createRowParser(file, header, options);
  let nextLine = 1;
  function onRecord({ record: cells, raw }: { record: string[]; raw: string }): FileRow | undefined {
    const line = nextLine;
    for (let offset = raw.indexOf("\n"); offset >= 0; offset = raw.indexOf("\n", offset + 1)) nextLine++;
    const row = parseRow(cells, line);
    if (!row || !cells.some((cell) => hasStrayQuote(cell, raw))) return row;
    const lastLine = raw.endsWith("\n") ? nextLine - 1 : nextLine;
    const reason = `a stray quote joins lines ${line} to ${lastLine}; within a quoted cell, write " as ""`;
    return { file, line, reason };
  }
  const parserOptions = { ...PARSER_OPTIONS, delimiter, max_record_size: MAX_ROW_CHARACTERS };
  // csv-parse's types omit that `raw` changes the argument of `on_record`.
  const parser = parse({ ...parserOptions, raw: true, on_record: onRecord as never });
  try {
    yield* pipeline(chunks, parser, () => {});
  } catch (cause) {
    if (!(cause instanceof CsvError)) throw cause;
    const reason = cause.code === "CSV_QUOTE_NOT_CLOSED" ? "a quote is never closed" : cause.message;
    const ErrorClass = cause.code === "CSV_MAX_RECORD_SIZE" ? LimitError : FormatError;
    throw new ErrorClass(`${file}:${nextLine}: ${reason}`, { cause });
  }
}

/** Whether a multi-line cell is incorrectly quoted, and so may include subsequent rows. */
function hasStrayQuote(cell: string, raw: string): boolean {
  return cell.startsWith('"') && cell.includes("\n") && !raw.includes(`"${cell.replaceAll('"', '""')}"`);
}
