// Degenerate text has the most unique n-grams, so it gets no diversity reward. Its quality score is unaffected.
import { findMax, quantile, sum } from "../util/numbers.ts";
import { computeRedundancy } from "./repetition.ts";
import { tokenizeWords } from "./text.ts";

export type DegenerationKind = "near-empty" | "loop" | "gibberish" | "other language";

const SCRIPTS = [
  /\p{Script=Latin}/u,
  /[\p{Script=Han}\p{Script=Hiragana}\p{Script=Katakana}]/u,
  ...["Hangul", "Cyrillic", "Greek", "Arabic", "Hebrew", "Devanagari", "Thai"].map(
    (script) => new RegExp(`\\p{Script=${script}}`, "u"),
  ),
];

const LANGUAGE_REQUEST =
  /translat|lingual|language|english|chinese|mandarin|japanese|korean|russian|ukrainian|greek|arabic|hebrew|persian|hindi|thai|french|german|spanish|italian|portuguese|dutch|latin|翻译|[英中日韩俄法德双外][文语]/i;

/** Each language's most frequent function words. */
const FUNCTION_WORDS = Object.values({
  english: `the a an and of to in on is was are were be it its that this with for at by from as but or not you your he
    she we they his her my our their i have has had will what when`,
  french: "le la les un une des de du et est était à au en dans sur pour par que qui ne pas il elle je se son sa avec",
  spanish: "el la los las un una de del y es era a al en por para que no se su sus con lo como pero",
  portuguese: "o a os as um uma de do da e é era em no na por para que não se seu sua com como mas",
  italian: "il lo la le gli un una di del della e è era a in nel per che non si suo sua con come ma",
  german: "der die das den dem ein eine einen und ist war zu in im auf für von mit nicht sich er sie es ich aber",
  russian: "и в на не с что он она я как но по к из у за его это был была",
  chinese: "的了是在不我你他她们有和就也这那一",
  japanese: "のはがをにでとたてもし",
}).map((words) => new Set(tokenizeWords(words)));

/** Thresholds on the fraction of function words in a text. */
const MIN_PROSE_FRACTION = 0.15;
const MAX_GIBBERISH_FRACTION = 0.04;
/** The language of a shorter answer cannot be detected. */
const MIN_DETECTABLE_LENGTH = 16;

/** Each answer's kind of degeneration, or undefined. Thresholds are relative to the group, so no genre is flagged. */
export function detectDegeneration(
  instruction: string,
  answers: readonly string[],
  tokenizedAnswers = answers.map(tokenizeWords),
): (DegenerationKind | undefined)[] {
  const profiles = tokenizedAnswers.map(computeProfile);
  const getUpperQuartile = (measure: (text: TextProfile) => number): number => quantile(profiles.map(measure), 0.75);
  const typicalLength = getUpperQuartile(({ tokens }) => tokens.length);
  const typicalFraction = getUpperQuartile(({ functionWordFraction }) => functionWordFraction);
  const allowsAnyLanguage = LANGUAGE_REQUEST.test(instruction);
  const scripts = allowsAnyLanguage ? [] : SCRIPTS.filter((script) => script.test(instruction));
  const promptProfile = computeProfile(tokenizeWords(instruction));
  const isExpected = (language: number): boolean =>
    allowsAnyLanguage ||
    promptProfile.fractions[language] === promptProfile.functionWordFraction ||
    computeFraction(profiles, (text) => text.language === language) >= 0.5;

  return profiles.map(({ tokens, counts, functionWordFraction, language }, i) => {
    if (tokens.length === 0 || tokens.length < typicalLength / 10) return "near-empty";
    if (computeRedundancy(tokens, 3) > 2) return "loop";
    const words = [...counts.keys()].filter((token) => /\p{L}/u.test(token));
    const foreignWords = words.filter((token) => !scripts.some((script) => script.test(token)));
    if (scripts.length > 0 && countOccurrences(foreignWords, counts) > countOccurrences(words, counts) / 2)
      return "other language";
    const characters = answers[i].includes("\ufffd") ? [...answers[i]] : [];
    if (computeFraction(characters, (character) => character === "\ufffd") > 0.02) return "gibberish";
    if (tokens.length < MIN_DETECTABLE_LENGTH) return undefined;
    if (functionWordFraction >= MIN_PROSE_FRACTION) return isExpected(language) ? undefined : "other language";
    // Lists and verse need no grammar, and break every few words.
    const isListOrVerse = answers[i].split(/[\n,，、。]+/).length >= tokens.length / 8;
    return typicalFraction >= MIN_PROSE_FRACTION && functionWordFraction < MAX_GIBBERISH_FRACTION && !isListOrVerse
      ? "gibberish"
      : undefined;
  });
}

interface TextProfile {
  tokens: string[];
  counts: Map<string, number>;
  /** The fraction of each language's function words, the highest fraction, and that language's index. */
  fractions: number[];
  functionWordFraction: number;
  language: number;
}

function computeProfile(tokens: string[]): TextProfile {
  const counts = new Map<string, number>();
  for (const token of tokens) counts.set(token, (counts.get(token) ?? 0) + 1);
  const fractions = FUNCTION_WORDS.map((words) => countOccurrences(words, counts) / Math.max(tokens.length, 1));
  const functionWordFraction = findMax(fractions);
  return { tokens, counts, fractions, functionWordFraction, language: fractions.indexOf(functionWordFraction) };
}

function countOccurrences(words: Iterable<string>, counts: TextProfile["counts"]): number {
  return sum([...words].map((word) => counts.get(word) ?? 0));
}

function computeFraction<T>(items: readonly T[], test: (item: T) => boolean): number {
  return items.filter(test).length / Math.max(items.length, 1);
}
