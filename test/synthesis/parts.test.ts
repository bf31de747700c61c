import { setImmediate } from "node:timers/promises";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { findHardPrompts } from "../../src/synthesis/filter.ts";
import { mixRows } from "../../src/synthesis/mix.ts";
import { parsePlanReply, parseReasoningReply } from "../../src/synthesis/replies.ts";
import { dataSchema } from "../../src/synthesis/settings.ts";
import { mapConcurrentOrdered } from "../../src/synthesis/streams.ts";
import { formatCsv, formatJsonl, readAllExamples, writeTempFile } from "../data/helpers.ts";
import { createStories } from "./helpers.ts";

const answer = Array.from({ length: 25 }, (_, i) => `word${i}`).join(" ");
const example = { instruction: "Write about rain.", answer };

test.each([
  ["", "is empty or nearly so"],
  ["<plan>", "is empty or nearly so"],
  ["<plan></plan> Rain.", "is empty or nearly so"],
  ["I'm sorry, but I can't help with that.", "is a refusal"],
  ["I think so. ".repeat(20), "repeats itself"],
  ["Я начну с дождя и тишины.", "is not in the prompt's language"],
  ["First the <goal> and then the rest.", "holds the tag <goal>"],
  [`I will write: ${answer}`, "gives the whole answer away"],
  ["I can't just describe the weather.", undefined],
])("the reasoning %j: %s", (reply, failure) => {
  expect(parseReasoningReply(reply, example, DEFAULT_ASPECTS).failure).toBe(failure);
});

test("a tag around the reasoning is removed", () => {
  expect(parseReasoningReply("<response>\nStart small.\n</response>\n", example, [])).toEqual({
    value: "Start small.",
  });
});

test("a plan may have a code fence, labels, and keys in another case", () => {
  const reply = 'Sure!\n```json\n{"Goal": "Goal and audience: Calm a child", "note": 1}\n```';
  expect(parsePlanReply(reply, example, DEFAULT_ASPECTS.slice(0, 1))).toEqual({ value: { goal: "Calm a child" } });
});

test("an arbitrary response is rejected with a reason", async () => {
  await fc.assert(
    fc.property(fc.oneof(fc.string(), fc.json()), (reply) => {
      expect(parsePlanReply(reply, example, DEFAULT_ASPECTS).failure).toMatch(/JSON object|no text/);
    }),
    { seed: 1 },
  );
});

test("a prompt is hard if its best score is under the mean of all scores", () => {
  // The mean of all scores is 4. The mean of the best scores, 5.33, would select the second prompt too.
  expect(findHardPrompts([[1, 3], [2, 4], [5, 9], []])).toEqual({ hard: [true, false, false, false], meanScore: 4 });
  expect(findHardPrompts([[0.1], [0.1], [0.1]]).hard).toEqual([false, false, false]);
});

test("a sample is uniform and does not depend on the order of the file", async () => {
  const sampleIndices = async (rows: object[]) => {
    const settings = dataSchema.parse({ sources: { path: writeTempFile("rows.csv", formatCsv(rows)), sample: 100 } });
    const sampled = await Array.fromAsync(mixRows({ ...settings, seed: 0 }, {}));
    return sampled.map((row) => Number(row.example.answer.match(/\d+/)[0])).sort((a, b) => a - b);
  };
  const indices = await sampleIndices(createStories(1000));
  expect(indices).toHaveLength(100);
  expect(await sampleIndices(createStories(1000).reverse())).toEqual(indices);
  expect(Math.abs(indices[50] - 500)).toBeLessThan(150);
});

test("mapConcurrentOrdered limits concurrency, preserves order, and stops at the first failure", async () => {
  let activeCount = 0;
  let maxActiveCount = 0;
  let startedCount = 0;
  const items = Array.from({ length: 50 }, (_, i) => i);
  async function task(item: number) {
    maxActiveCount = Math.max(maxActiveCount, ++activeCount);
    for (let i = 0; i < 3 - (item % 3); i++) await setImmediate();
    activeCount--;
    return item;
  }
  expect(await Array.fromAsync(mapConcurrentOrdered(items, 4, task))).toEqual(items);
  expect(maxActiveCount).toBe(4);
  await expect(
    Array.fromAsync(mapConcurrentOrdered(items, 4, () => Promise.reject(new Error(`No ${startedCount++}`)))),
  ).rejects.toThrow("No 0");
  expect(startedCount).toBeLessThanOrEqual(4);
});

test("a dropped aspect's text does not become reasoning", async () => {
  const response = "<think>\n<goal>Calm</goal>\n<info>Rain</info>\nHmm.\n</think>\nDrip.";
  const file = writeTempFile("rows.jsonl", formatJsonl([{ prompt: "Write.", response }]));
  const [row] = await readAllExamples(file, { aspects: DEFAULT_ASPECTS.slice(1) });
  expect(row).toMatchObject({ plan: { info: "Rain" }, reasoning: "Hmm." });
});
