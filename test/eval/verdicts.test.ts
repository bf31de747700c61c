// Remarks around a benchmark judge's scores must not change them.
import { expect, test } from "vitest";
import { parseVerdict } from "../../src/eval/benchmarks/arena-hard.ts";
import { parseMargin } from "../../src/eval/benchmarks/creative-matches.ts";
import { parseRubric } from "../../src/eval/benchmarks/creative-writing.ts";
import { parseCriterion } from "../../src/eval/benchmarks/writing-bench.ts";

test.each([
  "Vivid: 12\nDull: 4\n\nVivid: 3 images stand out.",
  "Turning point: 2 scenes in.\nVivid: 12\nDull: 4",
  "Vivid: 12 (imagery: 3)\nDull: 4, mostly the ending",
  "Vivid: 12/20\nDull: [4]\nImagery: 3/5\nScale: 0-20",
  "1. **Vivid**: 12\n2. dull: 4.",
  "Vivid: 12, Dull: 4",
  "Vivid: 12 for the harbour\r\nDull: 4\r\n",
])("Creative Writing's rubric reads 12 and 4 in %j", (reply) => {
  expect(parseRubric(reply, ["Vivid", "Dull"])).toEqual({ Vivid: 12, Dull: 4 });
});

test.each([
  [{ wit: "A0488++ (A0493 rambles)" }, -2],
  [{ wit: "A0493 rambles, so A0488 ++" }, -2],
  [{ wit: "A0493+ for plot + voice" }, 1],
  [{ chain_of_thought_reasoning: "I lean to A0493+++ on wit.", wit: "A0493+++" }, 3],
])("Creative Writing's match %j has the margin %d", (reply, expected) => {
  expect(parseMargin(JSON.stringify(reply))).toBe(expected);
});

test("Arena-Hard takes no verdict that contradicts the final verdict", () => {
  expect(parseVerdict("On style, [[B>A]]. My final verdict is [[A>B]], so Assistant [[A]] wins.")).toBe("A>B");
  expect(parseVerdict("My final verdict is [[A>B]].\n\n[[A>B]]")).toBe("A>B");
  expect(() => parseVerdict("My final verdict is [[A>B]]. On style alone: [[B>>A]]")).toThrow("after its final");
});

test("WritingBench reads only the score at the top level of one object", () => {
  expect(parseCriterion('{"score": 7, "reason": "so", "parts": {"score": 3}}\nImagery score: 2').score).toBe(7);
  expect(() => parseCriterion('{"score": 7}\n{"score": 3}')).toThrow("no valid JSON object");
});
