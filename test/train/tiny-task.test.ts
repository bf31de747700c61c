import { expect, test } from "vitest";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { getTinyRun, TINY_PROMPTS, TINY_THEMES } from "../tiny-task.ts";

test("the cold-started tiny model writes well-formed drafts whose plan determines the answer", async () => {
  const model = await getTinyRun();
  await using registry = new ModelRegistry();
  const { writer } = await registry.openGenerator(model);
  const drafts = await writer.sample({ instruction: TINY_PROMPTS[0] }, 32, { temperature: 1, maxTokens: 96, seed: 0 });
  const consistentDrafts = drafts.filter(
    ({ problem, plan, answer }) => !problem && answer.startsWith(TINY_THEMES[plan.goal.split(" ")[3]]),
  );
  expect(consistentDrafts.length).toBeGreaterThanOrEqual(26);
  expect(new Set(consistentDrafts.map(({ answer }) => answer.split(" ")[1])).size).toBe(4);
});
