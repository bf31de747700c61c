// A base model whose files the reader of release 0.1.0 interpreted differently: its runs must keep their token ids.
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { parse } from "yaml";
import { embed, exportModel, run } from "../../src/index.ts";
import { computeFileDigests } from "../../src/pipeline/file-digests.ts";
import { readMetrics } from "../../src/run/metrics.ts";
import { computeMaxDifference, createOutputPath, runModel } from "../export/helpers.ts";
import { createTestDirectory, editJson, expectInputError } from "../model/scratch.ts";
import { copyReleasedRuns, EXPECTED } from "../run/released-runs.ts";
import { createModelVariant } from "../scoring/helpers.ts";
import { writeTinyModel } from "../tiny-model.ts";
import { createTinyConfig } from "../tiny-task.ts";

const readJson = (path: string) => JSON.parse(readFileSync(path, "utf8"));
const BASE_PATH = `hub/models--dpwriter-test--tiny/snapshots/${"0".repeat(40)}`;
const CONFIG_TOKENS = { 900: { content: "<tool>" }, 901: { content: "<think>" }, 902: { content: "</think>" } };

/** Applies edits that release 0.1.0 ignored, so the stored runs are what it would have written for the edited model. */
function copyRunsWithEditedBase() {
  const root = copyReleasedRuns();
  const base = join(root, BASE_PATH);
  editJson(join(base, "config.json"), (config) => Object.assign(config, { auto_map: { AutoModel: "my.Class" } }));
  editJson(join(base, "tokenizer_config.json"), (settings) => {
    // As an added token, "o" would split most of the data's words.
    settings.added_tokens_decoder = { 111: { content: "o" }, ...CONFIG_TOKENS };
  });
  return root;
}

test("a run of release 0.1.0 resumes with that release's losses, and its new checkpoints keep the version", async () => {
  const root = copyRunsWithEditedBase();
  const output = join(root, "full");
  const digests = await computeFileDigests(join(root, BASE_PATH));
  editJson(join(output, "sft/stage.json"), ({ settings }) =>
    Object.assign(settings, { "digest of the base model": digests }),
  );
  const result = await run({ config: join(output, "config.yaml") });
  const resumedLosses = (await readMetrics(join(output, "sft"))).slice(110).map(({ loss }) => loss);
  expect(resumedLosses).toEqual(EXPECTED.full.resumedLosses.map((loss) => expect.closeTo(loss, 4)));
  expect(readJson(join(result.rl, "checkpoint.json")).readerVersion).toBe(1);
  await expectInputError(runModel(join(root, BASE_PATH)), "auto_map");
});

test.each(["peft", "merged"] as const)("a run of release 0.1.0 and its %s export keep their ids", async (format) => {
  const expected = await runModel(join(copyReleasedRuns(), "lora"));
  const model = join(copyRunsWithEditedBase(), "lora");
  const { output } = await exportModel({ model, format, output: await createOutputPath() });
  // As release 0.1.0 wrote the record.
  editJson(join(output, "dpwriter.json"), (record) => delete record.trained.readerVersion);
  for (const actual of [await runModel(model), await runModel(output)]) {
    expect(actual.tokens).toEqual(expected.tokens);
    expect(computeMaxDifference(actual.logprobs, expected.logprobs)).toBeLessThan(1e-3);
  }
});

test("a run of release 0.1.0 still opens helper models that have auto_map", async () => {
  const edits = { "config.json": { auto_map: { AutoModel: "my.Class" } } };
  const embedder = await createModelVariant("bert", edits);
  const classifier = await createModelVariant("deberta", edits);
  const root = copyRunsWithEditedBase();
  const prompts = join(root, "prompts.jsonl");
  const equivalence = { type: "classifier", model: classifier, tokenizer: classifier };
  const quality = { type: "fluency" };
  const stored = parse(readFileSync(join(root, "lora/config.yaml"), "utf8"));
  const evaluation = { benchmark: "custom", prompts, samples: 2, maxTokens: 64, embedder, equivalence, quality };
  const config = { ...stored, output: join(root, "lora"), eval: [evaluation] };
  const digests = await computeFileDigests(join(root, BASE_PATH));
  for (const stage of ["sft", "rl"]) {
    editJson(join(config.output, stage, "stage.json"), ({ settings }) => {
      if ("digest of the base model" in settings) settings["digest of the base model"] = digests;
    });
  }
  await run({ config });
  expect(existsSync(join(config.output, "eval/custom/result.json"))).toBe(true);
  await expectInputError(embed({ texts: ["rain"], embedder }), "auto_map");
});

test("a new run and its exports use the ids of added_tokens_decoder", async () => {
  const model = await writeTinyModel({ directory: createTestDirectory(), paddingRowCount: 8 });
  editJson(join(model, "tokenizer_config.json"), (settings) => {
    settings.added_tokens_decoder = CONFIG_TOKENS;
  });
  const config = await createTinyConfig({ model, limits: { responseTokens: 512 }, sft: { steps: 1 }, rl: undefined });
  const { output } = await run({ config });
  const expected = await runModel(output);
  // 256 bytes and 3 special tokens come first.
  expect(["<tool>", "<think>", "<goal>"].map(expected.renderer.tokenizer.idOf)).toEqual([259, 260, 262]);
  for (const format of ["peft", "merged"] as const) {
    const actual = await runModel(
      (await exportModel({ model: output, format, output: await createOutputPath() })).output,
    );
    expect(actual.tokens).toEqual(expected.tokens);
    expect(computeMaxDifference(actual.logprobs, expected.logprobs)).toBeLessThan(1e-3);
  }
});
