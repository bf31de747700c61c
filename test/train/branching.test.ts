import { expect, test } from "vitest";
import { dryRun } from "../../src/pipeline/dry-run.ts";
import { run } from "../../src/pipeline/run.ts";
import { loadUserMethod, openMethod } from "../../src/train/choose-method.ts";
import { METHODS, rlSchema, shouldBranch } from "../../src/train/settings.ts";
import { expectError } from "../expect-error.ts";
import { createTinyConfig } from "../tiny-task.ts";
import { readStageMetrics, writeSiblingFile } from "./helpers.ts";

const reward = ({ samples }) => samples.map(({ quality }) => quality);

test.each(METHODS)("shouldBranch gives the same result for %s before and after the method is opened", async (name) => {
  const settings = rlSchema.parse({ method: name, reward: { semanticWeight: 0 } });
  const registry = { options: {}, openEquivalence: async () => ({}) };
  const method = await openMethod({ registry, models: {}, userFunctions: {} }, settings);
  expect(shouldBranch(settings)).toBe(method.branches);
});

test.each([
  ["a reward function overrides rl.method", "dpwriter", undefined, reward, false],
  ["a method object overrides rl.method", "grpo", undefined, { reward, branches: true }, true],
  ["enabled=true overrides a reward function", "grpo", true, reward, true],
  ["enabled=false overrides a method object", "dpwriter", false, { reward, branches: true }, false],
])("shouldBranch: %s", async (_, name, enabled, method, expected) => {
  const settings = rlSchema.parse({ method: name, branching: { enabled } });
  expect(shouldBranch(settings, await loadUserMethod({ method }, settings))).toBe(expected);
});

test("a branching module with a layout that has no plan is rejected by a dry run and before the cold start", async () => {
  const config = await createTinyConfig({ format: { layout: "answer" } });
  config.rl.method = writeSiblingFile(config, "method.mjs", "export default { reward: () => [], branches: true };");
  await expectError(dryRun({ config }), "ERR_INVALID_SETTING", "format.layout=answer", "rl.branching.enabled");
  await expectError(run({ config }), "ERR_INVALID_SETTING", "format.layout=answer", "rl.branching.enabled");
  expect(await readStageMetrics(config, "sft")).toEqual([]);
});
