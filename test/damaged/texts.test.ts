// Fuzzes the parsers of model output: drafts and verdicts.
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { parseVerdict } from "../../src/eval/benchmarks/arena-hard.ts";
import { parseMargin } from "../../src/eval/benchmarks/creative-matches.ts";
import { parseRubric } from "../../src/eval/benchmarks/creative-writing.ts";
import { parseCriterion } from "../../src/eval/benchmarks/writing-bench.ts";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { LAYOUTS, listTags, parseDraft, parseStoredResponse, splitByTags } from "../../src/method/format.ts";
import { loadRenderer } from "../../src/model/chat/renderer.ts";
import { parseScore } from "../../src/scoring/scorers/judge.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { writeTinyTokenizer } from "../model/tiny-tokenizer.ts";

const createRangeCheck = (low: number, high: number) => (score: number) => score >= low && score <= high;
const NUMBERS = ["1", "8", "0", "25", ".", "-", "½", "e9", " ", "\n"];

/** Each parser, the parts that its replies are made of, and what must hold of a verdict. */
const JUDGES = {
  "a rubric judge": [
    parseScore,
    ["Score:", "Score: 7", "评分：", "/", "out of", "**", ...NUMBERS],
    createRangeCheck(1, 10),
  ],
  WritingBench: [
    parseCriterion,
    ["{", "}", '{"score":', '{"score":7}', ',"reason":', "[", '"', ...NUMBERS],
    ({ score, reason }) => Number.isInteger(score) && createRangeCheck(1, 10)(score) && typeof reason === "string",
  ],
  "Creative Writing's rubric": [
    parseRubric,
    ["Vivid:", "__proto__:", ":", "Score ", "[", "*", "- ", ...NUMBERS],
    (scores) => Object.values(scores).every(createRangeCheck(0, 20)),
  ],
  "Creative Writing's match": [
    parseMargin,
    ["{", "}", '{"a":', '{"a":"A0488+"}', '{"a":{"toString":1}}', '"A0493', "+", '"', "["],
    Number.isInteger,
  ],
  "Arena-Hard": [
    parseVerdict,
    ["[", "[[", "]]", "[A>B]", "A", "b", ">", "<", "="],
    (verdict) => /^(A(>>?|=|<<?)B|B(>>?|=|<<?)A)$/.test(verdict),
  ],
};

describe.each(Object.entries(JUDGES))("%s", (_, [parse, parts, isVerdict]) => {
  /** An expected rejection is a plain Error. Any other error type is a bug in the parser. */
  function getOutcome(reply: string) {
    try {
      return isVerdict(parse(reply)) ? "verdict" : "a wrong verdict";
    } catch (error) {
      return error.constructor === Error ? "reason" : error;
    }
  }

  test("any reply gives a verdict on the scale, or a reason", async () => {
    const part = fc.oneof({ arbitrary: fc.constantFrom(...parts), weight: 9 }, fc.string({ unit: "binary" }));
    const outcomes = (await fc.sample(fc.array(part), { seed: 1, numRuns: 1000 })).map((reply) =>
      getOutcome(reply.join("")),
    );
    expect(new Set(outcomes).add("reason")).toEqual(new Set(["verdict", "reason"]));
  });

  // A regular expression with catastrophic backtracking would time out.
  test("a reply that repeats one fragment gives a verdict or a reason", () => {
    for (const part of parts) {
      expect(["verdict", "reason"]).toContain(getOutcome(parts[0] + part.repeat(50_000)));
    }
  });
});

test("a fraction is not read as its numerator", () => expect(() => parseScore("Score: ½")).toThrow('no "Score:"'));

test.each(LAYOUTS)("any ids are a draft of the layout %s, well formed only if it has an answer", async (layout) => {
  const directory = createTestDirectory();
  await writeTinyTokenizer(directory, { style: "qwen3" });
  const format = { layout, aspects: DEFAULT_ASPECTS.slice(0, 1) };
  const renderer = await loadRenderer(directory, { format, addsTokens: true, date: "2025-01-01" });
  const { tokens, trained } = renderer.example({
    instruction: "Hi",
    plan: { goal: "雨" },
    reasoning: "R",
    answer: "A",
  });
  const id = fc.oneof(fc.nat(255), fc.integer({ min: 256, max: renderer.tokenizer.size + 2 }));
  const property = fc.property(fc.nat(trained.length), fc.nat(3), fc.array(id), (index, removed, added) => {
    const response = tokens.slice(trained[0]).toSpliced(index, removed, ...added);
    const { problem, answer } = renderer.parse(response, false);
    expect(problem || answer).toMatch(/\S/);
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test.each(["<think>", "<goal>", "<goal>x</goal>", "</think>", "<", " "])("a draft that loops on %j is read", (part) => {
  const format = { layout: "plan", aspects: DEFAULT_ASPECTS } as const;
  const text = `<think>${part.repeat(50_000)}`;
  expect(parseDraft(splitByTags(text, listTags(format)), format, true).problem).toBeDefined();
  expect(parseStoredResponse(text, DEFAULT_ASPECTS) !== undefined).toBe(part === "</think>");
});
