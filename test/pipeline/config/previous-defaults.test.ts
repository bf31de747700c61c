import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { parse, stringify } from "yaml";
import { loadConfig, run, writeAll } from "../../../src/index.ts";
import { expectError } from "../../expect-error.ts";
import { expectInputError } from "../../model/scratch.ts";
import { copyReleasedRuns } from "../../run/released-runs.ts";

const ENGLISH = "sentence-transformers/all-MiniLM-L6-v2";
const MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2";
const PREVIOUS = {
  rl: { reward: { version: 1, embedder: ENGLISH } },
  equivalence: { model: ENGLISH, threshold: 0.85 },
};
const CURRENT = { rl: { reward: { version: 2, embedder: MULTILINGUAL } }, equivalence: { model: MULTILINGUAL } };

/** The config as its user wrote it: without the defaults that the run's config.yaml lists. */
function createUserConfig(name: string) {
  const output = join(copyReleasedRuns(), name);
  const { equivalence, embedder, ...config } = parse(readFileSync(join(output, "config.yaml"), "utf8"));
  return { ...config, output, rl: { ...config.rl, reward: { semanticWeight: 0 } } };
}

test.each(["lora", "full"])("release 0.1.0's %s run resumes twice with that release's defaults", async (name) => {
  const config = createUserConfig(name);
  expect(await loadConfig(config)).toMatchObject(PREVIOUS);
  expect((await run({ config })).rl).toMatch(/step-000003$/);
  expect((await run({ config, overrides: ["rl.steps=4"] })).rl).toMatch(/step-000004$/);
  expect(await loadConfig(join(config.output, "config.yaml"))).toMatchObject(PREVIOUS);
});

test("an explicit setting takes precedence, and is rejected once RL has started", async () => {
  const config = createUserConfig("lora");
  await expectError(
    run({ config, overrides: ["rl.reward.version=2"] }),
    "ERR_OUTPUT_CONFLICT",
    "rl.reward.version was 1, and is now 2",
  );
});

test("the current defaults apply to a new output, a run without a checkpoint, and a newly added RL stage", async () => {
  const config = createUserConfig("full");
  expect(await loadConfig({ ...config, output: `${config.output}-new` })).toMatchObject(CURRENT);

  const storedFile = join(config.output, "config.yaml");
  const storedText = readFileSync(storedFile, "utf8");
  writeFileSync(storedFile, stringify({ ...parse(storedText), rl: undefined }));
  expect(await loadConfig(config)).toMatchObject(CURRENT);

  writeFileSync(storedFile, storedText);
  rmSync(join(config.output, "sft"), { recursive: true });
  expect(await loadConfig(config)).toMatchObject(CURRENT);
});

test("a file of drafts that was started with the previous default embedder resumes without naming it", async () => {
  const root = copyReleasedRuns();
  const options = {
    model: join(root, "lora"),
    prompts: join(root, "prompts.jsonl"),
    output: join(root, "drafts.jsonl"),
    n: 1,
    maxTokens: 16,
    local: { device: "cpu", threads: 1 },
  };
  await writeAll({ ...options, embedder: ENGLISH });
  expect(await writeAll(options)).toMatchObject({ written: 0, resumed: 4 });
  await expectInputError(writeAll({ ...options, embedder: MULTILINGUAL }), "another model, seed or settings");
});

test("a run that was started with the current defaults keeps them", async () => {
  const config = createUserConfig("full");
  const current = await loadConfig({ ...config, output: `${config.output}-new` });
  writeFileSync(join(config.output, "config.yaml"), stringify(current));
  expect(await loadConfig(config)).toMatchObject(CURRENT);
});
