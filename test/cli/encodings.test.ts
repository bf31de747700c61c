// Settings files that are not UTF-8 are rejected, never read with replacement characters.
import { spawnSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { evaluate } from "../../src/index.ts";
import { readTokenizerSettings } from "../../src/model/tokenizer/files.ts";
import { setUpMockServer } from "../clients/openai/mock-server.ts";
import { createBenchmarkDirectory } from "../eval/benchmarks.ts";
import { createTestDirectory, expectInputError } from "../model/scratch.ts";
import { MAIN } from "./helpers.ts";

const encodeLatin1 = (text: string) => Buffer.from(text, "latin1");

test.each([
  ["rubric.txt", "Précision", ["eval", "prompts.jsonl", "--rubric", "rubric.txt"]],
  ["drafts.json", '{"drafts":[{"plan":{"goal":"été"}}]}', ["write", "A poem", "--unlike", "drafts.json"]],
])("%s", (name, text, args) => {
  const cwd = createTestDirectory({ [name]: encodeLatin1(text) });
  const { status, stderr } = spawnSync(process.execPath, [MAIN, ...args], { cwd, encoding: "utf8" });
  expect([status, stderr]).toEqual([2, expect.stringContaining(`${name}: not valid UTF-8`)]);
});

test("a chat template", async () => {
  const directory = createTestDirectory({ "chat_template.jinja": encodeLatin1("Réponse: {{ messages[0].content }}") });
  await expectInputError(readTokenizerSettings(directory), "chat_template.jinja: not valid UTF-8");
});

test("a benchmark's judge prompt", async () => {
  const [path, { url }] = [await createBenchmarkDirectory(), await setUpMockServer(() => "fine")];
  writeFileSync(join(path, "data/creative_writing_judging_prompt.txt"), encodeLatin1("Évaluez {writing_prompt}"));
  const options = { path, model: { url }, judge: { url }, embedder: false, output: createTestDirectory() };
  await expectInputError(evaluate({ benchmark: "creative-writing", ...options }), "prompt.txt: not valid UTF-8");
});
