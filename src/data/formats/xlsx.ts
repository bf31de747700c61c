import readWorkbook, { type Sheet } from "read-excel-file/node";
import { FormatError, getErrorMessage, SettingError } from "../../util/errors.ts";
import { type FileOptions, type FileRow, formatNameList } from "../records/rows.ts";
import { readFileWithLimit } from "./bytes.ts";
import { createRowParser, findHeader, type Header } from "./table.ts";
import type { Watchdog } from "./watchdog.ts";

const MAX_MEGABYTES = 100;

export async function* readXlsx(file: string, options: FileOptions, watchdog: Watchdog): AsyncGenerator<FileRow> {
  const bytes = await readFileWithLimit(file, MAX_MEGABYTES, "save it as CSV", options);
  watchdog.setLimits({ inputBytes: bytes.length, cpuSeconds: 10 + (5 * bytes.length) / 1e6 });
  const sheets = await readWorkbook(bytes, { trim: false }).catch((cause) => {
    const advice = "save it again as .xlsx or CSV, without a password";
    throw new FormatError(`${file}: not a readable workbook (${getErrorMessage(cause)}); ${advice}`, { cause });
  });
  const table = chooseTable(file, sheets, options);
  if (!table) return;
  const parseRow = createRowParser(file, table.header, options);
  for (const [index, cells] of table.data.entries()) {
    const row = parseRow(cells, index + 1);
    if (row) yield row;
  }
}

/** Returns the sheet that `options.sheet` names, or else the only sheet that contains a table. */
function chooseTable(file: string, sheets: Sheet[], options: FileOptions): (Sheet & { header: Header }) | undefined {
  const formatSheetNames = (subset: Sheet[]): string => formatNameList(subset.map(({ sheet }) => sheet));
  const tables = sheets.flatMap((sheet) => {
    const header = findHeader(sheet.data, options);
    return header ? { ...sheet, header } : [];
  });
  if (options.sheet !== undefined) {
    const requestedName = String(options.sheet).toLowerCase();
    const selectedSheet =
      sheets.find(({ sheet }) => sheet.toLowerCase() === requestedName) ?? sheets[Number(requestedName) - 1];
    if (!selectedSheet)
      throw new SettingError(`${file}: no sheet "${options.sheet}"; it has ${formatSheetNames(sheets)}`);
    return tables.find(({ sheet }) => sheet === selectedSheet.sheet);
  }
  const knownTables = tables.filter(({ header }) => header.hasKnownColumn);
  const candidates = knownTables.length > 0 ? knownTables : tables;
  if (candidates.length > 1)
    throw new FormatError(`${file}: several sheets contain rows; set sheet to one of ${formatSheetNames(candidates)}`);
  if (tables.length > 1) {
    const otherTables = tables.filter((table) => table !== candidates[0]);
    options.onProgress?.({
      type: "info",
      message: `${file}: read the sheet ${formatSheetNames(candidates)}, not ${formatSheetNames(otherTables)}`,
    });
  }
  return candidates[0];
}
