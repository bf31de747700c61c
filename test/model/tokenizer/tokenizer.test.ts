import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { loadTokenizer } from "../../../src/model/tokenizer/tokenizer.ts";
import { expectError } from "../../expect-error.ts";
import { createTestDirectory, expectInputError } from "../scratch.ts";
import { type TinyTokenizerOptions, writeTinyTokenizer } from "../tiny-tokenizer.ts";

const toBytes = (text: string) => [...Buffer.from(text)];

async function loadTinyTokenizer(options: TinyTokenizerOptions = {}, added: string[] = [], edit = (_definition) => {}) {
  const directory = createTestDirectory();
  await writeTinyTokenizer(directory, options);
  const definition = JSON.parse(readFileSync(join(directory, "tokenizer.json"), "utf8"));
  edit(definition);
  writeFileSync(join(directory, "tokenizer.json"), JSON.stringify(definition));
  return loadTokenizer(directory, added);
}

/** Adds a merge, and its token in place of byte 0's. */
const createMergeEdit = (left: string, right: string) => (definition) => {
  delete definition.model.vocab.Ā;
  definition.model.vocab[left + right] = 0;
  definition.model.merges.push([left, right]);
};

test("encodes words as tokens and the rest as bytes, with no BOS", async () => {
  const tokenizer = await loadTinyTokenizer({ words: ["rain"], style: "llama3" });
  expect(tokenizer.encode("rain rain雨")).toEqual([tokenizer.idOf("rain"), tokenizer.idOf("Ġrain"), ...toBytes("雨")]);
  expect(tokenizer.encode("")).toEqual([]);
});

test("appends added tokens once, and keeps the ids of those the model has", async () => {
  const tokenizer = await loadTinyTokenizer({ style: "qwen3" }, ["<think>", "<goal>", "</goal>", "<goal>"]);
  expect([tokenizer.baseSize, tokenizer.size]).toEqual([261, 263]);
  expect(["<think>", "<goal>", "</goal>", "<info>"].map(tokenizer.idOf)).toEqual([259, 261, 262, undefined]);
  expect([65, 256, 259, 260, 261].map(tokenizer.isControl)).toEqual([false, true, true, false, true]);
  expect(tokenizer.encode("<think></think>")).toEqual([...toBytes("<think>"), 260]);
  await expectError(loadTinyTokenizer({}, [""]), "ERR_INVALID_SETTING", "cannot be empty");
});

test("decodes exactly: control tokens, spaces before punctuation, typed arrays, ids without a token", async () => {
  const tokenizer = await loadTinyTokenizer({}, ["<目标>", "<my plan>"]);
  const ids = Int32Array.from([259, ...toBytes("so , it 's ."), 260, 999, 258]);
  expect(tokenizer.decode(ids)).toBe("<目标>so , it 's .<my plan><|im_end|>");
  expect(tokenizer.decode([])).toBe("");
});

test("any text round-trips, and never becomes a control token", async () => {
  const tokenizer = await loadTinyTokenizer({ words: ["goal", "rain"] }, ["<goal>"]);
  const known = fc.constantFrom("<goal>", "<|im_end|>", " rain", "\ufeff", "\u0085", "\r\n", "  ");
  const property = fc.property(fc.array(fc.oneof(known, fc.string({ unit: "binary" }))), (parts) => {
    const ids = tokenizer.encode(parts.join(""));
    expect(ids.filter(tokenizer.isControl)).toEqual([]);
    expect(tokenizer.decode(ids)).toBe(parts.join(""));
  });
  await fc.assert(property, { seed: 1 });
});

test("a special token that merges can reach is split into characters", async () => {
  const tokenizer = await loadTinyTokenizer({}, [], (definition) => {
    createMergeEdit("<", ">")(definition);
    definition.added_tokens.push({ id: 0, content: "<>", special: true });
  });
  expect([tokenizer.idOf("<>"), tokenizer.encode("<>")]).toEqual([0, toBytes("<>")]);
});

test("a byte with no token is dropped before merging, as the reference does", async () => {
  expect((await loadTinyTokenizer({}, [], createMergeEdit("!", "!"))).encode("!\0!")).toEqual([0]);
});

test("digits of any script are split off", async () => {
  const tokenizer = await loadTinyTokenizer({}, [], (definition) => {
    createMergeEdit("Ġ", "Â")(definition);
    const pretokenizers = [{ type: "Digits", individual_digits: true }, definition.pre_tokenizer];
    definition.pre_tokenizer = { type: "Sequence", pretokenizers };
  });
  expect(tokenizer.encode(" ² £")).toEqual([...toBytes(" ²"), 0, 0xa3]);
});

test("names a tokenizer that is missing or damaged", async () => {
  await expectInputError(loadTokenizer(createTestDirectory()), "tokenizer.json: no such file");
  await expectInputError(loadTokenizer(createTestDirectory({ "tokenizer.json": {} })), "tokenizer.json: ");
  await expectInputError(
    loadTinyTokenizer({}, [], (definition) => definition.model.merges.push(["a", "b"])),
    'tokenizer.json: the tokenizer is damaged or unsupported: a merge needs the token "ab"',
  );
});
