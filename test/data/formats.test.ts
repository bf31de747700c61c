import { readFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import * as fc from "fast-check";
import iconv from "iconv-lite";
import { describe, expect, test } from "vitest";
import { readExamples, streamRecords, streamRows } from "../../src/data/read.ts";
import { expectError } from "../expect-error.ts";
import {
  collectMessages,
  EXAMPLES,
  formatCsv,
  formatJsonl,
  getFixturePath,
  ROWS,
  readAllExamples,
  summarizeRows,
  writeTempFile,
} from "./helpers.ts";

const toCrlf = (text) => text.replaceAll("\n", "\r\n");
const formatPrettyJson = (value) => JSON.stringify(value, null, 2);
const createColumns = (getCells) => Object.fromEntries(Object.keys(ROWS[0]).map((name) => [name, getCells(name)]));
const readAllRecords = async (source) => (await Array.fromAsync(streamRecords(source))).map(({ record }) => record);

describe("the same rows give the same examples", () => {
  test.each<[string, string | object]>([
    ["plain.jsonl", formatJsonl(ROWS)],
    ["windows.JSONL", `\ufeff${toCrlf(formatJsonl(ROWS)).replaceAll("\r\n", "\r\n\r\n")}`],
    ["powershell.jsonl", iconv.encode(toCrlf(formatJsonl(ROWS)), "utf16le", { addBOM: true })],
    ["python.jsonl", formatJsonl(ROWS).replaceAll("}\n", ', "input": NaN},\n')],
    [
      "bare-chats.jsonl",
      formatJsonl(
        ROWS.map((row) =>
          Object.values(row).map((content, i) => ({ role: ["system", "user", "assistant"][i], content })),
        ),
      ),
    ],
    ["list.jsonl", formatPrettyJson(ROWS)],
    ["zipped.ndjson.gz", gzipSync(formatJsonl(ROWS))],
    ["list.json", formatPrettyJson(ROWS)],
    ["minified.json", ROWS],
    ["lines.json", formatJsonl(ROWS)],
    ["one-after-another.json", ROWS.map(formatPrettyJson).join("\n")],
    ["pasted.json", `\`\`\`json\n// drafts\n${formatPrettyJson(ROWS).replaceAll("\n  }", ",\n  }")}\n\`\`\``],
    ["wrapped.json", { version: 1, data: ROWS }],
    ["splits.json", { test: [{ prompt: "held out" }], train: ROWS }],
    ["by-id.json", { ...ROWS }],
    ["lists.json", createColumns((name) => ROWS.map((row) => row[name]))],
    ["pandas.json", createColumns((name) => ({ ...ROWS.map((row) => row[name]) }))],
    ["plain.csv", formatCsv(ROWS)],
    ["bom.csv", `\ufeff${toCrlf(formatCsv(ROWS))}`],
    ["mac.csv", formatCsv(ROWS).replaceAll("\n", "\r")],
    ["semicolons.csv", iconv.encode(toCrlf(formatCsv(ROWS, ";")), "windows-1252")],
    ["declared.csv", `sep=^\n${formatCsv(ROWS, "^")}`],
    ["pipes.csv", formatCsv(ROWS, "|")],
    ["titled.csv", `Story;;\nExported:;today;\n;;\n${formatCsv(ROWS, ";")};;\n\n`],
    ["shouted.csv", formatCsv(ROWS).replace("system,prompt,story", "System Prompt, PROMPT ,Story:")],
    ["pandas.csv", formatCsv(ROWS.map((row, i) => ({ "": `${i}`, ...row })))],
    ["zipped.csv.gz", gzipSync(formatCsv(ROWS))],
    ["plain.tsv", formatCsv(ROWS, "\t")],
    ["no-bom.tsv", iconv.encode(formatCsv(ROWS, "\t"), "utf16le")],
    ["unicode-text.txt", iconv.encode(toCrlf(formatCsv(ROWS, "\t")), "utf16le", { addBOM: true })],
    ["rows.xlsx", readFileSync(getFixturePath("rows.xlsx"))],
    ["rows.xlsx.gz", gzipSync(readFileSync(getFixturePath("rows.xlsx")))],
    ["rows.parquet", readFileSync(getFixturePath("rows.parquet"))],
    ["messages.parquet.gz", gzipSync(readFileSync(getFixturePath("messages.parquet")))],
  ])("%s", async (name, content) => {
    expect(await readAllExamples(writeTempFile(name, content))).toEqual(EXAMPLES);
  });

  test("for arbitrary texts", async () => {
    const pieces = fc.constantFrom("a", " ", ",", ";", "\t", '"', "\n", "\\", "{", "]", "é", "雨", "🌙", "NaN", ",}");
    const text = fc
      .array(pieces, { maxLength: 12 })
      .map((parts) => `x${parts.join("")}x`.slice(parts[0] === '"' ? 1 : 0));
    const rows = fc.array(fc.record({ prompt: text, story: text }, { noNullPrototype: true }), {
      minLength: 1,
      maxLength: 4,
    });
    const property = fc.property(rows, fc.constantFrom(",", ";", "\t"), async (rows, delimiter) => {
      const withTrailingCommas = formatJsonl(rows).replaceAll("}\n", ",}\n");
      const files = {
        "a.csv": toCrlf(formatCsv(rows, delimiter)),
        "a.json": formatPrettyJson(rows),
        "a.jsonl": withTrailingCommas,
      };
      for (const [name, content] of Object.entries(files))
        expect(await readAllRecords(writeTempFile(name, content))).toEqual(rows);
    });
    await fc.assert(property, { seed: 1, numRuns: 40 });
  });

  test("across the chunks of a long file", async () => {
    const rows = Array.from({ length: 900 }, (_, i) => ({
      prompt: `第${i}首`,
      story: '雨\\"\n'.repeat(20 + (i % 50)),
    }));
    const files = { "a.csv": formatCsv(rows), "a.json": formatPrettyJson(rows), "a.jsonl": formatJsonl(rows) };
    for (const [name, text] of Object.entries(files))
      expect(await readAllRecords(writeTempFile(name, toCrlf(text)))).toEqual(rows);
  });
});

describe("encodings", () => {
  test("GB18030 is detected and reported", async () => {
    const file = writeTempFile("a.csv", iconv.encode("提示,回答\n写一首诗,春天来了，花开了。\n", "gb18030"));
    expect(await readAllExamples(file)).toEqual([{ instruction: "写一首诗", answer: "春天来了，花开了。" }]);
    expect(await collectMessages(file)).toContain("read as GB18030");
  });

  test.each(["utf8", "windows-1252"])("a single accent near the end of a %s file", async (encoding) => {
    const text = `${"Write of the town and the people in it\n".repeat(4000)}Write of the café in the town`;
    expect((await readAllExamples(writeTempFile("a.txt", iconv.encode(text, encoding)))).at(-1).instruction).toContain(
      "café",
    );
  });

  test("an explicit encoding takes precedence, and a wrong one corrupts no example", async () => {
    const path = writeTempFile("a.txt", iconv.encode("Rain\nДождь\n", "koi8-r"));
    expect(await summarizeRows({ path, encoding: "koi8-r" })).toContainEqual([2, "Дождь"]);
    expect(await summarizeRows({ path, encoding: "utf-8" })).toContainEqual([2, expect.stringContaining("damaged")]);
    await expectError(readExamples({ path, encoding: "utf-9" }), "ERR_INVALID_SETTING", '"utf-9"');
  });
});

describe("an invalid row is reported with its line, and the other rows are read", () => {
  test("JSONL", async () => {
    const file = writeTempFile(
      "a.jsonl",
      '{"prompt": "A"}\n\n{"prompt": "cut\n42\n{"prompt": " "}\n{"id": 1}\n{"prompt": "B"}',
    );
    expect(await summarizeRows(file)).toEqual([
      [1, "A"],
      [3, expect.stringContaining("not valid JSON")],
      [4, "not a JSON object"],
      [5, "no prompt"],
      [6, expect.stringContaining('no prompt among the columns "id"')],
      [7, "B"],
    ]);
    await expectError(readAllRecords(file), "ERR_INVALID_FORMAT", "a.jsonl:3: not valid JSON");
  });

  test("a JSON list", async () => {
    expect(await summarizeRows(writeTempFile("a.json", '[\n{"prompt":\n "A"},\n{prompt: 1},\n"B"\n]'))).toEqual([
      [2, "A"],
      [4, expect.stringContaining("not valid JSON")],
      [5, "B"],
    ]);
  });

  test("CSV", async () => {
    const text =
      'Title\nprompt,story\nA,"one\ntwo"\n\nB,oh, no\nprompt,story\nC,"open\nD,he said "hi" then\nE, say "hi"\n```';
    expect(await summarizeRows(writeTempFile("a.csv", toCrlf(text)))).toEqual([
      [3, "A"],
      [6, expect.stringContaining("3 cells under a header of 2")],
      [7, "repeats the header"],
      [8, expect.stringContaining("a stray quote joins lines 8 to 9")],
      [10, "E"],
      [11, "the prompt is a Markdown fence"],
    ]);
  });

  test("a sheet", async () => {
    expect(await summarizeRows({ path: getFixturePath("sheets.xlsx"), sheet: "odd" })).toEqual([
      [2, "A year"],
      [3, "the answer is a date, not text"],
    ]);
    expect((await summarizeRows(getFixturePath("rows.xlsx"))).map(([line]) => line)).toEqual([4, 6, 7]);
  });
});

test("one column keeps its commas, quoted or not", async () => {
  const expected = [{ instruction: "Rain, please" }, { instruction: "Snow; then sun" }];
  expect(await readAllExamples(writeTempFile("a.csv", 'prompt\n"Rain, please"\nSnow; then sun\n'))).toEqual(expected);
  expect(await readAllExamples(writeTempFile("a.csv", 'prompt\nRain, please\n"Snow; then sun"\n'))).toEqual(expected);
  expect(await readAllExamples(writeTempFile("a.txt", "Rain, please\n\nSnow; then sun"))).toEqual(expected);
});

test("records keep columns of any name", async () => {
  const rows = [{ Brief: "Rain, wind, snow", Kind: "a", Piece: "Wet" }];
  expect(await readAllRecords(writeTempFile("a.csv", `Drafts\n${formatCsv(rows, ";")}`))).toEqual(rows);
  expect(await readAllRecords(writeTempFile("a.csv", 'draft\n"Rain, wind"\nSnow, sun\n'))).toEqual([
    { draft: "Rain, wind" },
    { draft: "Snow, sun" },
  ]);
  expect((await readAllRecords(getFixturePath("rows.parquet"))).map(({ id }) => id)).toEqual([
    7,
    "1152921504606846977",
    "1152921504606846978",
  ]);
});

test("a large row group is read in slices, each row once", async () => {
  const numbers = (await readAllRecords(getFixturePath("one-group.parquet"))).map(({ prompt }) =>
    Number.parseInt(prompt, 10),
  );
  expect(numbers).toEqual([...Array(200).keys()]);
});

test("ignored sheets, title rows and columns are reported", async () => {
  expect(await collectMessages(getFixturePath("rows.xlsx"))).toMatch(/not "Notes".*"My stories" is not read/s);
  expect(await collectMessages(getFixturePath("rows.parquet"))).toContain('columns not used: "id"');
});

test.each<[string, string | object, string]>([
  ["a.csv", 'prompt,story\nA,b\nB,"never\nC,d\n', "a.csv:3: a quote is never closed"],
  ["a.csv", "prompt,story,Story\nA,b,c\n", 'two columns are named "Story"'],
  ["a.csv", "Rain,Wet\nSnow,Cold\n", 'no prompt among the columns "Rain", "Wet"'],
  ["a.csv", "prompt,story\n", "there are no rows"],
  ["a.csv", readFileSync(getFixturePath("rows.xlsx")), "check the file's extension"],
  ["a.json", '[{"prompt": "A"},\n{"prompt": "B', "a.json:2: not valid JSON (the file ends within the row"],
  ["a.json", '[{"prompt": "A"},', "the file ends before the list does"],
  ["a.json", { poems: ROWS, tales: ROWS }, 'set split to one of "poems", "tales"'],
  ["a.jsonl", "", "there are no rows"],
  ["a.jsonl.gz", gzipSync(formatJsonl(ROWS)).subarray(0, 60), "unexpected end of file"],
  ["a.parquet", "version https://git-lfs.github.com/spec/v1", "cannot be read as parquet"],
  ["a.xlsx", "prompt,story", "not a readable workbook"],
  ["a.xlsx", readFileSync(getFixturePath("sheets.xlsx")), 'set sheet to one of "Stories", "Odd"'],
])("a malformed %s is rejected with the cause (%#)", async (name, content, message) => {
  await expectError(readExamples(writeTempFile(name, content)), "ERR_INVALID_FORMAT", name, message);
});

test("an unknown extension is rejected", async () => {
  await expectError(readExamples(writeTempFile("a.docx", "text")), "ERR_UNSUPPORTED", "a.docx", "format");
});

test("format, delimiter and sheet can be given", async () => {
  expect(
    await readAllExamples({ path: writeTempFile("a.dat", formatCsv(ROWS, "~")), format: "csv", delimiter: "~" }),
  ).toEqual(EXAMPLES);
  expect(await readAllExamples({ path: getFixturePath("sheets.xlsx"), sheet: 1 })).toEqual(EXAMPLES);
  await expectError(
    readExamples({ path: getFixturePath("sheets.xlsx"), sheet: 3 }),
    "ERR_INVALID_SETTING",
    'sheet "3"',
  );
  await expect(readExamples({ path: getFixturePath("sheets.xlsx"), shet: 1 })).rejects.toThrow("shet");
});

test("a file in the wrong format is rejected before it is read to the end", async () => {
  const rows = streamRows(writeTempFile("a.jsonl", `${"text\n".repeat(1000)}{"prompt": "A"}`));
  await expectError(Array.fromAsync(rows), "ERR_INVALID_FORMAT", "a.jsonl:1: not valid JSON");
});

test.each(["a.csv", "a.jsonl"])("aborting %s rejects with the signal's reason", async (name) => {
  const rows = Array(9000).fill(ROWS[0]);
  const controller = new AbortController();
  const stream = streamRows(writeTempFile(name, name === "a.csv" ? formatCsv(rows) : formatJsonl(rows)), {
    signal: controller.signal,
  });
  await stream.next();
  controller.abort("stop");
  await expect(Array.fromAsync(stream)).rejects.toBe("stop");
});
