// Hashes each five-token shingle of a text in one pass, without allocating strings.
import { tokenizeWords } from "../../method/text.ts";

const SHINGLE_SIZE = 5;

// The class of each UTF-16 code unit, computed lazily. 0 is unclassified; above SINGLE_TOKEN is a lowercased letter.
const SEPARATOR = 1;
/** A token by itself: a character of an unspaced script, or a symbol such as an emoji. */
const SINGLE_TOKEN = 2;
const characterClasses = new Uint16Array(2 ** 16);

function classifyCodeUnit(code: number): number {
  const character = String.fromCharCode(code);
  const tokens = tokenizeWords(character.repeat(2));
  // Punctuation is ignored, but symbols distinguish texts: a poem about 🌙 differs from one about ☀.
  if (tokens.length === 2 || /[\p{So}\p{Sm}\p{Sc}\p{Cs}]/u.test(character)) characterClasses[code] = SINGLE_TOKEN;
  else
    characterClasses[code] = tokens.length === 0 ? SEPARATOR : character.normalize("NFKC").toLowerCase().charCodeAt(0);
  return characterClasses[code];
}

/** MurmurHash3's 32-bit finalizer. */
export function mixHash(value: number): number {
  const a = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
  const b = Math.imul(a ^ (a >>> 13), 0xc2b2ae35);
  return b ^ (b >>> 16);
}

/** Returns the hash of a sequence, given the `hash` of its prefix and its next `item`. */
export function extendHash(hash: number, item: number): number {
  return Math.imul((hash << 5) | (hash >>> 27), 0x9e3779b1) ^ item;
}

export interface Shingles {
  /** Non-empty, and may contain duplicates. The next call of `computeShingles` overwrites the buffer. */
  hashes: Int32Array;
  tokenCount: number;
  /** The hash of all tokens, which ignores case, spacing and punctuation. */
  textHash: number;
}

let buffer = new Int32Array(2 ** 12);

export function computeShingles(text: string): Shingles {
  if (buffer.length <= text.length) buffer = new Int32Array(2 * text.length);
  const tokenCount = hashTokens(text, buffer);
  let textHash = hashShingles(buffer, tokenCount);
  // A text that has only punctuation is identified by its characters.
  if (tokenCount === 0)
    for (let i = 0; i < text.length; i++) textHash = extendHash(textHash, mixHash(text.charCodeAt(i)));
  if (tokenCount >= SHINGLE_SIZE)
    return { hashes: buffer.subarray(SHINGLE_SIZE - 1, tokenCount), tokenCount, textHash };
  return { hashes: Int32Array.of(textHash), tokenCount, textHash };
}

/** Writes each token's hash to `hashes` and returns the token count. Bit masks avoid an unpredictable branch. */
function hashTokens(text: string, hashes: Int32Array): number {
  let count = 0;
  let wordHash = 0;
  for (let i = 0; i < text.length; i++) {
    const code = text.charCodeAt(i);
    const characterClass = characterClasses[code] || classifyCodeUnit(code);
    const letterMask = (SINGLE_TOKEN - characterClass) >> 31;
    hashes[count] = wordHash;
    count += ((wordHash | ((0 - wordHash) | 0)) >>> 31) & ~letterMask;
    wordHash = Math.imul(wordHash ^ characterClass, 0x01000193) & letterMask;
    if (characterClass === SINGLE_TOKEN) hashes[count++] = code;
  }
  if (wordHash !== 0) hashes[count++] = wordHash;
  return count;
}

/** Replaces each token's hash with the hash of the shingle that ends at it, and returns the hash of all tokens. */
function hashShingles(hashes: Int32Array, tokenCount: number): number {
  let textHash = 0;
  let unigram = 0;
  let bigram = 0;
  let trigram = 0;
  let fourgram = 0;
  for (let i = 0; i < tokenCount; i++) {
    const tokenHash = mixHash(hashes[i]);
    hashes[i] = extendHash(fourgram, tokenHash);
    fourgram = extendHash(trigram, tokenHash);
    trigram = extendHash(bigram, tokenHash);
    bigram = extendHash(unigram, tokenHash);
    unigram = tokenHash;
    textHash = extendHash(textHash, tokenHash);
  }
  return textHash;
}
