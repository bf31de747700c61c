import { relative } from "node:path";

/** Keeps newlines and tabs. Prevents text from a model or a file from injecting terminal escape sequences. */
export function stripControlCharacters(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]/gu, "");
}

/** Left-aligns the first column and right-aligns the others. */
export function formatTable(rows: readonly (readonly string[])[]): string {
  const widths = rows[0].map((_, column) => Math.max(...rows.map((row) => row[column]?.length ?? 0)));
  const formatRow = (row: readonly string[]): string =>
    row.map((cell, column) => (column === 0 ? cell.padEnd(widths[0]) : cell.padStart(widths[column]))).join("   ");
  return rows.map((row) => formatRow(row).trimEnd()).join("\n");
}

/** Indents every line but the first. */
export function indentContinuation(text: string, indent: string): string {
  return text.replaceAll("\n", `\n${indent}`);
}

/** Breaks lines at spaces. Text without spaces, such as Chinese, counts as two columns per character. */
export function wrapText(text: string, width: number): string[] {
  const halfWidth = Math.max(1, width >> 1);
  const linePattern = new RegExp(`[^\\u2e80-\\uffef]{1,${2 * halfWidth}}(?: |$)|.{1,${halfWidth}}`, "gu");
  return (text.replace(/\s+/g, " ").match(linePattern) ?? []).map((line) => line.trim());
}

/** Returns `path` unchanged if it is outside the working directory. */
export function formatRelativePath(path: string): string {
  const relativePath = relative(".", path);
  return relativePath.startsWith("..") ? path : relativePath || ".";
}

export function formatDuration(seconds: number): string {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function formatBytes(byteCount: number): string {
  return byteCount < 1e9 ? `${Math.round(byteCount / 1e6)} MB` : `${(byteCount / 1e9).toFixed(2)} GB`;
}
