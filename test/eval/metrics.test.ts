import { readFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { describe, expect, it } from "vitest";
import { parseVerdict } from "../../src/eval/benchmarks/arena-hard.ts";
import { parseMargin } from "../../src/eval/benchmarks/creative-matches.ts";
import { parseRubric } from "../../src/eval/benchmarks/creative-writing.ts";
import { computeUtility, quantizeReward } from "../../src/eval/benchmarks/novelty-bench.ts";
import { formatPythonDict } from "../../src/eval/benchmarks/python.ts";
import { computeRatings, computeTrueSkill } from "../../src/eval/benchmarks/rating.ts";
import { computeControlledWinRates, countMarkdown } from "../../src/eval/benchmarks/style-control.ts";
import { parseCriterion } from "../../src/eval/benchmarks/writing-bench.ts";
import { diversity } from "../../src/eval/diversity.ts";
import { partitionAnswers } from "../../src/eval/harness/group-metrics.ts";
import { summarizeModels } from "../../src/eval/summary.ts";
import { foldUnicode, listNgrams, tokenizeWords } from "../../src/method/text.ts";
import { computeLexicalDiversity } from "../../src/metrics/lexical.ts";
import { bootstrapMean } from "../../src/metrics/statistics.ts";
import { html } from "../../src/pipeline/compare/report/html.ts";
import { markRepeats } from "../../src/pipeline/compare/report/repeats.ts";
import { range, standardDeviation } from "../../src/util/numbers.ts";
import { createRandom, sampleGaussian } from "../../src/util/random.ts";
import { expectError } from "../expect-error.ts";
import { createDirectoryWith, toJsonLines } from "./benchmarks.ts";

const reference = JSON.parse(readFileSync(new URL("reference.json", import.meta.url), "utf8"));
const edgeCaseText = fc.string({
  unit: fc.constantFrom(..."abAB  ''’.\n雨天𠀀😀İΣé\u0301ก1_", "\ud800"),
  maxLength: 60,
});

describe("lexical metrics", () => {
  it("count the words and n-grams that the reward counts", async () => {
    const property = fc.property(
      fc.array(fc.oneof(edgeCaseText, fc.string({ unit: "binary" })), { minLength: 1 }),
      (answers) => {
        const expected = [1, 2, 3, 4].map((n) => {
          const ngrams = answers.flatMap((answer) => listNgrams(tokenizeWords(foldUnicode(answer)), [n]));
          return (100 * new Set(ngrams).size) / ngrams.length;
        });
        const { distinct1, distinct2, distinct3, distinct4, words } = computeLexicalDiversity(answers);
        expect([distinct1, distinct2, distinct3, distinct4]).toEqual(expected);
        expect(words).toBe(answers.map(foldUnicode).flatMap(tokenizeWords).length / answers.length);
      },
    );
    await fc.assert(property, { seed: 1, numRuns: 500 });
  });

  it("distinguish 60,000 words, and give EAD by its formula", () => {
    const { distinct1, ead } = computeLexicalDiversity([
      range(60_000)
        .map((i) => i.toString(36))
        .join(" "),
    ]);
    expect(distinct1).toBe(100);
    expect(ead).toBeCloseTo(6e6 / (50_257 * (1 - (50_256 / 50_257) ** 60_000)), 6);
  });

  it("are the same from lists, rows and a spreadsheet", async () => {
    const groups = [
      { prompt: "a", answers: ["one two", "two three"] },
      { prompt: "b", answers: ["雨停了", "雨来了"] },
    ];
    const rows = [0, 1].flatMap((i) => groups.map(({ prompt, answers }) => ({ prompt, response: answers[i] })));
    const csv = `\ufeffPrompt;Answer\r\n${rows.map((row) => Object.values(row).join(";")).join("\r\n")}`;
    const files = { "lists.jsonl": toJsonLines(groups), "rows.jsonl": toJsonLines(rows), "sheet.csv": csv };
    const directory = await createDirectoryWith(files);
    const expected = await diversity({ texts: groups });
    expect(expected.metrics.distinct1.value).toBeCloseTo((75 + 400 / 6) / 2);
    for (const name of Object.keys(files)) expect(await diversity({ texts: join(directory, name) })).toEqual(expected);
    await expectError(diversity({ texts: [{ prompt: "a", answers: ["x"] }] }), "ERR_INVALID_INPUT", "two");
  });
});

describe("fits", () => {
  it("style control matches scikit-learn", () => {
    const rates = computeControlledWinRates(reference.style.battles, 3);
    for (const [i, rate] of rates.entries()) expect(rate).toBeCloseTo(reference.style.winRates[i], 6);
  });

  it("style control handles a constant feature and a model that always wins", () => {
    const battles = range(6).map((i) => ({ model: i % 2, count: 2, winRate: i % 2 || 0.5, features: [0.1, 0] }));
    expect(computeControlledWinRates(battles, 2)).toEqual([expect.closeTo(0.5, 4), expect.closeTo(1, 4)]);
  });

  it("the rating matches the trueskill package", () => {
    for (const [name, { mu, sigma }] of computeTrueSkill(reference.rating.matches)) {
      expect([mu, sigma]).toEqual(reference.rating.skills[name].map((value: number) => expect.closeTo(value, 3)));
    }
    expect(computeTrueSkill([{ a: "x", b: "y", margin: 1 }]).get("x")?.mu).toBeCloseTo(1401.863, 3);
  });

  it("anchors fix the rating's scale", () => {
    const ratings = computeRatings([{ a: "deepseek/deepseek-r1", b: "meta-llama/llama-3.2-1b-instruct", margin: 30 }]);
    expect([...ratings.values()]).toEqual([expect.closeTo(1500), expect.closeTo(200)]);
  });

  it("the bootstrap agrees with the normal interval, and pairing detects a small constant difference", () => {
    const random = createRandom(1);
    const values = range(400).map(() => sampleGaussian(random));
    const { low, high } = bootstrapMean(values);
    expect((high - low) / ((2 * 1.96 * standardDeviation(values)) / 20)).toBeCloseTo(1, 1);
    const createModelResults = (gain: number) => ({
      model: `${gain}`,
      perPrompt: values.map((value, i) => ({ id: `${i}`, values: { score: value + gain } })),
    });
    const { score } = summarizeModels([createModelResults(0), createModelResults(0.01)])[1].differences;
    expect([score.low, score.high]).toEqual([expect.closeTo(0.01, 9), expect.closeTo(0.01, 9)]);
  });
});

describe("the benchmarks' rules", () => {
  it("class membership is decided by the class's first answer only", async () => {
    const areEquivalent = async (_: unknown, pairs: readonly (readonly string[])[]) =>
      pairs.map(([a, b]) => Math.abs(+a - +b) <= 1);
    expect(
      await partitionAnswers({ areEquivalent }, { prompt: { instruction: "" }, answers: ["1", "2", "3", "0"] }),
    ).toEqual([0, 0, 1, 0]);
  });

  it("utility counts each class once", () => {
    expect([-9, -6, -5.9, 0].map(quantizeReward)).toEqual([1, 3, 4, 10]);
    expect(computeUtility([0, 0, 1], [10, 5])).toEqual({ scores: [10, 0, 5], utility: expect.closeTo(13.2 / 2.44) });
  });

  it("Markdown is counted outside code", () => {
    expect(countMarkdown("# A\n\n 1. **b**\n- __c__\n```\n## code\n```\n#no")).toEqual({
      header_count: { h1: 1, h2: 0, h3: 0, h4: 0, h5: 0, h6: 0 },
      list_count: { ordered: 1, unordered: 1 },
      bold_count: { "**": 1, __: 1 },
    });
  });

  it("invalid verdicts are rejected", () => {
    expect(parseRubric("**Vivid**: 12\nDull: Score 3.5\nOdd: [7]\nYear: 1999\nNotes:\n1. fine")).toEqual({
      Vivid: 12,
      Dull: 3.5,
      Odd: 7,
    });
    expect(parseMargin('{"coherence": "A0488++", "wit": "A0493+++"}')).toBe(-1);
    expect(parseVerdict("[[A>B]] then [[b>>a]] and [A=B]")).toBe("B>>A");
    for (const reply of ["[[A>A]]", "[[AB]]", "A is better"]) expect(() => parseVerdict(reply)).toThrow("no verdict");
    for (const score of ["85", "7.5", '"8"']) expect(() => parseCriterion(`{"score": ${score}}`)).toThrow("integer");
    expect(() => parseMargin('{"wit": "a draw"}')).toThrow("no winner");
  });

  it("a criterion is formatted as Python's repr", () => {
    expect(formatPythonDict({ a: "it's", b: `'"\\\n\u3000雨` })).toBe(
      String.raw`{'a': "it's", 'b': '\'"\\\n\u3000雨'}`,
    );
  });
});

it("repeats are marked, and no text is lost or becomes markup", async () => {
  const renderMarked = (answers: string[]) => markRepeats(answers).map((draft) => html`${draft}`.markup);
  expect(renderMarked(["<b> Once upon a time, x", "once upon a time"])[0]).toBe(
    "&#60;b&#62; <mark>Once upon a time</mark>, x",
  );
  const property = fc.property(
    edgeCaseText,
    (text) => renderMarked([text, text])[0].replace(/<\/?mark>/g, "") === html`${text}`.markup,
  );
  await fc.assert(property, { seed: 1 });
});
