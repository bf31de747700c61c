import * as fc from "fast-check";
import { expect, test } from "vitest";
import { countExclusiveNgrams, findDistinctNgrams } from "../../src/method/ngrams.ts";
import { listNgrams, NGRAM_SIZES, tokenizeWords } from "../../src/method/text.ts";

test("numbered n-grams count as their strings do", async () => {
  const texts = fc.array(fc.array(fc.constantFrom("a", "b", "c", "d"), { maxLength: 40 }), { maxLength: 6 });
  const property = fc.property(texts, (texts) => {
    const sets = texts.map((units) => new Set(listNgrams(units)));
    expect(findDistinctNgrams(texts, NGRAM_SIZES).sets.map(({ length }) => length)).toEqual(
      sets.map(({ size }) => size),
    );
    const isExclusive = (ngram: string) => sets.filter((set) => set.has(ngram)).length === 1;
    expect(countExclusiveNgrams(texts, NGRAM_SIZES)).toEqual(sets.map((set) => [...set].filter(isExclusive).length));
  });
  await fc.assert(property, { seed: 1 });
});

test("every character is tokenized alike in a Latin text and beside another script", () => {
  for (let code = 0; code < 0x2100; code++) {
    const text = `a${String.fromCharCode(code)}b`;
    expect([...tokenizeWords(text), "字"]).toEqual(tokenizeWords(`${text} 字`));
  }
});
