// Word tokenization, n-grams and language detection, which rewards and metrics share.

/** Scripts written without spaces, in which each character is a token. */
const UNSPACED = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"]
  .map((script) => `\\p{Script=${script}}`)
  .join("");
const LETTERS = `(?:(?![${UNSPACED}])[\\p{L}\\p{M}\\p{N}])+`;
const WORD = new RegExp(`[${UNSPACED}]|${LETTERS}(?:'${LETTERS})*`, "gu");
/** The same for a text of Latin-1 letters and common punctuation, several times as fast. */
const LATIN = "[a-z0-9\\xdf-\\xf6\\xf8-\\xff]+";
const LATIN_WORD = new RegExp(`${LATIN}(?:'${LATIN})*`, "g");
const BEYOND_LATIN = /[^\t-\xa9\xdf-\xff\u2000-\u206f]/;

/** Lower-case words, and the characters of unspaced scripts. Punctuation is dropped, so it adds no diversity. */
export function tokenizeWords(text: string): string[] {
  const lower = text.toLowerCase().replaceAll("’", "'");
  return lower.match(BEYOND_LATIN.test(lower) ? WORD : LATIN_WORD) ?? [];
}

/** Folds variants that look alike, such as ligatures and full-width letters, and removes invisible characters. */
export function foldUnicode(text: string): string {
  return removeInvisibleCharacters(text).normalize("NFKC");
}

export function removeInvisibleCharacters(text: string): string {
  return text.replace(/\p{Default_Ignorable_Code_Point}/gu, "");
}

/** Counts in Unicode NFD, in which a Hangul syllable has two or three letters. */
export function countLetters(text: string): { letterCount: number; nonLatinCount: number } {
  const letters = text.normalize("NFD").match(/\p{L}/gu) ?? [];
  const nonLatinCount = letters.filter((letter) => !/[\p{Script=Latin}\p{Script=Common}]/u.test(letter)).length;
  return { letterCount: letters.length, nonLatinCount };
}

export function hasUnspacedScript(text: string): boolean {
  return new RegExp(`[${UNSPACED}]`, "u").test(text);
}

/** The paper's n-gram sizes. */
export const NGRAM_SIZES = [2, 3, 4];

/** Every n-gram of words or token ids, repeats included. */
export function listNgrams(tokens: readonly (string | number)[], sizes: readonly number[] = NGRAM_SIZES): string[] {
  const ngrams: string[] = [];
  for (const size of sizes) {
    for (let start = 0; start + size <= tokens.length; start++) {
      let ngram = `${tokens[start]}`;
      for (let i = 1; i < size; i++) ngram += ` ${tokens[start + i]}`;
      ngrams.push(ngram);
    }
  }
  return ngrams;
}

export type Language = "en" | "zh";

const HAN = /\p{Script=Han}/u;
const QUOTATION =
  /```.*?```|`[^`\n]*`|"[^"]*"|“[^“”]*”|‘[^‘’]*’|「[^「」]*」|『[^『』]*』|《[^《》]*》|https?:\/\/[!-~]+/gs;
const CLAUSE_END = /(?<=[\n：。！？]|[:.!?](?=\s|\p{Script=Han}))/u;
const ENGLISH_REQUEST =
  /^\P{L}*(please|(re)?write|translate|continue|compose|create|draft|explain|summari[sz]e|describe|polish|edit|proofread|give me|tell me|help me|(can|could) you|what (does|is)|how (do|would)|i (need|want|would like) an?|an? (\w+ )?(poem|story|essay) (on|about))\b/iu;
/** A clause that starts with two English words and ends with a lower-case one only quotes its Chinese. */
const ENGLISH_FRAME = /^\P{L}*[A-Za-z']+ [a-z']+ .*\P{L}[a-z]+\P{L}*$/su;
const CHINESE_REQUEST =
  /[请請写寫]|^\P{L}*[把将將] ?[A-Za-z]|改[成为為编編]|[点點][评評]|[评評][价價]|[帮幫给給]我|翻[译譯]|[译譯]成|[润潤]色|[总總][结結]|概括|摘要|生成|[创創]作|修改|解[释釋]|分析|回答|[继繼][续續]|[用成]中文|什[么麼]意思|[以如][上下]|[上下][文面述]|[这這][段句篇]/u;

/**
 * The language of a request, and so of its labels. The material that it quotes may be longer and in the other language,
 * so the clause that introduces the material decides, or else the first or last clause if it is worded as a request.
 */
export function detectLanguage(text: string): Language {
  if (!HAN.test(text)) return "en";
  const clauses = removeQuotations(text)
    .split(CLAUSE_END)
    .filter((clause) => /\p{L}/u.test(clause));
  const first = clauses[0] ?? "";
  const firstLanguage = detectRequestLanguage(first);
  if (/[:：]$/.test(first) && (firstLanguage || (!HAN.test(first) && tokenizeWords(first).length >= 4)))
    return firstLanguage ?? "en";
  const lastLanguage = detectRequestLanguage(clauses.at(-1) ?? "");
  if (!firstLanguage || !lastLanguage || firstLanguage === lastLanguage) {
    return firstLanguage ?? lastLanguage ?? detectProseLanguage(text);
  }
  // The material happens to read like a request too. It is usually the longer part.
  return detectProseLanguage(text) === "zh" ? "en" : "zh";
}

function detectRequestLanguage(clause: string): Language | undefined {
  if (ENGLISH_REQUEST.test(clause)) return "en";
  if (!CHINESE_REQUEST.test(clause)) return undefined;
  if (ENGLISH_FRAME.test(clause)) return "en";
  return /[\p{Script=Hiragana}\p{Script=Katakana}]/u.test(clause) ? "en" : "zh";
}

function removeQuotations(text: string): string {
  const unquoted = text.replace(QUOTATION, " ");
  return /\p{L}/u.test(unquoted) ? unquoted : text;
}

/** The language that most of `text` is in, without its quotations and names. */
export function detectProseLanguage(text: string): Language {
  return detectLanguageByRatio(removeQuotations(text).replace(/(?<=[A-Za-z] )[A-Z]\w*/g, ""));
}

/** Chinese if at least a third of the tokens are Chinese characters. Runs of release 0.1.0 choose their labels by it. */
export function detectLanguageByRatio(text: string): Language {
  if (!/\p{Script=Han}/u.test(text) || /\p{Script=Hiragana}.*\p{Script=Hiragana}/su.test(text)) return "en";
  const tokens = tokenizeWords(text);
  return tokens.filter((token) => /\p{Script=Han}/u.test(token)).length * 3 >= tokens.length ? "zh" : "en";
}
