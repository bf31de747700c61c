import { existsSync, readdirSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { dryRun, evaluate, exportModel, openPolicy, run, write } from "../../src/index.ts";
import { scanTensorFile } from "../../src/model/checkpoint/tensor-scan.ts";
import { writeSafetensors } from "../../src/model/safetensors/tensors.ts";
import { readMetrics } from "../../src/run/metrics.ts";
import { computeFileChecksum } from "../../src/util/checksums.ts";
import { createTestDirectory, editJson, expectInputError } from "../model/scratch.ts";
import { createSftConfig, local, zeroBlock } from "../storage/helpers.ts";
import { createTinyConfig, getTinyTask } from "../tiny-task.ts";
import { collectWarnings, createRlConfig, listCheckpointNames, readStageOutcome } from "../train/helpers.ts";
import { copyReleasedRuns } from "./released-runs.ts";

const QUICK_RL = { steps: 1, promptsPerStep: 1, groupSize: 2, method: "grpo" };

test("a file's checksum is the standard CRC-32, across chunks", async () => {
  const directory = createTestDirectory({ short: "123456789", long: Buffer.alloc(2 ** 23 + 1, "abc") });
  // The catalogued check value, and Python's zlib.crc32.
  expect(await computeFileChecksum(join(directory, "short"))).toBe("cbf43926");
  expect(await computeFileChecksum(join(directory, "long"))).toBe("ed1f8f0d");
});

test("every reader rejects a checkpoint with one flipped bit", async () => {
  const config = await createSftConfig({ saveEvery: 1 });
  const { output: model, sft } = await run({ config });
  const path = join(sft, "weights.safetensors");
  const bytes = readFileSync(path);
  bytes[bytes.length - 4] ^= 1;
  writeFileSync(path, bytes);

  const message = /step-000002.weights.safetensors is damaged.*Name an earlier checkpoint/;
  const { prompts } = await getTinyTask();
  await expectInputError(write({ model, prompt: "write", local }), message);
  await expectInputError(exportModel({ model, format: "peft", output: createTestDirectory() }), message);
  await expectInputError(evaluate({ model, benchmark: "custom", prompts, embedder: false, local }), message);
  await expectInputError(openPolicy({ model: sft, local }), message);
  await expectInputError(run({ config: await createRlConfig(QUICK_RL, { model }) }), message);
});

test.each([
  ["weights.safetensors", zeroBlock],
  ["optimizer.safetensors", zeroBlock],
  ["weights.safetensors", (path) => truncateSync(path, 100)],
  ["checkpoint.json", rmSync],
  ["checkpoint.json", (path) => editJson(path, (metadata) => Object.assign(metadata, { date: "2020-01-01" }))],
])("a resume with a damaged %s falls back, and ends as an intact run does", async (name, damage) => {
  const intact = await createSftConfig({ steps: 3 });
  const config = await createSftConfig({ saveEvery: 1 });
  await run({ config: intact });
  const { sft } = await run({ config });
  damage(join(sft, name));
  const { warnings, onProgress } = collectWarnings();
  await run({ config, overrides: ["sft.steps=3"], onProgress });
  expect(warnings).toEqual([expect.stringContaining("damaged-step-000002")]);
  expect(existsSync(join(config.output, "sft/damaged-step-000002/optimizer.safetensors"))).toBe(true);
  expect(await readStageOutcome(config, "sft")).toEqual(await readStageOutcome(intact, "sft"));
});

test("a resume with no intact checkpoint is rejected and moves nothing", async () => {
  const config = await createSftConfig({ saveEvery: 1 });
  await run({ config });
  for (const name of listCheckpointNames(config, "sft"))
    zeroBlock(join(config.output, "sft", name, "weights.safetensors"));
  await expectInputError(run({ config, overrides: ["sft.steps=3"] }), "No earlier checkpoint is intact");
  expect(listCheckpointNames(config, "sft")).toEqual(["step-000001", "step-000002"]);
});

test("a dry run falls back from an unparseable checkpoint.json, and moves nothing", async () => {
  const config = await createSftConfig({ saveEvery: 1 });
  const { sft } = await run({ config });
  truncateSync(join(sft, "checkpoint.json"), 20);
  expect((await dryRun({ config })).sft.steps).toBe(2);
  expect(listCheckpointNames(config, "sft")).toEqual(["step-000001", "step-000002"]);
  truncateSync(join(config.output, "sft/step-000001/checkpoint.json"), 20);
  await expectInputError(dryRun({ config }), "checkpoint.json");
});

test("a finished stage needs no optimizer state", async () => {
  const config = await createSftConfig({ saveEvery: 1 });
  const { sft } = await run({ config });
  rmSync(join(sft, "optimizer.safetensors"));
  await run({ config });
  expect(readdirSync(sft).sort()).toEqual(["checkpoint.json", "weights.safetensors"]);
});

test("RL's damaged reference is trained again, and RL resumes", async () => {
  const sft = { batchSize: 1, steps: 2, saveEvery: 1 };
  const config = await createTinyConfig({
    sft,
    rl: QUICK_RL,
    format: { layout: "answer" },
    limits: { responseTokens: 48 },
  });
  const first = await run({ config });
  const expected = await readStageOutcome(config, "sft");
  zeroBlock(join(first.sft, "weights.safetensors"));
  expect((await run({ config, overrides: ["rl.steps=2"] })).rl).toBe(join(config.output, "rl/step-000002"));
  expect(await readStageOutcome(config, "sft")).toEqual(expected);
});

test.each(["lora/rl/step-000002", "full/sft/step-000110"])(
  "zeroed blocks are found in release 0.1.0's %s, which has no checksums",
  async (checkpoint) => {
    const directory = join(copyReleasedRuns(), checkpoint);
    const path = join(directory, "weights.safetensors");
    const intact = readFileSync(path);
    for (let blockIndex = 0; blockIndex < Math.floor(statSync(path).size / 4096); blockIndex++) {
      writeFileSync(path, intact);
      zeroBlock(path, blockIndex);
      // The spare rows of the embeddings are zero already.
      if (readFileSync(path).equals(intact)) continue;
      await expectInputError(exportModel({ model: directory, format: "merged", output: createTestDirectory() }), path);
    }
  },
);

test("without checksums, rows of zeros are accepted and a NaN is not", async () => {
  const path = join(createTestDirectory(), "weights.safetensors");
  const data = new Float32Array(4 * 2048).fill(1).fill(0, 2048, 3 * 2048);
  await writeSafetensors(path, [{ name: "rows", shape: [4, 2048], data }]);
  await expect(scanTensorFile(path)).resolves.toBeUndefined();
  await writeSafetensors(path, [{ name: "rows", shape: [4, 2048], data: data.with(7, Number.NaN) }]);
  await expectInputError(scanTensorFile(path), "value 7 of rows is not finite");
});

test("a resume drops the rows of metrics.jsonl in a zeroed block", async () => {
  const config = await createSftConfig({ steps: 3 });
  await run({ config });
  const path = join(config.output, "sft/metrics.jsonl");
  const bytes = readFileSync(path);
  const secondRowOffset = bytes.indexOf("\n") + 1;
  writeFileSync(path, bytes.fill(0, secondRowOffset + 5, secondRowOffset + 15));
  await run({ config, overrides: ["sft.steps=4"] });
  expect((await readMetrics(join(config.output, "sft"))).map(({ step }) => step)).toEqual([1, 3, 4]);
});
