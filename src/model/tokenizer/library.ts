// Builds a tokenizer of @huggingface/tokenizers, corrected where it departs from the Rust reference.
import { Tokenizer as LibraryTokenizer } from "@huggingface/tokenizers";
import { createBpe, type Merge } from "./bpe.ts";

/** The part of the library in use. Its own declarations omit the subclass members that are patched below. */
export interface PatchedTokenizer {
  normalizer: Normalizer | null;
  pre_tokenizer: PreTokenizer | null;
  model: {
    vocab: string[];
    tokens_to_ids: Map<string, number>;
    unk_token_id?: number;
    bpe?(word: string): string[];
  };
  decoder: { added_tokens: { content: string }[]; decode(tokens: string[]): string } | null;
  encode(text: string, options: { add_special_tokens: boolean }): { ids: number[] };
  token_to_id(token: string): number | undefined;
}

interface Normalizer {
  config?: { type: string; lowercase?: boolean };
  normalize(text: string): string;
  tokenize_chinese_chars?(text: string): string;
}

interface PreTokenizer {
  config?: { type: string };
  pattern?: RegExp;
  tokenizers?: PreTokenizer[];
  pre_tokenize_text(text: string): string[];
}

interface ModelDefinition {
  vocab?: unknown;
  merges?: Merge[];
  end_of_word_suffix?: string | null;
  unk_token?: string | null;
  byte_fallback?: boolean;
}

export function buildPatchedTokenizer(definition: Record<string, unknown>): PatchedTokenizer {
  const model = { ...(definition.model as ModelDefinition) };
  const merges = model.end_of_word_suffix ? undefined : model.merges;
  if (merges) model.merges = [];
  const library = new LibraryTokenizer({ ...definition, model }, {}) as PatchedTokenizer;
  // The library has copied the vocabulary; release the original for garbage collection.
  model.vocab = undefined;
  if (merges) replaceBpe(library.model, merges, !model.unk_token && !model.byte_fallback);
  useUnicodeClasses(library.pre_tokenizer);
  if (library.normalizer?.config?.type === "BertNormalizer") correctBertNormalizer(library.normalizer);
  return library;
}

/** Limits of the cache of merged words. */
const MAX_CACHED_WORDS = 20_000;
const MAX_CACHED_WORD_LENGTH = 32;

/** Without an unknown token, the reference drops an unknown character before merging, so its neighbours can merge. */
function replaceBpe(model: PatchedTokenizer["model"], merges: Merge[], dropsUnknown: boolean): void {
  const ids = model.tokens_to_ids;
  const bpe = createBpe(ids, merges);
  const cache = new Map<string, string[]>();
  model.bpe = (word) => {
    const cachedTokens = cache.get(word);
    if (cachedTokens) return cachedTokens;
    const tokens = bpe(dropsUnknown ? [...word].filter((character) => ids.has(character)) : [...word]);
    if (cache.size === MAX_CACHED_WORDS) cache.clear();
    if (word.length <= MAX_CACHED_WORD_LENGTH) cache.set(word, tokens);
    return tokens;
  };
}

/** Three of the library's built-in patterns use JavaScript's `\d` and `\s`, where the reference means Unicode's. */
function useUnicodeClasses(step: PreTokenizer | null): void {
  step?.tokenizers?.forEach(useUnicodeClasses);
  if (step?.constructor.name === "WhitespaceSplit")
    step.pre_tokenize_text = (text) => text.match(/\P{White_Space}+/gu) ?? [];
  if (!step?.pattern || !["Digits", "ByteLevel"].includes(step.config?.type ?? "")) return;
  const source = step.pattern.source
    .replaceAll("\\d", "\\p{N}")
    .replaceAll("\\s", "\\p{White_Space}")
    .replaceAll("\\S", "\\P{White_Space}");
  step.pattern = new RegExp(source, step.pattern.flags);
}

const IDEOGRAPH =
  /[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;

/** The library misses ideographs past U+FFFF, and lowercases a word's last Σ to ς where the reference has σ. */
function correctBertNormalizer(normalizer: Normalizer): void {
  normalizer.tokenize_chinese_chars = (text) => text.replace(IDEOGRAPH, " $& ");
  const normalize = normalizer.normalize.bind(normalizer);
  if (normalizer.config?.lowercase) normalizer.normalize = (text) => normalize(text.replaceAll("Σ", "σ"));
}
