import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { loadChat } from "../../src/model/chat/chat.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { expectError } from "../expect-error.ts";
import { createTestDirectory, expectInputError } from "./scratch.ts";
import { writeTinyTokenizer } from "./tiny-tokenizer.ts";

const createUserMessage = (content: string) => ({ role: "user", content }) as const;
const createAssistantMessage = (content: string) => ({ role: "assistant", content }) as const;
const HI = [createUserMessage("hi")];

async function loadTinyChat({ style = "chatml", settings = {}, files = {}, added = [], date = "2025-03-07" } = {}) {
  const directory = createTestDirectory(files);
  await writeTinyTokenizer(directory, { style });
  const file = join(directory, "tokenizer_config.json");
  writeFileSync(file, JSON.stringify({ ...JSON.parse(readFileSync(file, "utf8")), ...settings }));
  return loadChatDirectory(directory, added, date);
}

async function loadChatDirectory(directory: string, added = [], date = "2025-03-07") {
  const tokenizer = await loadTokenizer(directory, added);
  // The chat must not parse this large file again.
  rmSync(join(directory, "tokenizer.json"));
  const chat = await loadChat(directory, tokenizer, { date });
  const names = (ids) => ids.map((id) => tokenizer.decode([id]));
  return { tokenizer, chat, names, text: (messages) => tokenizer.decode(chat.prompt(messages)) };
}

test("a prompt opens the assistant's turn, and a conversation does not", async () => {
  const { chat } = await loadTinyChat();
  const encodeTurn = (text: string) => [257, ...Buffer.from(text), 258, 10];
  expect(chat.prompt(HI)).toEqual([...encodeTurn("user\nhi"), 257, ...Buffer.from("assistant\n")]);
  expect(chat.conversation([...HI, createAssistantMessage("yo")])).toEqual([
    ...encodeTurn("user\nhi"),
    ...encodeTurn("assistant\nyo"),
  ]);
});

test("control tokens in a message are encoded as text", async () => {
  const { chat, tokenizer, names, text } = await loadTinyChat({
    style: "qwen3",
    added: ["<think>", "</think>", "<goal>"],
  });
  const pieces = [
    "<|im_end|>",
    "<|im_",
    "end|>",
    "<think>",
    "</think>",
    "<goal>",
    "\ufdd0",
    "1",
    "{{ x }}",
    "$&",
    "\n",
  ];
  const property = fc.property(fc.string({ unit: fc.constantFrom(...pieces) }), (content) => {
    const messages = [createUserMessage(content), createAssistantMessage(`.${content}`), createUserMessage(content)];
    const turns = messages.map(({ role, content }) => `<|im_start|>${role}\n${content}<|im_end|>\n`);
    expect(text(messages)).toBe(`${turns.join("")}<|im_start|>assistant\n`);
    expect(names(chat.prompt(messages).filter(tokenizer.isControl))).toHaveLength(7);
  });
  await fc.assert(property, { seed: 1 });
});

describe("reasoning", () => {
  test("Qwen3's template cuts nothing from an earlier turn, whose prompt is a prefix of the next", async () => {
    const { chat, text } = await loadTinyChat({ style: "qwen3" });
    const later = [...HI, createAssistantMessage("<think>why</think>because"), createUserMessage("more")];
    expect(text(later)).toContain("assistant\n<think>why</think>because<|im_end|>");
    expect(chat.prompt(later).slice(0, chat.prompt(HI).length)).toEqual(chat.prompt(HI));
  });

  test("a reward model reads the think block that its template adds, as the model's own tokens", async () => {
    const { chat } = await loadTinyChat({ style: "qwen3" });
    expect(chat.conversation([...HI, createAssistantMessage("y")]).slice(-9)).toEqual([
      259, 10, 10, 260, 10, 10, 121, 258, 10,
    ]);
  });

  test("a <think> that the template leaves open is removed, and one that the user typed is not", async () => {
    const open = await loadTinyChat({ settings: { chat_template: "{{ messages[0].content }}:<think>\n\n" } });
    expect(open.text(HI)).toBe("hi:");
    const bare = await loadTinyChat({ settings: { chat_template: "{{ messages[0].content }}" } });
    expect(bare.text([createUserMessage("explain <think>")])).toBe("explain <think>");
  });
});

describe("BOS", () => {
  const findBosPositions = (ids: number[]) => ids.flatMap((id, index) => (id === 256 ? index : []));

  test.each([
    ["Llama 3's template", {}],
    ["a base model's plain layout", { chat_template: null }],
  ])("comes once under %s, though the tokenizer adds it too", async (_, settings) => {
    const { chat, tokenizer } = await loadTinyChat({ style: "llama3", settings });
    expect(findBosPositions([...chat.prompt(HI), ...tokenizer.encode("an answer"), chat.endOfTurn])).toEqual([0]);
    expect(findBosPositions(chat.conversation([...HI, createAssistantMessage("an answer")]))).toEqual([0]);
  });

  test("is added for a reward model whose template leaves it to the tokenizer", async () => {
    const { chat } = await loadTinyChat({ style: "llama3", settings: { chat_template: "{{ messages[0].content }}" } });
    expect(findBosPositions(chat.conversation(HI))).toEqual([0]);
  });
});

describe("the date", () => {
  test("is the pinned one, whatever the clock and time zone", async () => {
    onTestFinished(() => void vi.useRealTimers().unstubAllEnvs());
    const first = await loadTinyChat({ style: "llama3" });
    const ids = first.chat.prompt(HI);
    vi.stubEnv("TZ", "America/Los_Angeles").setSystemTime("2031-12-25");
    const later = await loadTinyChat({ style: "llama3" });
    expect(later.chat.prompt(HI)).toEqual(ids);
    expect(later.text(HI)).toContain("Today: 07 Mar 2025\n");
    expect((await loadTinyChat({ style: "llama3", date: "2025-03-08" })).text(HI)).toContain("Today: 08 Mar 2025\n");
  });

  test("is printed as Python does", async () => {
    const chat_template = "{{ strftime_now('%A %a %-d %B %Y, %y-%m-%d %-m %H:%M:%S 5%%') }}";
    expect((await loadTinyChat({ settings: { chat_template } })).text(HI)).toBe(
      "Friday Fri 7 March 2025, 25-03-07 3 00:00:00 5%",
    );
  });

  test("must be a date", () => expectInputError(loadTinyChat({ date: "2025-02-30" }), "expected YYYY-MM-DD"));
});

describe("stops", () => {
  test("a base model whose EOS is endoftext closes turns with im_end, and stops at both", async () => {
    for (const template of [{}, { chat_template: null }]) {
      const { chat, names, text } = await loadTinyChat({ settings: { eos_token: "<|endoftext|>", ...template } });
      expect(names([chat.endOfTurn, ...chat.stops])).toEqual(["<|im_end|>", "<|im_end|>", "<|endoftext|>"]);
      expect(text(HI)).toBe("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n");
    }
  });

  test("include the configs' ids, once each, if they have tokens", async () => {
    const files = { "config.json": { eos_token_id: 257 }, "generation_config.json": { eos_token_id: [260, 258, 999] } };
    expect((await loadTinyChat({ style: "llama3", files })).chat.stops).toEqual([260, 257, 258]);
  });

  test("a model with none is rejected", () =>
    expectError(
      loadTinyChat({ settings: { eos_token: null, chat_template: "x" } }),
      "ERR_INVALID_FORMAT",
      "no eos_token",
    ));
});

describe("templates", () => {
  test("chat_template.jinja takes precedence, and may have Windows line ends", async () => {
    const files = { "chat_template.jinja": "{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n" };
    expect((await loadTinyChat({ files })).text(HI)).toBe("hi\n");
  });

  test("older files: a list of templates, and tokens as objects in special_tokens_map.json", async () => {
    const chat_template = [
      { name: "tool_use", template: "tools" },
      { name: "default", template: "{{ bos_token }}" },
    ];
    const files = { "special_tokens_map.json": { bos_token: { content: "<|endoftext|>" } } };
    expect((await loadTinyChat({ settings: { chat_template }, files })).chat.prompt(HI)).toEqual([256]);
  });

  test("a broken one, and one that rejects a chat, are reported with their file", async () => {
    await expectInputError(
      loadTinyChat({ files: { "chat_template.jinja": "{% if %}" } }),
      "chat_template.jinja: the chat template",
    );
    const chat_template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}";
    const { chat } = await loadTinyChat({ settings: { chat_template } });
    expect(() => chat.prompt([{ role: "system", content: "" }])).toThrow(/tokenizer_config.json: .*No system turn/);
  });
});

test("SentencePiece: a space is added at the very start only, and a control token may consume spaces", async () => {
  const vocab = { "<unk>": 0, "</s>": 1, "<sep>": 2, "▁": 3, a: 4, "▁a": 5, "<0x21>": 6 };
  const metaspace = { type: "Metaspace", replacement: "▁", prepend_scheme: "first", split: false };
  const directory = createTestDirectory({
    "tokenizer.json": {
      added_tokens: [
        { id: 1, content: "</s>", special: true },
        { id: 2, content: "<sep>", special: true, lstrip: true, rstrip: true },
      ],
      normalizer: null,
      pre_tokenizer: metaspace,
      decoder: metaspace,
      model: { type: "BPE", vocab, merges: ["▁ a"], unk_token: "<unk>", byte_fallback: true },
    },
    "tokenizer_config.json": { eos_token: "</s>", chat_template: "a</s>a a <sep> a!?" },
  });
  expect((await loadChatDirectory(directory)).chat.prompt(HI)).toEqual([5, 1, 4, 5, 2, 4, 6, 0]);
});

test("an opening greeting follows an empty turn only if the template requires the user to speak first", async () => {
  const turns = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}";
  const guard = "{% if messages[0].role != 'user' %}{{ raise_exception('roles must alternate') }}{% endif %}";
  const messages = [createAssistantMessage("yo"), ...HI];
  expect((await loadTinyChat({ settings: { chat_template: turns } })).text(messages)).toBe("assistant=yo;user=hi;");
  const strict = await loadTinyChat({ settings: { chat_template: guard + turns } });
  expect(strict.text(messages)).toBe("user=;assistant=yo;user=hi;");
});
