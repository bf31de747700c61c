import * as fc from "fast-check";
import { expect, test } from "vitest";
import { createBpe } from "../../../src/model/tokenizer/bpe.ts";

/** The definition: merge the leftmost pair of the best rank, until there is none. */
function runReferenceBpe(word: string[], merges: string[]): string[] {
  for (const merge of merges) {
    const index = word.findIndex((piece, i) => `${piece} ${word[i + 1]}` === merge);
    if (index >= 0) return runReferenceBpe(word.toSpliced(index, 2, word[index] + word[index + 1]), merges);
  }
  return word;
}

const createVocabulary = (merges: string[]) => {
  const tokens = new Set(["a", "b", ...merges.flatMap((merge) => [...merge.split(" "), merge.replace(" ", "")])]);
  return new Map([...tokens].map((token, id) => [token, id]));
};

test("merges as the definition does, from either file format", async () => {
  const piece = fc.string({ unit: fc.constantFrom("a", "b"), minLength: 1, maxLength: 3 });
  const merges = fc.uniqueArray(
    fc.tuple(piece, piece).map((pair) => pair.join(" ")),
    { maxLength: 60, size: "max" },
  );
  const word = fc.array(fc.constantFrom(..."aaabbb?"), { maxLength: 40, size: "max" });
  const property = fc.property(merges, word, fc.boolean(), (merges, word, asPairs) => {
    const bpe = createBpe(createVocabulary(merges), asPairs ? merges.map((merge) => merge.split(" ")) : merges);
    expect(bpe(word)).toEqual(runReferenceBpe(word, merges));
  });
  await fc.assert(property, { seed: 1, numRuns: 500 });
});

test("takes a word of 200,000 characters", () => {
  const merges = ["a a", "aa aa"];
  expect(createBpe(createVocabulary(merges), merges)([..."a".repeat(200_001)]).join(" ")).toBe(
    `${"aaaa ".repeat(50_000)}a`,
  );
});
