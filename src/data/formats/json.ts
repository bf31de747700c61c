// JSON and JSONL share one reader, because either extension is used for either format.
import { FormatError, getErrorMessage } from "../../util/errors.ts";
import { createPromptColumnMatcher } from "../records/columns.ts";
import {
  type Fields,
  type FileOptions,
  type FileRow,
  formatNameList,
  isRecord,
  type SourceLocation,
} from "../records/rows.ts";
import { checkRowSize, openText, streamLines, type TextStream } from "./text.ts";

/** A line with a complete row, followed by a line that starts another. */
const JSONL_START = /^\s*(\{[^\n]*\}[ \t]*\n\s*\{|\[[^\n]*\][ \t]*\n\s*\[)/;
/** An array, or a multi-line object. */
const DOCUMENT_START = /^\s*(\[\s*[{"\]]|\{[ \t]*\n)/;

export async function* readJson(file: string, options: FileOptions): AsyncGenerator<FileRow> {
  const text = await openText(file, options);
  if (!JSONL_START.test(text.head) && (options.format === "json" || DOCUMENT_START.test(text.head))) {
    return yield* readDocument(file, text, options);
  }
  for await (const { line, text: json } of streamLines(file, text)) {
    // Files joined with `cat` keep their byte-order marks, which `trim` removes.
    const trimmed = json.trim();
    if (trimmed) yield parseRow(trimmed, { file, line });
  }
}

/** Matches a string literal, which is kept, or a tolerated error: a trailing comma, or Python's NaN and Infinity. */
const STRING_OR_SYNTAX_ERROR = /"[^"\\]*(?:\\.[^"\\]*)*"?|,(?=\s*(?:[}\]]|$))|NaN|-?Infinity/g;

function parseLenient(json: string): unknown {
  try {
    return JSON.parse(json);
  } catch {
    return JSON.parse(
      json.replace(STRING_OR_SYNTAX_ERROR, (match) => (match[0] === '"' ? match : match === "," ? " " : "null")),
    );
  }
}

function parseRow(json: string, location: SourceLocation): FileRow {
  try {
    return toRecordRow(parseLenient(json), location);
  } catch (error) {
    return { ...location, reason: `not valid JSON (${getErrorMessage(error)})` };
  }
}

function toRecordRow(value: unknown, { file, line }: SourceLocation): FileRow {
  if (isRecord(value)) return { file, line, record: value };
  if (typeof value === "string") return { file, line, record: { prompt: value } };
  if (Array.isArray(value) && value.every(isRecord)) return { file, line, record: { messages: value } };
  return { file, line, reason: "not a JSON object" };
}

async function* readDocument(file: string, text: TextStream, options: FileOptions): AsyncGenerator<FileRow> {
  // Buffer the first row: a file's only top-level value may be a wrapper object around the rows.
  let firstRow: FileRow | undefined;
  let rowCount = 0;
  for await (const { line, json } of streamJsonValues(file, text)) {
    const row = parseRow(json, { file, line: Math.max(line, ++rowCount) });
    if (rowCount === 2 && firstRow) yield firstRow;
    if (rowCount === 1) firstRow = row;
    else yield row;
  }
  if (rowCount !== 1 || !firstRow) return;
  const rows = "record" in firstRow && !/^[^{]*\[/.test(text.head) && unwrapRows(firstRow.record, file, options);
  if (rows) for (const [index, value] of rows.entries()) yield toRecordRow(value, { file, line: index + 1 });
  else yield firstRow;
}

/** The rows of `{"data": [rows]}`, `{id: row}`, or `{column: values}` as pandas and datasets write it. */
function unwrapRows(document: Fields, file: string, options: FileOptions): unknown[] | undefined {
  const isPrompt = createPromptColumnMatcher(options.columns);
  const entries = Object.entries(document);
  const prompts = entries.find(([name]) => isPrompt(name))?.[1];
  if (prompts !== undefined) {
    const isColumn = Array.isArray(prompts) ? typeof prompts[0] === "string" : isRecord(prompts) && "0" in prompts;
    if (!isColumn) return undefined;
    const getCell = (values: unknown, key: string): unknown =>
      typeof values === "object" ? Object(values)[key] : values;
    const getRow = (key: string): Fields =>
      Object.fromEntries(entries.map(([name, values]) => [name, getCell(values, key)]));
    return Object.keys(prompts as object).map(getRow);
  }
  if (entries.every(([, value]) => isRecord(value))) return Object.values(document);
  const listNames = entries.flatMap(([name, value]) => (Array.isArray(value) && isRecord(value[0]) ? name : []));
  if (listNames.length <= 1) return document[listNames[0]] as unknown[] | undefined;
  const name = options.split ?? "train";
  if (listNames.includes(name)) return document[name] as unknown[];
  throw new FormatError(
    `${file}: several keys contain lists of rows; set split to one of ${formatNameList(listNames)}`,
  );
}

/** Streams the source text of each item of a top-level array, or of each top-level value if there is no array. */
async function* streamJsonValues(file: string, { chunks }: TextStream): AsyncGenerator<{ line: number; json: string }> {
  let line = 1;
  let startLine = 1;
  let depth = 0;
  let json = "";
  let inArray = false;
  let inString = false;
  let isEscaped = false;
  let inComment = false;
  const createSyntaxError = (errorLine: number, reason: string): Error =>
    new FormatError(`${file}:${errorLine}: not valid JSON (${reason})`);
  for await (const chunk of chunks) {
    let start = 0;
    for (let i = 0; i < chunk.length; i++) {
      const character = chunk[i];
      if (character === "\n") {
        if (inString)
          throw createSyntaxError(line, "a string is not closed, or a line break within it is not escaped as \\n");
        line++;
        inComment = false;
      } else if (inString) {
        inString = isEscaped || character !== '"';
        isEscaped = !isEscaped && character === "\\";
        if (!inString && depth === 0) yield { line: startLine, json: json + chunk.slice(start, i + 1) };
      } else if (depth > 0) {
        if (character === '"') inString = true;
        else if (character === "{" || character === "[") depth++;
        else if ((character === "}" || character === "]") && --depth === 0) {
          yield { line: startLine, json: json + chunk.slice(start, i + 1) };
        }
      } else if (inComment || character === "`" || character === "/") {
        // A Markdown fence or a comment, between rows.
        inComment = true;
      } else if (character === (inArray ? "]" : "[")) inArray = !inArray;
      else if ('{["'.includes(character)) {
        start = i;
        startLine = line;
        json = "";
        inString = character === '"';
        depth = inString ? 0 : 1;
      } else if (!/[\s,]/.test(character))
        throw createSyntaxError(line, `a row cannot start with ${JSON.stringify(character)}`);
    }
    if (depth > 0 || inString) json += chunk.slice(start);
    checkRowSize(json, file, startLine);
  }
  if (depth > 0 || inString) throw createSyntaxError(startLine, "the file ends within the row that starts here");
  if (inArray) throw createSyntaxError(line, "the file ends before the list does");
}
