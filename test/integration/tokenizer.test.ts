import { readFileSync } from "node:fs";
import { beforeAll, expect, test } from "vitest";
import { type Chat, loadChat } from "../../src/model/chat/chat.ts";
import { resolveModel } from "../../src/model/hub/resolve.ts";
import { loadTokenizer, type Tokenizer } from "../../src/model/tokenizer/tokenizer.ts";

// Made by make_tokenizer.py, beside it.
const reference = JSON.parse(readFileSync(new URL("../fixtures/tokenizer-ids.json", import.meta.url), "utf8"));

let tokenizer: Tokenizer;
let chat: Chat;

beforeAll(async () => {
  const { dir } = await resolveModel(reference.model);
  tokenizer = await loadTokenizer(dir, ["<think>", "</think>", "<goal>", "</goal>"]);
  chat = await loadChat(dir, tokenizer, { date: "2025-01-01" });
});

test("the size and the end of turn are transformers'", () => {
  expect([tokenizer.baseSize, tokenizer.idOf("<think>")]).toEqual([reference.size, reference.size]);
  expect(chat.stops).toEqual([reference.eos]);
});

test.each(reference.texts)("text %# has transformers' ids", ({ text, ids, decoded }) => {
  expect(tokenizer.encode(text)).toEqual(ids);
  expect(tokenizer.decode(ids)).toBe(decoded);
});

test.each(reference.chats)("chat %# has transformers' ids", ({ messages, prompt, conversation }) => {
  expect(chat.prompt(messages)).toEqual(prompt);
  expect(chat.conversation(messages)).toEqual(conversation);
});

test("a megabyte of Chinese with no break encodes as its repeated phrase does", () => {
  const phrase = "雨停了她把没写完的信折成一只船";
  const ids = tokenizer.encode(phrase.repeat(23_000));
  expect(`${ids},` === `${tokenizer.encode(phrase)},`.repeat(23_000)).toBe(true);
});
