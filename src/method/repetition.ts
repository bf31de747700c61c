// Repetition in a text: how much of it there is, and whether it is a loop or what the prompt asks for.
import { findDistinctNgrams } from "./ngrams.ts";
import { hasUnspacedScript, listNgrams, tokenizeWords } from "./text.ts";

/** The mean number of occurrences of a distinct n-gram; 0 if there is no n-gram. */
export function computeRedundancy(units: readonly string[], ngramSize: number): number {
  const distinctCount = findDistinctNgrams([units], [ngramSize]).sets[0].length;
  return distinctCount === 0 ? 0 : (units.length - ngramSize + 1) / distinctCount;
}

/** A span that adds nothing new to the text before it. */
interface RepeatedSpan {
  /** How often its content occurs in a row, the original included. */
  copyCount: number;
  wordCount: number;
  endsText: boolean;
}

type Threshold = Omit<RepeatedSpan, "endsText">;

/** A span is a loop if it reaches both counts. A refrain never does, since the verse before it starts a new span. */
const THRESHOLDS = {
  prose: { copyCount: 3, wordCount: 32 },
  song: { copyCount: 7, wordCount: 128 },
  chant: { copyCount: 40, wordCount: 256 },
} satisfies Record<string, Threshold>;

/** Forms that may repeat a line or a chorus several times in a row. */
const SONG_REQUEST =
  /\b(songs?|lyrics?|chorus|refrains?|villanelle|pantoum|triolet|ballad|blues|shanty|lullaby|anthem|hymn|jingle|rap|nursery rhyme|cumulative|ascii|grid|matrix|chanson|canci[oó]n|canzone|can[cç][aã]o)\b|песн|припев|歌|童[谣謠]|叠句|노래|후렴|เพลง/iu;
/** Requests whose reply may consist of repetition. */
const CHANT_REQUEST =
  /\b(chant\w*|mantra|litany|incantation|a cheer|repeat\w*|repetiti\w*|over and over|again and again|repit\w*|r[eé]p[eéè]t\w*|wiederhol\w*)|повтор|мантр|重[复複]|反[复覆復]|口[号號]|咒|繰り返|반복|ซ้ำ/iu;
const NEGATED_REQUEST =
  /\b(no|not|never|avoid|without|don['’]t|non|sin|sans|ohne)\b[^.,;\n]{0,30}?r[eé]p[eéèi]\w*|(不|别|別|勿|避免)[^，。；\n]{0,4}重[复複]/giu;
const REQUESTED_COUNT =
  /(\d+|\b(?:twenty|thirty|forty|fifty|hundred|thousand)|[百千十])[ -]?(?:times|copies|lines of ["“']|遍|次|回|번|veces|fois|mal\b|раз|ครั้ง)/giu;
/** What a text is to be about. It says nothing of the text's form, unless it names words or lines. */
const SUBJECT = /\b(?:about|in which|where)\b[^.,;\n]*|[关關][于於][^，。；\n]*的/giu;
const NAMES_TEXT = /\b(word|line|phrase|sentence|stanza)s?\b|["“「]|[词詞句字]/iu;
const CODE_OR_TABLE_ROW = /```.*?(?:```|$)|(?<=^|\n)\|[^\n]*/gs;
/** A count in words is taken at this upper bound. */
const SPELLED_COUNT = 100;

/** Long enough that a sequence over a few words, such as coin flips, does not repeat by chance. */
const NGRAM_SIZE = 8;
/** The counter before a list item, such as "12. " or "Day 12: ", which would make equal items differ. */
const ITEM_COUNTER =
  /(?<=(?:^|[\n.!?。！？])[ #*]{0,6}(?:\p{L}{1,10} ?)?)\d{1,4}(?=\p{Script=Han}?[.):：、][ *]{0,4}["“]?\p{L})/gu;
const NEAR_REPEAT = {
  /** In units, as is `stride`. */
  windowSizes: [96, 128, 192, 256, 384],
  stride: 16,
  minWordCount: 96,
  /** Of words that the text has not used before. Each item of a list or a cumulative rhyme brings more. */
  maxNewFraction: 1 / 32,
  /** Of trigrams. A doubled chorus has 2. */
  minRedundancy: 2.05,
  /** With fewer distinct words, as in coin flips, trigrams repeat by chance. */
  minVocabularySize: 12,
};
/** Repetition without words: inside one word, or of punctuation, emoji or whitespace. */
const CHARACTER_RUN = /(.{1,16}?)\1{11,}/gsu;
const CHARACTERS_PER_WORD = 6;

/**
 * Whether `text` degenerates into repetition beyond what `instruction` asks for. `isTruncated` says that it reached the
 * token limit, so that a repetition at its end would have continued.
 */
export function containsLoop(text: string, instruction: string, isTruncated = false): boolean {
  const request = instruction.replace(SUBJECT, (subject) => (NAMES_TEXT.test(subject) ? subject : ""));
  const requestedCount = parseRequestedCount(request);
  const threshold = selectThreshold(request, instruction);
  const endlessThreshold = { ...THRESHOLDS.prose, wordCount: THRESHOLDS.song.wordCount };
  const isLoop = (span: RepeatedSpan, limit: Threshold): boolean =>
    span.copyCount > 2 * requestedCount &&
    (reachesThreshold(span, limit) || (isTruncated && span.endsText && reachesThreshold(span, endlessThreshold)));
  const loops = findRepeatedSpans(text).filter((span) => isLoop(span, threshold));
  if (loops.length === 0) return false;
  // Code and tables may repeat as much as a song.
  if (loops.some((span) => isLoop(span, THRESHOLDS.song))) return true;
  return findRepeatedSpans(text.replace(CODE_OR_TABLE_ROW, "")).some((span) => isLoop(span, threshold));
}

function findRepeatedSpans(text: string): RepeatedSpan[] {
  const units = tokenizeWords(text.replace(ITEM_COUNTER, ""));
  return [...findRepeatedWords(units), ...findNearRepeats(units), ...findRepeatedCharacters(text)];
}

function reachesThreshold(span: RepeatedSpan, { copyCount, wordCount }: Threshold): boolean {
  return span.copyCount >= copyCount && span.wordCount >= wordCount;
}

/** `request` is `instruction` without its subject. A story about a chant may quote one, but does not consist of it. */
function selectThreshold(request: string, instruction: string): Threshold {
  const mentionsChant = (text: string): boolean => CHANT_REQUEST.test(text.replace(NEGATED_REQUEST, ""));
  if (mentionsChant(request)) return THRESHOLDS.chant;
  return SONG_REQUEST.test(instruction) || mentionsChant(instruction) ? THRESHOLDS.song : THRESHOLDS.prose;
}

/** The highest count in phrases such as "50 times"; 0 if there is none. */
function parseRequestedCount(instruction: string): number {
  const counts = instruction.matchAll(REQUESTED_COUNT).map(([, count]) => Number(count) || SPELLED_COUNT);
  return counts.reduce((a, b) => Math.max(a, b), 0);
}

/** The maximal spans in which every n-gram has occurred before. */
function* findRepeatedWords(units: readonly string[]): Generator<RepeatedSpan> {
  const ngrams = listNgrams(units, [NGRAM_SIZE]);
  const seen = new Set<string>();
  let start = 0;
  for (let end = 0; end <= ngrams.length; end++) {
    if (seen.has(ngrams[end])) continue;
    if (end > start) {
      const span = units.slice(start, end + NGRAM_SIZE - 1);
      const period = (end - start) / computeRedundancy(span, NGRAM_SIZE);
      yield {
        copyCount: 1 + span.length / period,
        wordCount: countWords(span),
        // The last word may be incomplete.
        endsText: end >= ngrams.length - 1,
      };
    }
    seen.add(ngrams[end]);
    start = end + 1;
  }
}

/** Windows that cycle through the same phrases with small variations, as most loops of a real model do. */
function* findNearRepeats(units: readonly string[]): Generator<RepeatedSpan> {
  const { windowSizes, stride, minWordCount, maxNewFraction, minRedundancy, minVocabularySize } = NEAR_REPEAT;
  const firstIndices = new Map<string, number>();
  for (const [index, unit] of units.entries()) firstIndices.getOrInsert(unit, index);
  for (const size of windowSizes) {
    for (let end = units.length; end >= size; end -= stride) {
      const start = end - size;
      const window = units.slice(start, end);
      const newUnits = window.filter((unit, offset) => firstIndices.get(unit) === start + offset);
      // New numbers indicate a table or a counting song.
      if (newUnits.length > maxNewFraction * size || newUnits.some((unit) => /\d/.test(unit))) continue;
      if (computeRedundancy(window, 3) < minRedundancy || new Set(window).size < minVocabularySize) continue;
      const wordCount = countWords(window);
      // Variations may be intended, so they count as the fewest copies that make a loop.
      const { copyCount } = THRESHOLDS.prose;
      if (wordCount >= minWordCount) yield { copyCount, wordCount, endsText: end === units.length };
    }
  }
}

/** A word of an unspaced script has about two characters. */
function countWords(units: readonly string[]): number {
  return units.length - units.filter(hasUnspacedScript).length / 2;
}

function* findRepeatedCharacters(text: string): Generator<RepeatedSpan> {
  for (const { 0: run, 1: period, index } of text.matchAll(CHARACTER_RUN)) {
    yield {
      copyCount: run.length / period.length,
      wordCount: run.length / CHARACTERS_PER_WORD,
      endsText: text.length - index - run.length < period.length,
    };
  }
}
