import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { describe, expect, test } from "vitest";
import { inspectData } from "../../src/data/inspect.ts";
import { readExamples } from "../../src/data/read.ts";
import { formatCsv, formatJsonl, getFixturePath, ROWS, writeTempFile } from "../data/helpers.ts";
import { expectError } from "../expect-error.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { expectResultOrInputError } from "./damage.ts";

const CHAT = [
  { role: "user", content: [{ type: "text", text: "Hi" }] },
  { role: "assistant", content: "<think><goal>G</goal>R</think>A", weight: 1 },
];
const FILES = {
  "chats.jsonl": formatJsonl([{ messages: CHAT }, { prompt: "Hi", plan: { goal: "G" }, history: [["a", "b"]] }]),
  "columns.json": { prompt: ["a", "b"], story: { 0: "c", 1: "d" } },
  "rows.csv": formatCsv(ROWS),
  "rows.jsonl.gz": gzipSync(formatJsonl(ROWS)),
};

test.each(Object.keys(FILES))("a damaged %s yields rows, or an error that names it", (name) => {
  const directory = createTestDirectory({ [name]: FILES[name] });
  return expectResultOrInputError(directory, name, 25, () => inspectData({ source: join(directory, name) }));
});

test("a row that is nested too deeply to compare is skipped", async () => {
  const deep = "[".repeat(100_000) + "]".repeat(100_000);
  const directory = createTestDirectory({ "a.jsonl": `{"prompt": "Hi"}\n{"prompt": ${deep}, "question": ${deep}}` });
  expect((await inspectData({ source: directory })).skipped).toMatchObject([
    { line: 2, reason: "its values are nested too deeply" },
  ]);
});

test("a data set with a damaged card yields rows, or an error that names it", () => {
  const card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: '[a-z]*.csv'\n---\n";
  const directory = createTestDirectory({ "README.md": card, "rows.csv": formatCsv(ROWS) });
  return expectResultOrInputError(directory, "README.md", 25, () => inspectData({ source: directory }));
});

describe("Parquet and xlsx", () => {
  /** A data page header of zeros, on which hyparquet loops forever. */
  function writeLoopingParquet() {
    return writeTempFile("a.parquet", readFileSync(getFixturePath("rows.parquet")).fill(0, 895, 911));
  }

  test.each(["rows.xlsx", "rows.parquet", "messages.parquet"])(
    "a damaged %s yields rows, or an error that names it",
    (name) => {
      const directory = createTestDirectory({ [name]: readFileSync(getFixturePath(name)) });
      return expectResultOrInputError(directory, name, 10, () => inspectData({ source: join(directory, name) }));
    },
  );

  test("a decoder that loops reaches the CPU time limit", async () => {
    await expectError(readExamples(writeLoopingParquet()), "ERR_LIMIT_EXCEEDED", "a.parquet", "3 s of CPU time");
  });

  test.each([
    ["fog 1", "prompt"],
    ["Hill 3", "story"],
    ["Hill 5", "story"],
  ])("a changed letter in %j fails the page's checksum", async (text, column) => {
    expect((await readExamples(getFixturePath("checksums.parquet"))).rows).toHaveLength(6);
    const bytes = readFileSync(getFixturePath("checksums.parquet"));
    bytes[bytes.indexOf(text)]++;
    await expectError(readExamples(writeTempFile("a.parquet", bytes)), "ERR_INVALID_FORMAT", `"${column}"`, "checksum");
  });

  test("a distant cell reaches a limit", async () => {
    await expectError(readExamples(getFixturePath("distant-cell.xlsx")), "ERR_LIMIT_EXCEEDED", "far outside its table");
  });

  test("a small file may not expand without limit", async () => {
    await expectError(readExamples(getFixturePath("repeated.parquet")), "ERR_LIMIT_EXCEEDED", /25\d million/);
  });

  test("an abort interrupts a decoder that loops", async () => {
    const signal = AbortSignal.timeout(1000);
    await expect(readExamples(writeLoopingParquet(), { signal })).rejects.toHaveProperty("name", "TimeoutError");
  });

  test("a process that abandons its reader exits", () => {
    const script = `
      const { streamRows } = await import(${JSON.stringify(import.meta.resolve("../../src/data/read.ts"))});
      console.log((await streamRows(process.argv[1]).next()).value.line);`;
    const args = ["--input-type=module", "--eval", script, getFixturePath("one-group.parquet")];
    expect(execFileSync(process.execPath, args, { encoding: "utf8", timeout: 60_000 })).toBe("1\n");
  });
});
