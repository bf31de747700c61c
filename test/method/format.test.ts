import * as fc from "fast-check";
import { expect, test } from "vitest";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import {
  formatResponse,
  getPlannedAspects,
  joinSegments,
  LAYOUTS,
  listTags,
  parseDraft,
  parseStoredResponse,
  splitByTags,
} from "../../src/method/format.ts";
import { SEEDED } from "./helpers.ts";

const FORMAT = { layout: "plan+reasoning", aspects: DEFAULT_ASPECTS } as const;
const text = fc
  .oneof(fc.string({ unit: "grapheme" }), fc.constantFrom("a <goal> typed", "</think>", "Goal and audience: twice"))
  .map((value) => value.trim() || "x");
const rendered = fc
  .record({
    layout: fc.constantFrom(...LAYOUTS),
    aspects: fc.shuffledSubarray(DEFAULT_ASPECTS, { minLength: 1 }),
    language: fc.constantFrom("en", "zh"),
    texts: fc.array(text, { minLength: 7, maxLength: 7 }),
  })
  .map(({ language, texts: [reasoning, answer, ...plans], ...format }) => {
    const plan = Object.fromEntries(getPlannedAspects(format).map(({ tag }, i) => [tag, plans[i]]));
    const sections = { plan, reasoning: format.layout.endsWith("reasoning") ? reasoning : "", answer };
    return { format, parts: sections, pieces: formatResponse(sections, format, language).flat() };
  });

test("the format is the paper's", () => {
  const format = { ...FORMAT, aspects: DEFAULT_ASPECTS.slice(0, 2) };
  const sections = { plan: { goal: "G", info: "I" }, reasoning: "R", answer: "A" };
  expect(["en", "zh"].map((language) => joinSegments(formatResponse(sections, format, language).flat()))).toEqual([
    "<think>\n<goal>Goal and audience: G</goal>\n<info>Information and perspective: I</info>\nR\n</think>\nA",
    "<think>\n<goal>目标与受众：G</goal>\n<info>信息与视角：I</info>\nR\n</think>\nA",
  ]);
});

test("what is written is read back, typed tags included", async () => {
  const property = fc.property(rendered, ({ format, parts: sections, pieces: segments }) => {
    expect(parseDraft(segments, format, false)).toEqual({ ...sections, cut: false });
  });
  await fc.assert(property, SEEDED);
});

test("a lost, doubled or swapped tag breaks the format", async () => {
  const tagged = rendered.filter(({ format }) => format.layout !== "answer");
  const property = fc.property(tagged, fc.nat(), ({ format, pieces: segments }, n) => {
    const positions = segments.flatMap((piece, i) => (typeof piece === "string" ? [] : i));
    const [i, j] = [n, n + 1].map((k) => positions[k % positions.length]);
    const damaged = [
      segments.toSpliced(i, 1),
      segments.toSpliced(i, 0, segments[i]),
      segments.with(i, segments[j]).with(j, segments[i]),
    ];
    for (const each of damaged) expect(parseDraft(each, format, false).problem).toMatch(/missing|out of place/);
  });
  await fc.assert(property, SEEDED);
});

test("a response truncated before its answer is malformed, and one truncated inside it is not", async () => {
  const property = fc.property(rendered, fc.nat(), ({ format, parts: sections, pieces: segments }, n) => {
    expect(parseDraft(segments.slice(0, n % segments.length), format, true).problem).toBeDefined();
    expect(parseDraft(segments, format, true)).toEqual({ ...sections, cut: true });
  });
  await fc.assert(property, SEEDED);
});

test("a response is well formed if and only if it has every tag once and in order", async () => {
  const format = { ...FORMAT, aspects: DEFAULT_ASPECTS.slice(0, 2) };
  const expectedTags = ["<think>", "<goal>", "</goal>", "<info>", "</info>", "</think>"];
  const tagLists = fc.oneof(
    fc.constant(expectedTags),
    fc.subarray(expectedTags),
    fc.shuffledSubarray(expectedTags, { minLength: expectedTags.length }),
    fc
      .tuple(fc.nat(expectedTags.length), fc.constantFrom(...expectedTags))
      .map(([index, tag]) => expectedTags.toSpliced(index, 0, tag)),
  );
  const outcomes = new Set<boolean>();
  const property = fc.property(tagLists, fc.stringMatching(/^[a-z][a-z \n]*$/), (tags, filler) => {
    const response = tags.map((tag) => tag + filler).join("");
    const isWellFormed = parseDraft(splitByTags(response, listTags(format)), format, false).problem === undefined;
    expect(isWellFormed).toBe(tags.join() === expectedTags.join());
    outcomes.add(isWellFormed);
  });
  await fc.assert(property, SEEDED);
  expect(outcomes).toEqual(new Set([true, false]));
});

test("any mixture of tags and text is split without loss", async () => {
  const tags = listTags(FORMAT);
  const property = fc.property(fc.array(fc.oneof(fc.constantFrom(...tags), fc.string()), { maxLength: 30 }), (bits) => {
    const segments = splitByTags(bits.join(""), tags);
    expect(joinSegments(segments)).toBe(bits.join(""));
    expect(segments.flatMap((piece) => piece.tag ?? [])).toEqual(bits.filter((bit) => tags.includes(bit)));
  });
  await fc.assert(property, SEEDED);
});

test.each([
  ["Sure! <think><goal>g</goal></think>a", "text before <think>"],
  ["<think><goal>Goal and audience: </goal></think>a", "<goal> is empty"],
  ["<think><goal>g</goal></think> ", "no answer"],
  ["<think><goal>g</goal></think>a<goal>", "<goal> is out of place"],
])("%s: %s", (response, problem) => {
  const format = { ...FORMAT, aspects: DEFAULT_ASPECTS.slice(0, 1) };
  expect(parseDraft(splitByTags(response, listTags(format)), format, false).problem).toBe(problem);
});

test("stored text is read past a sentence before the plan", () => {
  const sections = parseStoredResponse("<think>First a plan.\n<goal>g</goal>\nwhy</think>story", DEFAULT_ASPECTS);
  expect(sections).toEqual({ plan: { goal: "g" }, reasoning: "why", answer: "story" });
  expect(parseStoredResponse("<think>never closed", DEFAULT_ASPECTS)).toBeUndefined();
});
