import { join } from "node:path";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { inspectData } from "../../src/data/inspect.ts";
import { readExamples } from "../../src/data/read.ts";
import { restoreSpacing } from "../../src/data/records/writing-prompts.ts";
import { expectError } from "../expect-error.ts";
import { createTestDirectory } from "../model/scratch.ts";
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

const readRow = (row, source = {}, options = {}) =>
  readAllExamples({ path: writeTempFile("a.jsonl", formatJsonl([row])), ...source }, options);
const [system, user, assistant] = ["system", "user", "assistant"].map((role) => (content, fields = {}) => ({
  role,
  content,
  ...fields,
}));
const PLAN = { goal: "G", info: "I", struct: "S", lang: "L", pres: "P" };

describe("a chat with a system turn is the same example", () => {
  const { system: systemPrompt, prompt, story } = ROWS[0];
  const messages = [system(systemPrompt), user(prompt), assistant(story)];
  const shareGpt = [
    { from: "human", value: prompt },
    { from: "gpt", value: story },
  ];
  test.each([
    ["messages", { messages }],
    [
      "messages",
      {
        Messages: messages.map(({ role, content }) => ({
          Role: role.toUpperCase(),
          Content: [{ type: "text", text: content }],
        })),
      },
    ],
    ["messages", { prompt, messages, answer: "a reference", text: "<s>templated" }],
    ["sharegpt", { system: systemPrompt, conversations: shareGpt }],
    ["sharegpt", { system: systemPrompt, conversations: shareGpt.slice(0, 1), chosen: shareGpt[1] }],
    ["alpaca", { system: systemPrompt, instruction: prompt, input: "", output: story, text: "### Instruction" }],
    ["alpaca", { system: systemPrompt, input: prompt, output: story }],
    ["prompt-completion", { prompt: messages.slice(0, 2), completion: messages.slice(2) }],
    ["prompt-completion", { prompt, chosen: messages }],
    ["prompt-completion", { system: systemPrompt, question: prompt, response: story, solution: null }],
  ])("as %s (%#)", async (shape, row) => {
    expect(await readRow(row)).toEqual([EXAMPLES[0]]);
    expect((await inspectData({ source: writeTempFile("a.jsonl", formatJsonl([row])) })).shape).toBe(shape);
  });

  test("as Parquet, and as CSV with a byte-order mark", async () => {
    expect((await readAllExamples(getFixturePath("messages.parquet")))[0]).toEqual(EXAMPLES[0]);
    expect(
      await readAllExamples(writeTempFile("a.csv", `\ufeff${formatCsv([{ messages: JSON.stringify(messages) }])}`)),
    ).toEqual([EXAMPLES[0]]);
  });
});

describe("several turns", () => {
  const history = [user("A"), assistant("a")];

  test("each answer is an example, and history has no reasoning", async () => {
    const messages = [
      user("A"),
      assistant("<think>r</think>a"),
      user("B"),
      assistant("b", { reasoning_content: "s" }),
      user("C"),
    ];
    expect(await readRow({ messages })).toEqual([
      { instruction: "A", reasoning: "r", answer: "a" },
      { instruction: "B", history, reasoning: "s", answer: "b" },
      { instruction: "C", history: [...history, user("B"), assistant("b")] },
    ]);
  });

  test("Alpaca's history is trained; ours, and a turn of weight 0, is not", async () => {
    const last = { instruction: "B", history, answer: "b" };
    expect(await readRow({ instruction: "B", output: "b", history: [["A", "a"]] })).toEqual([
      { instruction: "A", answer: "a" },
      last,
    ]);
    expect(await readRow(last)).toEqual([last]);
    expect(await readRow({ messages: [user("A"), assistant("a", { weight: 0 }), user("B"), assistant("b")] })).toEqual([
      last,
    ]);
  });
});

describe("plans and reasoning", () => {
  const example = { instruction: "Q", plan: PLAN, reasoning: "R", answer: "A" };
  const tagged =
    "<goal>Goal and audience: G</goal>\n<info>信息与视角：I</info><struct>S</struct><lang>L</lang><pres>P</pres>";
  const text = `<think>\nA fixed sentence.\n${tagged}\nR\n</think>\nA`;

  test.each([
    example,
    { ...example, plan: JSON.stringify({ ...PLAN, goal: "Goal and audience: G" }) },
    { ...example, plan: tagged },
    { instruction: "Q", ...PLAN, reasoning: "R", answer: "A" },
    { instruction: "Q", output: text },
    { prompt: [user("Q")], data_source: "x", extra_info: { question: "Q", answer: text } },
    { instruction: "Q", plan: PLAN, thought: "<think>R</think>", answer: "A" },
  ])("our format (%#)", async (row) => {
    expect(await readRow(row)).toEqual([example]);
  });

  test("a user's own aspects", async () => {
    const aspects = [{ tag: "mood", label: "Mood:" }];
    const row = { prompt: "Q", story: "<think><mood>Mood: calm</mood></think>A" };
    expect(await readRow(row, {}, { aspects })).toEqual([{ instruction: "Q", plan: { mood: "calm" }, answer: "A" }]);
  });

  test("tags elsewhere stay text, and a lone lang column is no plan", async () => {
    const example = { instruction: "<think>Q</think>", answer: "He typed <think>hm</think> and <answer>x</answer>" };
    expect(await readRow({ ...example, lang: "en" })).toEqual([example]);
  });

  test("DeepWriting, COIG-Writer and CreataSet", async () => {
    expect(await readAllExamples(getFixturePath("deep-writing.parquet"))).toEqual([
      { instruction: "Describe fog.", reasoning: "Keep it soft.", answer: "The hill is gone." },
    ]);
    expect(await readRow({ id: "1", query: "写雨", thought: "要轻", answer: "雨停了\n" })).toEqual([
      { instruction: "写雨", reasoning: "要轻", answer: "雨停了" },
    ]);
    expect(await readRow({ instruction: "写雨", output: "雨停了", source: "x", title: "雨" })).toEqual([
      { instruction: "写雨", answer: "雨停了" },
    ]);
  });
});

describe("WritingPrompts", () => {
  const prompt = "[ WP ] You 're a ghost , and ca n't leave .";
  const story =
    "`` I 'm gon na pay $ 5 ( or 10 % ) , '' she said ... <newline> <newline> The cats ' bowl read ` Tom ' . It ’ s gone !";
  const example = {
    instruction: "You're a ghost, and can't leave.",
    answer: "\"I'm gonna pay $5 (or 10%),\" she said...\n\nThe cats' bowl read 'Tom'. It’s gone!",
  };

  test("is detokenized in both file formats, and the change is reported", async () => {
    expect(await readRow({ prompt, story })).toEqual([example]);
    const directory = createTestDirectory({ "train.wp_source": `${prompt}\n`, "train.wp_target": `${story}\n` });
    expect(await readAllExamples(directory)).toEqual([example]);
    expect(await collectMessages(directory)).toContain("tags and spacing from 1 row");
  });

  test("other text, and verbatim text, is unchanged", async () => {
    expect(await readRow({ prompt, story }, { verbatim: true })).toEqual([{ instruction: prompt, answer: story }]);
    expect(await readRow({ prompt: "[A] Un conte !", story: "Quoi ? Non !" })).toEqual([
      { instruction: "[A] Un conte !", answer: "Quoi ? Non !" },
    ]);
  });

  test("files with different line counts are rejected", async () => {
    for (const stories of ["a\n", "a\nb\nc\n"]) {
      const directory = createTestDirectory({ "a.wp_source": "A\nB\n", "a.wp_target": stories });
      await expectError(
        readExamples(join(directory, "a.wp_source")),
        "ERR_INVALID_FORMAT",
        "a.wp_source",
        "a.wp_target",
      );
    }
  });

  test("no letter or digit changes", async () => {
    const tokens = fc.array(
      fc.constantFrom("do", "n't", "'s", "``", "''", "`", "'", ",", "(", ")", "$", "5", "--", "gon", "na"),
    );
    const keepAlphanumerics = (text) => text.replace(/\W/g, "");
    const property = fc.property(
      tokens,
      (parts) => keepAlphanumerics(restoreSpacing(parts.join(" "))) === keepAlphanumerics(parts.join("")),
    );
    await fc.assert(property, { seed: 1 });
  });
});

describe("a column mapping", () => {
  test("is case-insensitive, selects nested values and ignores null parts", async () => {
    const row = { Brief: "Q", context: "left out", prompt: "other", out: { drafts: ["A"] } };
    const columns = { instruction: "brief", answer: "out.drafts.0", input: null };
    expect(await readRow(row, { columns })).toEqual([{ instruction: "Q", answer: "A" }]);
  });

  test("finds a nested column that the first row lacks", async () => {
    const path = writeTempFile(
      "a.jsonl",
      formatJsonl([
        { prompt: "A", meta: {} },
        { prompt: "B", meta: { why: "r" } },
      ]),
    );
    expect((await readAllExamples({ path, columns: { reasoning: "meta.why" } }))[1].reasoning).toBe("r");
  });

  test("resolves ambiguous columns, and a misspelt name is rejected", async () => {
    const row = { prompt: "Q", context: "C", response: "A", output: "B" };
    await expectError(readRow(row), "ERR_INVALID_FORMAT", '"output"', '"response"', "columns.answer");
    expect(await readRow(row, { columns: { answer: "output" } })).toEqual([{ instruction: "Q\n\nC", answer: "B" }]);
    await expectError(readRow(row, { columns: { answer: "outptu" } }), "ERR_INVALID_FORMAT", '"outptu"');
    await expectError(
      readRow(row, { columns: { answer: "output", reasoning: "why" } }),
      "ERR_INVALID_SETTING",
      '"why"',
      "columns.reasoning",
    );
  });
});

test.each([
  [{ prompt: "Q", answer: "<think>cut off" }, "<think> is never closed"],
  [{ prompt: "Q", answer: "#NAME?" }, "spreadsheet error"],
  [{ prompt: "Q", answer: ["a", "b"] }, "the answer is a list, not text"],
  [{ prompt: "Q", reasoning: "r", answer: "<think>s</think>A" }, "another beside it"],
  [{ prompt: "Q", plan: "Start slowly" }, "not divided into aspects"],
  [{ prompt: "[{'role': 'user', 'content': 'Q'}]" }, "Python's notation"],
  [{ messages: [] }, "no prompt"],
  [{ messages: [system("S"), user("A"), user("B")] }, "message 3 is the user's"],
  [{ messages: [user("A"), assistant(null), user("B")] }, "an empty message"],
  [{ messages: [user("A"), { role: "tool", content: "x" }] }, 'the role "tool"'],
  [{ messages: [user([{ type: "image_url" }])] }, 'type "image_url"'],
  [{ system: "S", messages: [system("T"), user("A")] }, "two different system prompts"],
  [
    {
      messages: Array(501)
        .fill([user("A"), assistant("a")])
        .flat(),
    },
    "limit of 1000 messages",
  ],
])("a row is skipped with its reason (%#)", async (row, reason) => {
  expect(await summarizeRows(writeTempFile("a.jsonl", formatJsonl([row])))).toEqual([
    [1, expect.stringContaining(reason)],
  ]);
});

test("any JSON gives examples with text, or a reason", async () => {
  const names = fc.constantFrom("messages", "prompt", "answer", "history", "plan", "system", "role", "content", "type");
  const { value } = fc.letrec((tie) => ({
    value: fc.oneof(
      { maxDepth: 3 },
      fc.constantFrom("user", "assistant", "", "{", "[1]", "null", null, 0, true),
      fc.array(tie("value"), { maxLength: 3 }),
      fc.dictionary(names, tie("value")),
    ),
  }));
  const records = await fc.sample(fc.dictionary(names, value, { maxKeys: 3 }), { seed: 1, numRuns: 3000 });
  const { rows, skipped } = await readExamples(writeTempFile("a.jsonl", formatJsonl(records)));
  expect(new Set([...rows, ...skipped].map(({ line }) => line)).size).toBe(records.length);
  for (const { example } of rows) expect([example.instruction, example.answer ?? "none"]).not.toContain("");
});

test("an empty answer is never trained on", async () => {
  const file = writeTempFile("a.csv", "prompt,story\nA,a\nB, \nC,<think>r</think>\n");
  const { rows, skipped } = await readExamples(file, { need: "answer" });
  expect(rows).toEqual([{ file, line: 2, example: { instruction: "A", answer: "a" } }]);
  expect(skipped).toEqual([3, 4].map((line) => ({ file, line, reason: "no answer" })));
  await expectError(
    readExamples(writeTempFile("a.txt", "A"), { need: "answer" }),
    "ERR_INVALID_FORMAT",
    "a.txt:1",
    "columns.answer",
  );
});

test("inspection lists some rows and counts them all", async () => {
  const file = writeTempFile("a.csv", "id,Prompt,Story\n1,Write of rain,It falls.\n2,,x\n3,写雨,雨停了。\n4,Snow,\n");
  expect(await inspectData({ source: file, limit: 1 })).toEqual({
    shape: "prompt-completion",
    files: [
      { file, shape: "prompt-completion", columns: { Prompt: "instruction", Story: "answer" }, unusedColumns: ["id"] },
    ],
    counts: { rows: 3, skipped: 1, withAnswer: 2, withReasoning: 0, withPlan: 0 },
    languages: { en: 2, zh: 1 },
    lengths: {
      instruction: { min: 1, median: 2, mean: 2, p95: 3, max: 3 },
      answer: { min: 2, median: 3, mean: 3, p95: 3, max: 3 },
    },
    notes: [`${file}: columns not used: "id"`],
    rows: [{ file, line: 2, instruction: "Write of rain", reasoning: "", answer: "It falls." }],
    skipped: [{ file, line: 3, reason: "no prompt" }],
  });
});
