// How much of a text a tokenizer's vocabulary cannot represent.
import { countLetters } from "../../method/text.ts";
import { sum } from "../../util/numbers.ts";
import type { TokenizerFiles } from "./files.ts";
import type { Tokenizer } from "./tokenizer.ts";

export type VocabularyType = "byte-level" | "wordpiece" | "other";

export function getVocabularyType({ definition: { model } }: TokenizerFiles): VocabularyType {
  const hasUnknownToken = typeof model.unk_token === "string" || typeof model.unk_id === "number";
  if (model.byte_fallback || !hasUnknownToken) return "byte-level";
  // Older files omit `type`.
  return model.type === "WordPiece" || model.max_input_chars_per_word ? "wordpiece" : "other";
}

/**
 * The fraction of the letters of `text` that are non-Latin and are lost in the unknown token or spelled out one by one.
 * English WordPiece vocabularies list the letters of Cyrillic, Arabic and other scripts, but none of their words.
 */
export function computeUnreadableFraction(text: string, tokenizer: Tokenizer, type: VocabularyType): number {
  if (type === "byte-level") return 0;
  const { letterCount, nonLatinCount } = countLetters(text);
  if (nonLatinCount === 0) return 0;
  const readableCounts = tokenizer.encode(text).map((id) => {
    const token = tokenizer.decode([id]);
    const count = countLetters(token).nonLatinCount;
    const isSpelledOut = type === "wordpiece" && count === 1 && !/\p{Script=Han}/u.test(token);
    return isSpelledOut ? 0 : count;
  });
  return (nonLatinCount - sum(readableCounts)) / letterCount;
}
