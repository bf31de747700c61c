import { cpSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { run } from "../../src/index.ts";
import { createTestDirectory, editJson, expectInputError } from "../model/scratch.ts";
import { createSftConfig, readText } from "./helpers.ts";

test("a run that refuses another model keeps its run.json", async () => {
  const config = await createSftConfig();
  await run({ config });
  const path = join(config.output, "run.json");
  editJson(path, (record) => Object.assign(record, { date: "2020-01-01", readerVersion: 1 }));
  const expected = readText(path);
  const model = createTestDirectory();
  cpSync(config.model, model, { recursive: true });
  await expectInputError(run({ config: { ...config, model } }), /model was/);
  expect(readText(path)).toBe(expected);
});

test("a run resumes under another name of its model, with its stored date", async () => {
  const { output: model, sft: checkpoint } = await run({ config: await createSftConfig() });
  const config = await createSftConfig({}, { model });
  await run({ config });
  const path = join(config.output, "run.json");
  editJson(path, (record) => Object.assign(record, { date: "2020-01-01" }));
  const { sft } = await run({ config: { ...config, model: checkpoint }, overrides: ["sft.steps=3"] });
  expect(JSON.parse(readText(sft, "checkpoint.json"))).toMatchObject({ step: 3, date: "2020-01-01" });
});
