import { join } from "node:path";
import { describe, expect, test, vi } from "vitest";
import { z } from "zod";
import { dataConfigSchema } from "../../src/pipeline/config/schema.ts";
import { assertResumeCompatible } from "../../src/pipeline/resume-settings.ts";
import { run } from "../../src/pipeline/run.ts";
import { defineFormat } from "../../src/run/migrations.ts";
import { validate } from "../../src/util/validation.ts";
import { expectError } from "../expect-error.ts";
import { createTestDirectory, editJson } from "../model/scratch.ts";
import { copyReleasedRuns } from "./released-runs.ts";

describe("a stored format", () => {
  const format = defineFormat(z.strictObject({ rowCount: z.int(), shuffle: z.boolean() }), [
    ({ rows, ...record }) => ({ ...record, rowCount: (rows as unknown[]).length }),
    (record) => ({ ...record, shuffle: false }),
  ]);
  const parseRecord = (record) => validate(record, format.schema, "record.json");

  test("applies the migrations after the record's version, in order", () => {
    expect(format.version).toBe(3);
    expect(parseRecord({ version: 1, rows: ["a", "b"] })).toEqual({ rowCount: 2, shuffle: false });
    expect(parseRecord({ version: 2, rowCount: 5 })).toEqual({ rowCount: 5, shuffle: false });
    expect(parseRecord({ version: 3, rowCount: 5, shuffle: true })).toEqual({ rowCount: 5, shuffle: true });
  });

  test.each([4, 0, 1.5, "1", undefined])("rejects version %s", (version) => {
    expect(() => parseRecord({ version })).toThrow(
      "record.json: version: this release of dpwriter reads version 1 or 2",
    );
  });

  test("names the file if a record is malformed", () => {
    expect(() => parseRecord({ version: 1 })).toThrow("record.json: cannot migrate from version 1 to version 3");
    expect(() => parseRecord({ version: 2, rowCount: "5" })).toThrow("record.json: rowCount");
  });
});

describe("a run that predates some settings", () => {
  function createOlderRun() {
    const output = join(copyReleasedRuns(), "lora");
    editJson(join(output, "sft/stage.json"), ({ settings }) => delete settings.sft.betas);
    editJson(join(output, "rl/best/stage.json"), ({ settings }) => delete settings.rl.validation.topP);
    editJson(join(output, "rl/stage.json"), ({ settings }) => {
      delete settings.rl.formatWeight;
      delete settings.rl.reward.threshold;
      delete settings.equivalence;
    });
    return join(output, "config.yaml");
  }

  test("resumes while they have their defaults", async () => {
    expect((await run({ config: createOlderRun() })).rl).toMatch(/step-000003$/);
  });

  test.each([
    ["rl.formatWeight=2", "rl.formatWeight was 1, and is now 2"],
    ["equivalence.threshold=0.5", "equivalence.threshold was 0.85, and is now 0.5"],
    ["rl.validation.topP=1", "rl.validation.topP was 0.8, and is now 1"],
    ["rl.promptsPerUpdate=1", "rl.promptsPerUpdate was unset, and is now 1"],
    ["rl.groupSize=null", "rl.groupSize was 4, and is now 8"],
  ])("does not resume with %s", async (override, message) => {
    await expectError(run({ config: createOlderRun(), overrides: [override] }), "ERR_OUTPUT_CONFLICT", message);
  });
});

describe("a stage's record", () => {
  const createConfig = (settings) => dataConfigSchema.parse({ output: "run", ...settings });
  const resumeStage = (storedSettings, config, settings, assertCompatible = assertResumeCompatible) =>
    assertCompatible(
      join(createTestDirectory({ "stage.json": { version: 1, settings: storedSettings } }), "stage.json"),
      config,
      settings,
      true,
    );

  test("takes defaults inside lists and unions, and none inside extraBody", async () => {
    const scorer = { type: "judge", model: { url: "http://localhost/v1" } };
    const stored = { quality: { type: "sum", parts: [{ weight: 1, scorer }] } };
    const config = createConfig(stored);
    await expect(resumeStage(stored, config, { quality: config.quality })).resolves.toBeUndefined();
    config.quality.parts[0].scorer.model.extraBody.device = "fast";
    const changed = resumeStage(stored, config, { quality: config.quality });
    await expectError(
      changed,
      "ERR_OUTPUT_CONFLICT",
      'quality.parts.0.scorer.model.extraBody.device was unset, and is now "fast"',
    );
  });

  test("takes the defaults of the data stage's format from the config's", async () => {
    const config = createConfig({ data: {} });
    const settings = { data: { format: config.format, attempts: config.data.attempts } };
    await expect(resumeStage({ data: { format: {} } }, config, settings)).resolves.toBeUndefined();
  });

  test("ignores a model's device, but not its name", async () => {
    const stored = { quality: { type: "fluency" }, embedder: "owner/a" };
    const settings = { quality: { type: "fluency", device: "cpu" }, embedder: { model: "owner/a", device: "cuda:1" } };
    await expect(resumeStage(stored, createConfig({}), settings)).resolves.toBeUndefined();
    settings.embedder.model = "owner/b";
    await expectError(
      resumeStage(stored, createConfig({}), settings),
      "ERR_OUTPUT_CONFLICT",
      'embedder was "owner/a", and is now "owner/b"',
    );
  });

  test("takes a migration's value over the default", async () => {
    vi.resetModules();
    vi.doMock("../../src/run/migrations.ts", async (importOriginal) => ({
      ...(await importOriginal()),
      STAGE_MIGRATIONS: [({ settings }) => ({ settings: { ...settings, rl: { ...settings.rl, formatWeight: 0 } } })],
    }));
    const { assertResumeCompatible: assertCompatible } = await import("../../src/pipeline/resume-settings.ts");
    vi.doUnmock("../../src/run/migrations.ts");
    const resumeWith = (rl) => {
      const config = createConfig({ rl });
      return resumeStage({ rl: {} }, config, { rl: config.rl }, assertCompatible);
    };
    await expectError(resumeWith({}), "ERR_OUTPUT_CONFLICT", "rl.formatWeight was 0, and is now 1");
    await expect(resumeWith({ formatWeight: 0 })).resolves.toBeUndefined();
  });
});
