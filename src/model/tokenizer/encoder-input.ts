// What embedders and classifiers need of a tokenizer beyond plain encoding.
import { validateContent } from "../../util/validation.ts";
import { postProcessorSchema } from "./definition.ts";
import type { Tokenizer } from "./tokenizer.ts";

/** The special tokens that the `post_processor` of a tokenizer.json puts around every text. */
export function getSpecialTokenFrame(postProcessor: unknown, source: string): { opening: number[]; closing: number[] } {
  const processor = validateContent(postProcessor ?? {}, postProcessorSchema, source);
  const { single = [], special_tokens, cls, sep } = processor.processors?.find((p) => p.single ?? p.cls) ?? processor;
  if (cls && sep) return { opening: [cls[1]], closing: [sep[1]] };
  const ids = single.map(({ SpecialToken }) => (SpecialToken && special_tokens?.[SpecialToken.id]?.ids) ?? []);
  const textIndex = single.findIndex(({ SpecialToken }) => !SpecialToken);
  return { opening: ids.slice(0, textIndex).flat(), closing: ids.slice(textIndex + 1).flat() };
}

const CHARACTERS_PER_TOKEN = 5;

/** Returns the first `limit` tokens of `text`. It encodes only a prefix, since no token crosses the end of a word. */
export function encodeTruncated(
  tokenizer: Pick<Tokenizer, "encode">,
  text: string,
  limit: number,
): { tokens: number[]; cut: boolean } {
  const wordEnd = /(?<=\S) /g;
  for (let length = limit * CHARACTERS_PER_TOKEN; ; length *= 2) {
    wordEnd.lastIndex = length;
    const end = wordEnd.exec(text)?.index;
    const tokens = tokenizer.encode(text.slice(0, end));
    if (tokens.length > limit || end === undefined)
      return { tokens: tokens.slice(0, limit), cut: tokens.length > limit };
  }
}
