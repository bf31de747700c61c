import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { dedupeRows } from "../../src/data/dedupe/dedupe.ts";
import { Int32HashMap } from "../../src/data/dedupe/int32-hash-map.ts";
import { computeSketch } from "../../src/data/dedupe/minhash.ts";
import { computeShingles } from "../../src/data/dedupe/shingles.ts";
import { streamRows } from "../../src/data/read.ts";
import { listNgrams, tokenizeWords } from "../../src/method/text.ts";
import { mean, range, standardDeviation } from "../../src/util/numbers.ts";
import { createRandom } from "../../src/util/random.ts";

const random = createRandom("dedupe");
const randomWord = () => Math.floor(random() * 1e6).toString(36);
const randomCharacter = () => String.fromCharCode(0x4e00 + Math.floor(random() * 3000));
const randomWords = (count) => range(count).map(randomWord).join(" ");

/** The reference implementation, with sets of strings. */
const createShingleSet = (text) => new Set(listNgrams(tokenizeWords(text), [5]));
function computeJaccard(left, right) {
  const leftSet = createShingleSet(left);
  const rightSet = createShingleSet(right);
  return leftSet.intersection(rightSet).size / leftSet.union(rightSet).size;
}

/** Two texts of `length` tokens that differ in their last `changedCount` tokens. */
function createTextPair(length, changedCount, createToken = randomWord) {
  const shared = range(length - changedCount).map(createToken);
  return [0, 1].map(() =>
    [...shared, ...range(changedCount).map(createToken)].join(createToken === randomWord ? " " : ""),
  );
}

const createRows = (examples, file = "a") => examples.map((example, i) => ({ file, line: i + 1, example }));
const getOutcomes = async (examples, options = {}) =>
  (await Array.fromAsync(dedupeRows(createRows(examples), options))).map((row) => row.duplicate ?? "kept");

test("shingle counts match the method's word tokenizer", async () => {
  const pieces = fc.constantFrom("a", "B", "é", "7", " ", ", ", "\n", "雨", "の", "。");
  const property = fc.property(fc.array(pieces, { minLength: 20, maxLength: 80 }), (parts) => {
    const text = parts.join("");
    const { hashes, tokenCount } = computeShingles(text);
    expect([tokenCount, new Set(hashes).size]).toEqual([
      tokenizeWords(text).length,
      Math.max(createShingleSet(text).size, 1),
    ]);
  });
  await fc.assert(property, { seed: 1 });
});

test.each([
  [7, 1],
  [30, 4],
  [400, 60],
  [3000, 1000],
])("sketches of %i tokens estimate Jaccard as accurately as classic MinHash", (length, changedCount) => {
  const pairs = range(length > 1000 ? 40 : 200).map(() => createTextPair(length, changedCount));
  const expected = computeJaccard(...pairs[0]);
  const estimates = pairs.map((texts) => {
    const [a, b] = texts.map((text) => computeSketch(computeShingles(text).hashes, 0));
    return a.filter((value, bin) => value === b[bin]).length / 128;
  });
  const classicStandardError = Math.sqrt((expected * (1 - expected)) / 128);
  expect(Math.abs(mean(estimates) - expected)).toBeLessThan((3 * classicStandardError) / Math.sqrt(pairs.length));
  expect(standardDeviation(estimates)).toBeLessThan(1.2 * classicStandardError);
});

test.each([
  ["English", randomWord],
  ["Chinese", randomCharacter],
])("%s duplicates above the threshold are dropped, and texts below it are kept", async (_, createToken) => {
  const countDropped = async (changedCount, options) => {
    const answers = range(100).flatMap(() => createTextPair(204, changedCount, createToken));
    const examples = answers.map((answer) => ({ instruction: "Write", answer }));
    return (await getOutcomes(examples, options)).filter((outcome) => outcome === "near").length;
  };
  // Of 200 shingles, 10 changed leave a similarity of 0.90, and 40 changed 0.67.
  expect(await countDropped(10, {})).toBe(100);
  expect(await countDropped(40, {})).toBe(0);
  expect(await countDropped(40, { threshold: 0.5 })).toBe(100);
  expect(await countDropped(1, { threshold: 1 })).toBe(0);
});

test("the first duplicate is kept, the others refer to it, and skipped rows pass through", async () => {
  const answer = randomWords(60);
  const rows = createRows([
    { instruction: "A" },
    { instruction: "B", answer },
    { instruction: "C", answer: `“${answer.toUpperCase()}!”` },
  ]);
  const skipped = { file: "a", line: 4, reason: "no prompt" };
  expect(await Array.fromAsync(dedupeRows([...rows, skipped]))).toEqual([
    ...rows.slice(0, 2),
    { file: "a", line: 3, reason: "a copy of a:2", duplicate: "exact", of: { file: "a", line: 2 } },
    skipped,
  ]);
  await expect(Array.fromAsync(dedupeRows(rows, { threshold: 80 }))).rejects.toThrow("threshold");
});

test("rows that only share a prompt, a short answer or a turn are not duplicates", async () => {
  const longText = randomWords(500);
  const examples = [
    ...[randomWords(50), randomWords(50), "Yes.", "No."].map((answer) => ({ instruction: longText, answer })),
    { instruction: "Is it raining?", answer: "Yes." },
    ...["A", "B"].map((content) => ({
      instruction: "Go on",
      history: [{ role: "user", content: longText + content }],
    })),
    ...["A", "B"].map((system) => ({ instruction: "Go on", system })),
    ...["A poem on 🌙", "A poem on 🌞", "?", "!", "dog bites man", "man bites dog"].map((instruction) => ({
      instruction,
    })),
  ];
  expect(new Set(await getOutcomes(examples))).toEqual(new Set(["kept"]));
  expect(await getOutcomes(examples.slice(0, 3), { by: "prompt" })).toEqual(["kept", "exact", "exact"]);
});

test("the starter data has no duplicates, and none of its evaluation prompts", async () => {
  const exclude = streamRows("data/starter/eval-prompts.jsonl");
  const rows = await Array.fromAsync(dedupeRows(streamRows("data/starter/cold-start.jsonl"), { exclude }));
  expect(rows.length).toBeGreaterThan(300);
  expect(rows.filter((row) => row.reason)).toEqual([]);
});

describe("overlap with an evaluation set", () => {
  const longText = randomWords(60);
  const chinese = range(30).map(randomCharacter).join("");
  const exclude = createRows(
    [longText, chinese, "Write a story about a dog.", "Rain"].map((instruction) => ({ instruction })),
    "eval",
  );

  test.each([
    ["evaluation", { instruction: `${randomWords(300)} ${longText.replace(/ \w+ /, " other ")} ${randomWords(300)}` }],
    ["evaluation", { instruction: `请你${chinese}，谢谢` }],
    ["evaluation", { instruction: "write a story about a DOG" }],
    ["evaluation", { instruction: "rain!" }],
    ["evaluation", { instruction: "Again", history: [{ role: "user", content: longText }] }],
    ["kept", { instruction: "Write a story about a dog who sails to the moon." }],
    ["kept", { instruction: longText.slice(0, longText.length / 2) }],
  ])("%s (%#)", async (expected, example) => {
    expect(await getOutcomes([example], { exclude })).toEqual([expected]);
  });

  test("names the prompt", async () => {
    const [row] = await Array.fromAsync(dedupeRows(createRows([{ instruction: chinese }]), { exclude }));
    expect(row.reason).toBe("overlaps the evaluation prompt at eval:2");
  });
});

test("Int32HashMap agrees with Map", async () => {
  const entries = fc.array(fc.tuple(fc.oneof(fc.integer(), fc.nat(20)), fc.nat(1000)), { maxLength: 600, size: "max" });
  const property = fc.property(entries, (pairs) => {
    const table = new Int32HashMap();
    const map = new Map(pairs);
    for (const [key, value] of pairs) table.set(key, value);
    return pairs.every(([key]) => [key, key ^ 1].every((probe) => table.get(probe) === (map.get(probe) ?? -1)));
  });
  await fc.assert(property, { seed: 1 });
});
