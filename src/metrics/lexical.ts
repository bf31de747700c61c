// EAD and distinct-n. The tokens are those of `tokenizeWords`, but hashed: no string is allocated for a word or an n-gram.
import { foldUnicode, tokenizeWords } from "../method/text.ts";
import { sum } from "../util/numbers.ts";

/** V in EAD, as in Kirk et al.'s code. */
const EAD_VOCAB_SIZE = 50_257;
export const EAD_SETTINGS = `EAD is over single words (characters in Chinese), with V = ${EAD_VOCAB_SIZE}, times 100.`;

export type LexicalMetrics = Record<"ead" | "distinct1" | "distinct2" | "distinct3" | "distinct4" | "words", number>;

/** Of one prompt's answers taken together, out of 100; `words` is their mean length. NaN where there is no n-gram. */
export function computeLexicalDiversity(answers: readonly string[]): LexicalMetrics {
  const { first, second, lengths } = hashTokens(answers.map(foldUnicode));
  const total = sum(lengths);
  const counts = [assignPairIds(first, second, total)];
  const totals = [total];
  const tokens = first.slice(0, total);
  for (let n = 2; n <= 4; n++) {
    // An n-gram is the pair of an (n − 1)-gram's id and the next token's.
    totals.push(pairWithNext(first, second, tokens, lengths, n));
    counts.push(assignPairIds(first, second, totals[n - 1]));
  }
  const [distinct1, distinct2, distinct3, distinct4] = counts.map((count, i) => (100 * count) / totals[i]);
  const expected = EAD_VOCAB_SIZE * -Math.expm1(total * Math.log1p(-1 / EAD_VOCAB_SIZE));
  const words = total / answers.length;
  return { ead: (100 * counts[0]) / expected, distinct1, distinct2, distinct3, distinct4, words };
}

/** What training reports: `distinct` is of 2-grams. */
export function computeTrainingDiversity(answers: readonly string[]): { ead: number; distinct: number; words: number } {
  const { ead, distinct2, words } = computeLexicalDiversity(answers);
  return { ead, distinct: distinct2, words };
}

const OTHER = 1;
const LETTER = 2;
const UNSPACED = 3;
const APOSTROPHE = 0x27;
const CURLY_APOSTROPHE = 0x2019;
/** By code point, filled lazily. */
const kinds = new Uint8Array(0x110000);

/** A doubled character gives 0 tokens (OTHER), 1 (LETTER) or 2 (UNSPACED). */
function classifyCodePoint(code: number): number {
  kinds[code] = OTHER + tokenizeWords(String.fromCodePoint(code, code)).length;
  return kinds[code];
}

const getKind = (code: number): number => kinds[code] || classifyCodePoint(code);

let scratch = new Int32Array(0);

/** Each token as two 32-bit hashes, and each answer's token count. The arrays are valid until the next call. */
function hashTokens(answers: readonly string[]): { first: Int32Array; second: Int32Array; lengths: number[] } {
  const capacity = sum(answers.map(({ length }) => length));
  if (scratch.length < 2 * capacity) scratch = new Int32Array(2 * capacity);
  const first = scratch.subarray(0, capacity);
  const second = scratch.subarray(capacity);
  let count = 0;
  const lengths = answers.map((answer) => {
    const start = count;
    count = hashText(answer.toLowerCase(), first, second, start);
    return count - start;
  });
  return { first, second, lengths };
}

function hashText(text: string, first: Int32Array, second: Int32Array, start: number): number {
  let count = start;
  let a = 0;
  let b = 0;
  let inWord = false;
  for (let i = 0; i <= text.length; i++) {
    let code = i < text.length ? text.charCodeAt(i) : 0;
    if (code >= 0xd800 && code < 0xdc00) code = text.codePointAt(i) as number;
    if (code > 0xffff) i++;
    let kind = getKind(code);
    if (inWord && (code === APOSTROPHE || code === CURLY_APOSTROPHE)) {
      code = APOSTROPHE;
      if (getKind(text.codePointAt(i + 1) ?? 0) === LETTER) kind = LETTER;
    }
    if (kind === LETTER) {
      a = Math.imul(a ^ (a >>> 15) ^ code, 0x2c1b3c6d);
      b = Math.imul(b + code, 0x01000193);
      inWord = true;
      continue;
    }
    if (inWord) {
      first[count] = a;
      second[count++] = b;
      a = b = 0;
      inWord = false;
    }
    if (kind === UNSPACED) {
      first[count] = code;
      second[count++] = 0;
    }
  }
  return count;
}

/** Keeps the (n − 1)-grams that a token of the same answer follows, pairs each with that token, and counts them. */
function pairWithNext(grams: Int32Array, next: Int32Array, tokens: Int32Array, lengths: number[], n: number): number {
  let [count, gramOffset, tokenOffset] = [0, 0, 0];
  for (const length of lengths) {
    for (let i = 0; i + n <= length; i++) {
      grams[count] = grams[gramOffset + i];
      next[count++] = tokens[tokenOffset + i + n - 1];
    }
    gramOffset += Math.max(0, length - n + 2);
    tokenOffset += length;
  }
  return count;
}

/** Slots hold a pair's id + 1; `pairsById` holds the pairs. */
let slots = new Int32Array(0);
let pairsById = new Int32Array(0);

/** Assigns ids from 0 to the distinct pairs, overwrites `first` with each pair's id, and returns their count. */
function assignPairIds(first: Int32Array, second: Int32Array, count: number): number {
  const shift = Math.clz32(count + 1) - 2;
  const size = 1 << (32 - shift);
  if (slots.length < size) [slots, pairsById] = [new Int32Array(size), new Int32Array(size / 2)];
  const table = slots.fill(0, 0, size);
  const pairs = pairsById;
  let distinctCount = 0;
  for (let i = 0; i < count; i++) {
    const a = first[i];
    const b = second[i];
    let slotIndex = Math.imul(Math.imul(a, 0x85ebca6b) ^ b, 0x9e3779b1) >>> shift;
    let entry = table[slotIndex];
    while (entry !== 0 && (pairs[2 * entry - 2] !== a || pairs[2 * entry - 1] !== b)) {
      slotIndex = (slotIndex + 1) & (size - 1);
      entry = table[slotIndex];
    }
    if (entry === 0) {
      pairs[2 * distinctCount] = a;
      pairs[2 * distinctCount + 1] = b;
      entry = table[slotIndex] = ++distinctCount;
    }
    first[i] = entry - 1;
  }
  return distinctCount;
}
