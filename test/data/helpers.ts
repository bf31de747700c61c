import { readFileSync } from "node:fs";
import { join } from "node:path";
import { readExamples, streamRows } from "../../src/data/read.ts";
import { createTestDirectory } from "../model/scratch.ts";

export const getFixturePath = (name: string) => join(import.meta.dirname, "fixtures", name);

export const ROWS = JSON.parse(readFileSync(getFixturePath("rows.json"), "utf8"));
export const EXAMPLES = ROWS.map(({ system, prompt, story }) => ({ system, instruction: prompt, answer: story }));

export const writeTempFile = (name: string, content: string | object) =>
  join(createTestDirectory({ [name]: content }), name);
export const formatJsonl = (rows: unknown[]) => rows.map((row) => `${JSON.stringify(row)}\n`).join("");

/** Quotes a cell only if necessary, as Excel does. */
export function formatCsv(rows: object[], delimiter = ",") {
  const formatCell = (text) =>
    text.includes(delimiter) || /["\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  const table = [Object.keys(rows[0]), ...rows.map(Object.values)];
  return table.map((cells) => `${cells.map(formatCell).join(delimiter)}\n`).join("");
}

export async function readAllExamples(source, options = {}) {
  const { rows, skipped } = await readExamples(source, options);
  if (skipped.length > 0) throw new Error(`Skipped ${JSON.stringify(skipped)}`);
  return rows.map(({ example }) => example);
}

/** Each row's line, with its instruction or the reason why it was skipped. */
export async function summarizeRows(source) {
  return (await Array.fromAsync(streamRows(source))).map((row) => [row.line, row.reason ?? row.example.instruction]);
}

export async function collectMessages(source) {
  const messages: string[] = [];
  await readExamples(source, { onProgress: (event) => event.message && messages.push(event.message) });
  return messages.join("\n");
}
