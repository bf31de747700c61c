import { foldUnicode, tokenizeWords } from "../../../method/text.ts";
import { type Content, html } from "./html.ts";

const NGRAM_LENGTH = 4;

export interface Span {
  start: number;
  end: number;
}

/** For each answer, the spans covered by word 4-grams that also occur in another answer. */
export function findRepeats(answers: readonly string[]): Span[][] {
  const ngrams = answers.map(findNgrams);
  const keySets = ngrams.map((answerNgrams) => new Set(answerNgrams.map(({ key }) => key)));
  return ngrams.map((answerNgrams, i) => {
    const spans: Span[] = [];
    for (const { key, start, end } of answerNgrams) {
      if (!keySets.some((set, other) => other !== i && set.has(key))) continue;
      const last = spans.at(-1);
      if (last && start <= last.end) last.end = end;
      else spans.push({ start, end });
    }
    return spans;
  });
}

/** Each answer, with its repeats marked. */
export function markRepeats(answers: readonly string[]): Content[][] {
  return findRepeats(answers).map((spans, i) => {
    const answer = answers[i];
    const parts = spans.map(
      ({ start, end }, j) =>
        html`${answer.slice(spans[j - 1]?.end ?? 0, start)}<mark>${answer.slice(start, end)}</mark>`,
    );
    return [...parts, answer.slice(spans.at(-1)?.end ?? 0)];
  });
}

function findNgrams(answer: string): { key: string; start: number; end: number }[] {
  // Case-fold as the word tokenizer does, but preserve offsets: İ is the only character whose lower case is longer.
  const folded = answer.replaceAll("İ", "i").toLowerCase().replaceAll("’", "'");
  const words = tokenizeWords(folded);
  let end = 0;
  const starts = words.map((word) => {
    end = folded.indexOf(word, end) + word.length;
    return end - word.length;
  });
  return words.slice(NGRAM_LENGTH - 1).map((last, i) => ({
    key: foldUnicode(words.slice(i, i + NGRAM_LENGTH).join(" ")),
    start: starts[i],
    end: starts[i + NGRAM_LENGTH - 1] + last.length,
  }));
}
