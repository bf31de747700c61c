// Header detection and row parsing, shared by CSV files and spreadsheets.
import { FormatError } from "../../util/errors.ts";
import { findMax } from "../../util/numbers.ts";
import { createKnownColumnMatcher, normalizeColumnName } from "../records/columns.ts";
import { type FileOptions, type FileRow, formatNameList, isNonEmpty, REPEATED_HEADER } from "../records/rows.ts";

export type Cells = readonly unknown[];

/** The number of leading rows that are searched for the header. */
export const MAX_HEADER_ROWS = 100;
const MAX_NAME_CHARACTERS = 80;

export interface Header {
  index: number;
  /** The number of named columns. */
  width: number;
  /** Whether some name is that of a prompt or answer column. */
  hasKnownColumn: boolean;
}

/** Returns the first row with known column names, or else the first that is about as wide as the table. */
export function findHeader(rows: readonly Cells[], { columns }: FileOptions): Header | undefined {
  const isKnown = createKnownColumnMatcher(columns);
  const candidates = rows.slice(0, MAX_HEADER_ROWS).map((cells, index) => {
    const names = cells.filter(isNonEmpty).map(String);
    const areNamesShort = names.every((name) => name.length <= MAX_NAME_CHARACTERS);
    return { index, width: names.length, hasKnownColumn: areNamesShort && names.some(isKnown) };
  });
  // pandas gives its index column no name.
  const minWidth = findMax(candidates.map(({ width }) => width)) - 1;
  return (
    candidates.find(({ hasKnownColumn, width }) => hasKnownColumn && width > 1) ??
    candidates.find(({ hasKnownColumn }) => hasKnownColumn) ??
    candidates.find(({ width }) => width >= Math.max(minWidth, 2)) ??
    candidates.find(({ width }) => width > 0)
  );
}

/** Returns a stateful function that converts cells to a record. It must be called on every row, from the first. */
export function createRowParser(
  file: string,
  header: Header,
  options: FileOptions,
): (cells: Cells, line: number) => FileRow | undefined {
  const titleCells: string[] = [];
  let index = -1;
  let names: string[] = [];
  let headerCells: Cells = [];
  return (cells, line) => {
    if (++index < header.index) titleCells.push(...cells.filter(isNonEmpty).map(String));
    if (index === header.index) {
      names = parseColumnNames(cells, `${file}:${line}`, options);
      headerCells = cells;
      const message = `${file}: the header is on line ${line}; above it, ${formatNameList(titleCells)} is not read`;
      if (titleCells.length > 0) options.onProgress?.({ type: "info", message });
    }
    const width = cells.findLastIndex(isNonEmpty) + 1;
    if (index <= header.index || width === 0) return undefined;
    if (width > names.length) {
      return { file, line, reason: `${width} cells under a header of ${names.length}; does a text lack its quotes?` };
    }
    if (headerCells.every((cell, i) => cell === cells[i])) return { file, line, reason: REPEATED_HEADER };
    return { file, line, record: Object.fromEntries(names.map((name, i) => [name, cells[i] ?? ""])) };
  };
}

function parseColumnNames(cells: Cells, location: string, { columns }: FileOptions): string[] {
  const isKnown = createKnownColumnMatcher(columns);
  const seenNames = new Set<string>();
  return cells.map((cell, index) => {
    const name = isNonEmpty(cell) ? String(cell).trim() : `column ${index + 1}`;
    const isDuplicate = seenNames.has(normalizeColumnName(name));
    if (isDuplicate && isKnown(name)) throw new FormatError(`${location}: two columns are named "${name}"; rename one`);
    seenNames.add(normalizeColumnName(name));
    return isDuplicate ? `${name} (column ${index + 1})` : name;
  });
}
