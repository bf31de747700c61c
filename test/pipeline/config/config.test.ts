import { join, resolve } from "node:path";
import { expect, test } from "vitest";
import { listRecipes, loadConfig } from "../../../src/pipeline/config/load.ts";
import { expectError } from "../../expect-error.ts";
import { createTestDirectory, expectInputError } from "../../model/scratch.ts";

const PARTS = listRecipes().filter((name) => /^paper\/\w+\//.test(name));

test("every recipe loads", async () => {
  for (const name of listRecipes().filter((name) => !PARTS.includes(name) && name !== "paper/data")) {
    expect((await loadConfig(name)).output).toBe(resolve("runs", name.split("/").at(-1)));
  }
});

test.each(["paper/qwen3-4b", "paper/llama-3.2-3b"])("every part changes %s in a way of its own", async (backbone) => {
  const configs = await Promise.all(PARTS.map((part) => loadConfig(`${backbone}+${part}`)));
  expect(PARTS).toHaveLength(14);
  expect(new Set(configs.map(({ rl, format }) => JSON.stringify([rl, format]))).size).toBe(14);
  expect(new Set(configs.map(({ output }) => output)).size).toBe(14);
});

test("a point of the sweep has the paper's settings, and the backbone's cold start", async () => {
  const config = await loadConfig("paper/qwen3-4b-rl+paper/k/k64+paper/ablation/no-diversity-reward");
  expect(resolve(config.model)).toBe(join((await loadConfig("paper/qwen3-4b")).output, "sft"));
  expect([config.sft, config.data, config.tuning.mode]).toEqual([undefined, undefined, "full"]);
  expect(config.rl).toMatchObject({
    ...{ learningRate: 1e-6, klWeight: 0.04, promptsPerStep: 128, promptsPerUpdate: 32, epochs: 5 },
    branching: { branchFactor: 64 },
    reward: { preset: "paper", diversityWeight: 0, threshold: 10, calibrate: false },
  });
});

test("later layers win, null removes, and paths count from their file", async () => {
  const directory = createTestDirectory({
    "a.yaml": "\ufeffmodel: ./m\r\noutput: elsewhere\r\nseed: 1\r\nsft: { data: ./d.csv, epochs: 3, batchSize: 2 }",
    "b.yaml": "seed: 2\nsft: { epochs: null }",
    "c.yaml": "extends: [a.yaml, b.yaml]",
  });
  expect(
    await loadConfig(join(directory, "c.yaml"), ["sft.batchSize=5", "sft.data.columns.system=null"]),
  ).toMatchObject({
    ...{ model: join(directory, "m"), output: resolve("runs/c"), seed: 2 },
    sft: { data: { path: join(directory, "d.csv"), columns: { system: null } }, epochs: 1, batchSize: 5 },
  });
});

test.each([
  ["rl.groupsize=4", "rl.groupsize is not a setting"],
  ["rl.method=ppo", "expected dpwriter, grpo"],
  ["rl.reward.threshold=-1", "diversity would be a penalty"],
  ["rl.branching.branchFactor=4", "at least rl.groupSize"],
  ["format.layout=answer", "no plan to branch in"],
  ["model=null", "model is required"],
  ["steps", "write key.path=value"],
])("%s is rejected", async (override, message) => {
  await expectError(loadConfig("laptop", [override]), "ERR_INVALID_SETTING", message);
});

test.each([
  ["rl.learning_rate=1", "rl.learningRate"],
  ["rl.reward.treshold=1", "rl.reward.threshold"],
  ["Seed=1", "seed"],
])("%s gets the suggestion %s", async (override, suggestion) => {
  const [key] = override.split("=");
  await expectError(loadConfig("laptop", [override]), "ERR_INVALID_SETTING", `override ${key}:`, `${suggestion}?`);
});

test("each invalid setting is reported with the file or override that set it", async () => {
  const directory = createTestDirectory({
    "base.yaml": "model: m\nsft: { data: d, epoks: 3, batchSize: 0 }",
    "child.yaml": "extends: base.yaml\nsft: { batchSize: many }",
  });
  const loading = loadConfig(join(directory, "child.yaml"), ["seed=0.5"]);
  const { message } = await expectError(loading, "ERR_INVALID_SETTING");
  expect(message.split("\n").sort()).toEqual([
    expect.stringMatching(/base\.yaml: sft\.epoks .*sft\.epochs/),
    expect.stringMatching(/child\.yaml: sft\.batchSize: .*"many"/),
    expect.stringMatching(/^override seed: .*integer.*0\.5/),
  ]);
});

test("a file that is absent, not YAML or its own parent is named", async () => {
  const directory = createTestDirectory({
    "bad.yaml": "model: [",
    "loop.yaml": "extends: loop.yaml",
    "empty.yaml": "",
  });
  for (const name of ["absent.yaml", "bad.yaml", "loop.yaml", "empty.yaml"]) {
    await expect(loadConfig(join(directory, name))).rejects.toThrow(`${join(directory, name)}: `);
  }
});

test.each(["latin1", "utf16le"] as const)("a recipe or its parent in %s is rejected by name", async (encoding) => {
  const text = 'model: m\nsft: { data: d }\nquality: { type: judge, model: j, rubric: "Précision" }';
  const directory = createTestDirectory({
    "parent.yaml": Buffer.from(text, encoding),
    "child.yaml": "extends: parent.yaml",
    "utf8.yaml": text,
  });
  for (const name of ["parent.yaml", "child.yaml"]) {
    await expectInputError(loadConfig(join(directory, name)), "parent.yaml: not valid UTF-8");
  }
  expect((await loadConfig(join(directory, "utf8.yaml"))).quality).toMatchObject({ rubric: "Précision" });
});

test("a served model keeps its name though a directory has it too, and the teacher's cache is a path", async () => {
  const overrides = [
    "data.teacher.url=http://127.0.0.1:1/v1",
    "data.teacher.model=./served",
    "data.cache=./calls.jsonl",
  ];
  const { data } = await loadConfig("quickstart", overrides);
  expect(data).toMatchObject({ teacher: { model: "./served" }, cache: join(process.cwd(), "calls.jsonl") });
});
