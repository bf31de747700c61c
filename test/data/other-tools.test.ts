// Training data as TRL, Axolotl, LLaMA-Factory, ms-swift and OpenAI's fine-tuning API store it.
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { dedupeRows } from "../../src/data/dedupe/dedupe.ts";
import { readExamples, streamRows } from "../../src/data/read.ts";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { detectLanguage } from "../../src/method/text.ts";
import { mixRows } from "../../src/synthesis/mix.ts";
import { parseReasoningReply } from "../../src/synthesis/replies.ts";
import { expectError } from "../expect-error.ts";
import { formatJsonl, readAllExamples, summarizeRows, writeTempFile } from "./helpers.ts";

const writeRows = (...rows) => writeTempFile("a.jsonl", formatJsonl(rows));
const readRow = (row, source = {}, options = {}) => readAllExamples({ path: writeRows(row), ...source }, options);
const [system, user, assistant] = ["system", "user", "assistant"].map((role) => (content, fields = {}) => ({
  role,
  content,
  ...fields,
}));
const FIRST = { instruction: "A", answer: "a" };
const SECOND = { instruction: "B", history: [user("A"), assistant("a")], answer: "b" };

describe("loss masks", () => {
  const createChat = (fields) => ({ messages: [user("A"), assistant("a", fields), user("B"), assistant("b")] });

  test.each([
    { loss: false },
    { loss: "False" },
    { loss_scale: 0 },
    { train: false },
    { training: false },
    { weight: 0 },
    { weight: 1, loss: false },
    { masked: true },
    { train_detail: [{ begin_offset: 0, end_offset: 0, train: false }] },
    { content: [{ type: "text", text: "a", train: false }] },
  ])("a turn with %j is context only", async (fields) => {
    expect(await readRow(createChat(fields))).toEqual([SECOND]);
  });

  test.each([{ loss: true }, { loss: null }, { weight: 0.5 }, { train: "" }, { train_detail: [{ train: true }] }])(
    "a turn with %j is trained",
    async (fields) => expect(await readRow(createChat(fields))).toEqual([FIRST, SECOND]),
  );

  test("masked reasoning is dropped, and its answer is trained", async () => {
    const reasoning_content = [{ type: "text", text: "r", train: false }];
    expect(await readRow({ messages: [user("A"), assistant("a", { reasoning_content })] })).toEqual([FIRST]);
  });

  test("the reasoning column of a masked last turn does not pass to an earlier turn", async () => {
    const messages = [user("A"), assistant("a"), user("B"), assistant("b", { loss: false })];
    expect(await readRow({ messages, reasoning: "about B" })).toEqual([FIRST]);
  });
});

describe("row labels", () => {
  const readAnswers = async (source) => (await readExamples(source)).rows.map(({ example }) => example.answer);

  test.each([
    ["a.jsonl", formatJsonl([false, true].map((label) => ({ prompt: "A", completion: `${label}`, label })))],
    [
      "a.jsonl",
      formatJsonl([false, true].map((kto_tag) => ({ messages: [user("A"), assistant(`${kto_tag}`)], kto_tag }))),
    ],
    ["a.csv", "prompt,completion,Label\nA,false,FALSE\nA,true,TRUE\n"],
    ["a.csv", "prompt,completion,label\nA,false,0\nA,true,1\n"],
  ])("an undesirable answer is skipped (%#)", async (name, content) => {
    const path = writeTempFile(name, content);
    expect(await readAnswers(path)).toEqual(["true"]);
    expect(await readAnswers({ path, columns: { label: null } })).toEqual(["false", "true"]);
  });

  test("class numbers are not labels of quality", async () => {
    expect(await readAnswers(writeTempFile("a.csv", "prompt,story,label\nA,a,0\nB,b,1\nC,c,2\n"))).toEqual([
      "a",
      "b",
      "c",
    ]);
  });

  test('"false" among other classes is a class', async () => {
    expect(await readAnswers(writeTempFile("a.csv", "prompt,story,label\nA,a,false\nB,b,half-true\n"))).toEqual([
      "a",
      "b",
    ]);
  });

  test("a row's loss is a label unless it is a measurement", async () => {
    expect(await readAnswers(writeTempFile("a.csv", "prompt,story,loss\nA,a,false\nB,b,true\n"))).toEqual(["b"]);
    expect(await readAnswers(writeTempFile("a.csv", "prompt,story,loss\nA,a,0\nB,b,2.5\n"))).toEqual(["a", "b"]);
  });

  test("the prompt of an undesirable answer is still a prompt", async () => {
    const row = { prompt: "A", completion: "a", label: false };
    expect(await readRow(row, {}, { need: "prompt" })).toEqual([{ instruction: "A" }]);
  });
});

describe("</think> without an opening tag", () => {
  test.each([
    { prompt: "A", response: "r</think>a" },
    { prompt: "A", response: "r\n</think>\n\n<answer>a</answer>" },
    { prompt: "A", reasoning: "r\n</think>", response: "a" },
    { messages: [user("A"), assistant("r</think> a")] },
    { prompt: "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n<think>\n", completion: "r </think> a" },
    {
      prompt: "<｜begin▁of▁sentence｜><｜User｜>A<｜Assistant｜><think>\n",
      completion: "r</think>a<｜end▁of▁sentence｜>",
    },
  ])("ends the reasoning (%#)", async (row) => {
    expect(await readRow(row)).toEqual([{ ...FIRST, reasoning: "r" }]);
  });

  test.each([
    { instruction: "A", answer: "Close it with `</think>`." },
    { instruction: "A", answer: "The robot printed </think> and went quiet." },
    { instruction: "A", answer: "Use `plan</think>Story` as the format." },
    { instruction: "A", answer: "Like this:\n```xml\n</think>\n```\nDone." },
    { instruction: "A", answer: "屏幕上出现了「</think>」。" },
    { instruction: "What is </think>?", answer: "The tag </think> ends reasoning." },
  ])("is text where it is the subject (%#)", async (row) => expect(await readRow(row)).toEqual([row]));
});

describe("chat templates", () => {
  const renderLlama3 = (role, text) => `<|start_header_id|>${role}<|end_header_id|>\n\n${text}`;
  // Each has the prompt up to the generation prompt, and the completion.
  describe.each([
    [
      "ChatML",
      "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n",
      "b<|im_end|>\n<|endoftext|>",
      "S",
    ],
    [
      "Llama 3.1",
      `<|begin_of_text|>${[
        ["system", "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\nS"],
        ["user", "A"],
        ["assistant", "a"],
        ["user", "B"],
        ["assistant", ""],
      ]
        .map(([role, text]) => renderLlama3(role, text))
        .join("<|eot_id|>")}`,
      "b<|eot_id|>",
      "S",
    ],
    ["Llama 2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nA [/INST] a </s><s>[INST] B [/INST]", " b </s>", "S"],
    ["Mistral", "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]A[/INST]a</s>[INST]B[/INST]", "b</s>", "S"],
    [
      "Gemma",
      "<bos><start_of_turn>user\nA<end_of_turn>\n<start_of_turn>model\na<end_of_turn>\n<start_of_turn>user\nB<end_of_turn>\n<start_of_turn>model\n",
      "b<end_of_turn>\n",
      undefined,
    ],
    [
      "Phi-3",
      "<|system|>\nS<|end|>\n<|user|>\nA<|end|>\n<|assistant|>\na<|end|>\n<|user|>\nB<|end|>\n<|assistant|>\n",
      "b<|end|>\n",
      "S",
    ],
    [
      "DeepSeek",
      "<｜begin▁of▁sentence｜>S<｜User｜>A<｜Assistant｜>a<｜end▁of▁sentence｜><｜User｜>B<｜Assistant｜>",
      "b",
      "S",
    ],
    ["Guanaco", "### Human: A### Assistant: a### Human: B### Assistant:", " b", undefined],
    ["HH", "\n\nHuman: A\n\nAssistant: a\n\nHuman: B\n\nAssistant:", " b", undefined],
    [
      "Vicuna",
      "A chat between friends. USER: A ASSISTANT: a</s>USER: B ASSISTANT:",
      " b</s>",
      "A chat between friends.",
    ],
  ])("%s", (_name, prompt, completion, systemPrompt) => {
    test.each([
      { prompt, completion },
      { text: prompt + completion },
      { chosen: prompt + completion, rejected: prompt },
    ])("is parsed into turns (%#)", async (row) =>
      expect(await readRow(row)).toEqual([FIRST, SECOND].map((example) => ({ ...example, system: systemPrompt }))),
    );
  });

  test("Alpaca's preamble is dropped, and its input joins the instruction", async () => {
    const text =
      "Below is an instruction that describes a task. Write a response.\n\n### Instruction:\nA\n\n### Input:\nI\n\n### Response:\na\n\n### Answer: x</s>";
    expect(await readRow({ text })).toEqual([{ instruction: "A\n\nI", answer: "a\n\n### Answer: x" }]);
  });

  test.each([
    { prompt: "<|im_start|>user\nA<|im_end|>\n", completion: "<|im_start|>assistant\na b<|im_end|>" },
    { prompt: "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\na", completion: " b<|im_end|>" },
    { prompt: "A", completion: "a b<|eot_id|>" },
    { messages: [user("<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n"), assistant("a b<|im_end|>")] },
    { messages: [user("<s>[INST] A [/INST]"), assistant("a b</s>")] },
    { prompt: "A", text: "### Instruction:\nA\n\n### Response:\na b" },
  ])("the columns may divide the text anywhere (%#)", async (row) => {
    expect(await readRow(row)).toEqual([{ instruction: "A", answer: "a b" }]);
  });

  test.each([
    { instruction: "User: hi\nAssistant: go away", answer: "That reply is rude." },
    { instruction: "Write a dialogue.", answer: "User: hi\nAssistant: hello" },
    { instruction: "Explain [INST] and [/INST] in a line", answer: "[INST] opens a turn, and [/INST] closes it." },
    { instruction: "[INST] is closed by [/INST]. Write a poem on that.", answer: "A poem" },
    { instruction: "[INST] means what?", answer: "Not <s>this</s>" },
    { instruction: "Which token is <|im_end|>?", answer: "The end of turn, <|im_end|>" },
    { instruction: "### Instruction:\nA\n\n### Answer format\nShort", answer: "a" },
  ])("text that only resembles one is unchanged (%#)", async (row) => expect(await readRow(row)).toEqual([row]));

  test("verbatim keeps one, and an unknown one is skipped", async () => {
    const row = { instruction: "<|start|>user<|message|>A<|end|>", answer: "a<|end|>" };
    expect(await readRow(row, { verbatim: true })).toEqual([row]);
    expect(await summarizeRows(writeRows(row))).toEqual([[1, expect.stringContaining("unknown chat template")]]);
  });

  test("text between turns skips the row", async () => {
    const path = writeRows({ prompt: "<|im_start|>user\nA<|im_end|>stray<|im_start|>assistant\n" });
    expect(await summarizeRows(path)).toEqual([[1, expect.stringContaining("text follows <|im_end|>")]]);
  });

  test("any chat survives rendering with ChatML", async () => {
    const text = fc
      .array(fc.constantFrom("a", " ", "\n", "雨", "User:", "### Response:", "<", "|"))
      .map((parts) => `x${parts.join("")}x`);
    const chats = await fc.sample(fc.array(fc.tuple(text, text), { minLength: 1, maxLength: 3 }), {
      seed: 1,
      numRuns: 200,
    });
    const rows = chats.map((pairs) => ({
      messages: pairs.flatMap(([question, answer]) => [user(question), assistant(answer)]),
    }));
    const render = ({ messages }) => ({
      text: messages.map(({ role, content }) => `<|im_start|>${role}\n${content}<|im_end|>\n`).join(""),
    });
    expect(await readAllExamples(writeRows(...rows.map(render)))).toEqual(await readAllExamples(writeRows(...rows)));
  });
});

test.each([[[]], [[user("")]]])("an opening greeting is history, also in our own rows (%#)", async (opening) => {
  const expected = { system: "S", history: [assistant("Hello")], ...FIRST };
  const messages = [system("S"), ...opening, assistant("Hello"), user("A"), assistant("a")];
  expect(await readRow({ messages })).toEqual([expected]);
  expect(await readRow(expected)).toEqual([expected]);
  expect(await readRow({ prompt: "A", chosen: messages.slice(1 + opening.length), system: "S" })).toEqual([expected]);
});

describe("preference pairs with an implicit prompt", () => {
  test.each([
    [{ chosen: [user("A"), assistant("a")], rejected: [user("A"), assistant("x")] }, "A", "a"],
    [{ chosen: "The sky is blue.", rejected: "The sky is black." }, "The sky is", "blue."],
    [{ chosen: "Write a motto. Keep going.", rejected: "Write a motto. Keep out." }, "Write a motto.", "Keep going."],
    [{ chosen: "Rhyme. Rain", rejected: "Rhyme. No", data_source: "Poetry forum" }, "Rhyme.", "Rain"],
    [{ chosen: "写雨。雨停了", rejected: "写雨。雨来了" }, "写雨。", "雨停了"],
  ])("give the chosen answer (%#)", async (row, instruction, answer) => {
    expect(await readRow(row)).toEqual([{ instruction, answer }]);
  });

  test.each([
    { chosen: "Rain falls.", rejected: "Snow falls." },
    { brief: "Describe rain.", chosen: "The rain falls.", rejected: "The rain stops." },
    { text: "A story without a prompt." },
  ])("no prompt is invented (%#)", (row) => expectError(readRow(row), "ERR_INVALID_FORMAT", "columns.instruction"));
});

test("a lone surrogate skips its row", async () => {
  const path = writeRows(
    { prompt: "A", completion: "a\ud83d" },
    { prompt: "\ude00B" },
    { prompt: "C", system: "\ud83d" },
    { prompt: "D", plan: { goal: "\ud83d" } },
    { prompt: "E 😀" },
  );
  const skipped = [1, 2, 3, 4].map((line) => [line, expect.stringContaining("lone surrogate")]);
  expect(await summarizeRows(path)).toEqual([...skipped, [5, "E 😀"]]);
});

describe("the set to exclude", () => {
  test.each([
    [{ prompt: "A", answer: ["x", "y"] }, "BC"],
    [{ prompt: "A", answer: "<think>cut off" }, "BC"],
    [{ prompt: "A", completion: "x", label: false }, "BC"],
    [{ messages: [user("A"), assistant("x", { weight: 0 }), user("B"), assistant("y")] }, "C"],
    [{ messages: [user("A"), assistant("x"), user("B"), assistant("y", { loss: false })] }, "C"],
    [{ prompt: "<s>[INST] A [/INST]" }, "BC"],
    [{ prompt: "", answer: "x" }, "ABC"],
  ])("counts every prompt, whatever its answer (%#)", async (row, expected) => {
    const sources = [{ path: writeRows(FIRST, { instruction: "B", answer: "b" }, { instruction: "C", answer: "c" }) }];
    const rows = await Array.fromAsync(mixRows({ sources, exclude: [{ path: writeRows(row) }], seed: 0 }, {}));
    expect(rows.map(({ example }) => example?.instruction).join("")).toBe(expected);
  });

  test.each([
    ["a.csv", "id,prompt\n1,A\n2,B, with a comma\n", "a.csv:3: 3 cells"],
    ["a.jsonl", '{"prompt": "A"}\n{"prompt": "B\n', "a.jsonl:2: not valid JSON"],
    ["a.jsonl", '{"prompt": "A"}\n{"promt": "B"}\n', "a.jsonl:2: no prompt among"],
  ])("is rejected if a prompt is unreadable (%#)", async (name, content, message) => {
    await expectError(
      Array.fromAsync(dedupeRows([], { exclude: streamRows(writeTempFile(name, content)) })),
      "ERR_INVALID_FORMAT",
      message,
    );
  });
});

describe("the language of a request", () => {
  const english = "The ferry left before dawn, and nobody on the quay had seen the captain come aboard.";
  const chinese = "天还没亮渡船就开了，码头上谁也没有看见船长上船，只有一封他写了一半的信留在长椅上。";

  test.each([
    `续写下面的故事：${english}`,
    `润色\n\n${english}`,
    `${english}\n\n把上面这段话翻译成中文`,
    `以“${english}”开头的故事`,
    `"Write it down," he said. ${english} 请续写。`,
    "给 Aurora Trail Runner GTX 2 想个 tagline",
    "解释这段代码\n```\nfor (const row of rows) if (row.is not in the list) return the row\n```",
    "请翻译：雨の詩を書いて",
    chinese,
  ])("is Chinese in %j", (text) => expect(detectLanguage(text)).toBe("zh"));

  test.each([
    `Translate into English: ${chinese}`,
    `Here is the opening of my story:\n${chinese}`,
    `${chinese}\nContinue this story in the same voice.`,
    "A poem in the manner of “床前明月光，疑是地上霜”",
    "Explain what 写 means",
    "写真についての詩を書いて",
  ])("is not Chinese in %j", (text) => expect(detectLanguage(text)).toBe("en"));

  test("the teacher must reply in it, and may quote the other", () => {
    const example = { instruction: `请续写：${english}` };
    const reply = `开头是“${english}”，先想船长去了哪里。`;
    expect(parseReasoningReply(reply, example, DEFAULT_ASPECTS)).toEqual({ value: reply });
    expect(parseReasoningReply(english, example, DEFAULT_ASPECTS).failure).toContain("language");
  });
});

test.each([
  ["把 The quick brown fox jumps over the lazy dog near the river bank 改成一首诗", "zh"],
  ["点评一下 I wandered lonely as a cloud that floats on high over vales and hills", "zh"],
  ["I want you back 是什么意思", "zh"],
  ["A poem on the proverb 塞翁失马，焉知非福", "en"],
  ["My friend said 请给我一杯水, what should I reply?", "en"],
])("the request %j, whose quotation has no quotation marks, is in %s", (instruction, expected) => {
  expect(detectLanguage(instruction)).toBe(expected);
});
