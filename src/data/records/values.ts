// Converts cell values to text.
import { isNonEmpty, isRecord, RowError } from "./rows.ts";

/** The error values that Excel stores for a text that starts with "=" or "-". */
const FORMULA_ERROR = /^#(NAME\?|N\/A|VALUE!|REF!|DIV\/0!|NUM!|NULL!|SPILL!|ERROR!)$/;

export function normalizeNewlines(text: string): string {
  return text.includes("\r") ? text.replace(/\r\n?/g, "\n") : text;
}

/** Returns trimmed text with normalized line endings, or "" for an empty value. `fieldName` is used in errors. */
export function parseTextValue(value: unknown, fieldName: string): string {
  if (!isNonEmpty(value)) return "";
  if (typeof value === "number" || typeof value === "bigint") return `${value}`;
  if (typeof value !== "string") throw new RowError(`the ${fieldName} is ${describeType(value)}, not text`);
  const text = normalizeNewlines(value).trim();
  if (text.includes("\ufffd") || text.includes("\0")) {
    throw new RowError(`the ${fieldName} has damaged characters (\ufffd or NUL); is the encoding right?`);
  }
  if (/^```\w*$/.test(text)) throw new RowError(`the ${fieldName} is a Markdown fence`);
  if (FORMULA_ERROR.test(text)) throw new RowError(`the ${fieldName} is the spreadsheet error ${text}`);
  return text;
}

function describeType(value: unknown): string {
  if (value instanceof Date) return "a date";
  if (Array.isArray(value)) return "a list";
  return isRecord(value) ? "an object" : `${value}`;
}

/** Parses a string as JSON, which is how a table stores a chat or a plan in one cell. */
export function parseJsonValue(value: unknown, fieldName: string): unknown {
  if (typeof value !== "string") return value;
  try {
    return JSON.parse(value);
  } catch {
    const advice = /^\s*[[{]+\s*'/.test(value) ? "; it is in Python's notation, so write it with json.dumps" : "";
    throw new RowError(`the ${fieldName} is not valid JSON${advice}`);
  }
}
