// N-grams as small integer ids. A step of the paper's size has ten million, which as strings cost many seconds.
import { range, sum } from "../util/numbers.ts";

/** A hash table slot has the ids of an n-gram's prefix and last token, its own id, and the last text that had it. */
const ID_OFFSET = 2;
const LAST_TEXT_OFFSET = 3;
const SLOT_SIZE = 4;
/** Scratch space that every call reuses. */
let table = new Int32Array(0);

/** Each text's distinct n-grams of the given sizes, from 2, as ids below `size` that all of the texts share. */
export function findDistinctNgrams(
  texts: readonly (readonly (string | number)[])[],
  sizes: readonly number[],
): { sets: Int32Array[]; size: number } {
  const tokenCount = sum(texts.map(({ length }) => length));
  const maxSize = Math.max(...sizes);
  const mask = 2 ** Math.ceil(Math.log2(1.25 * (maxSize - 1) * tokenCount + 1)) - 1;
  const tableSize = SLOT_SIZE * (mask + 1);
  if (table.length < tableSize) table = new Int32Array(tableSize);
  const slots = table.fill(0, 0, tableSize);
  const tokenIds = new Map<string | number, number>();
  const ngramIds = new Int32Array(sizes.length * tokenCount);
  const isRequestedSize = range(maxSize + 1).map((size) => sizes.includes(size));
  /** By size, the n-gram that ends at the last token. */
  const lastNgramIds = new Int32Array(maxSize + 1);
  let nextId = 1;
  let count = 0;

  const sets = texts.map((tokens, textIndex) => {
    const start = count;
    for (let i = 0; i < tokens.length; i++) {
      let token = tokenIds.get(tokens[i]);
      if (token === undefined) {
        token = nextId++;
        tokenIds.set(tokens[i], token);
      }
      for (let size = Math.min(maxSize, i + 1); size >= 2; size--) {
        const offset = findSlot(slots, mask, lastNgramIds[size - 1], token);
        if (slots[offset + ID_OFFSET] === 0) {
          slots[offset] = lastNgramIds[size - 1];
          slots[offset + 1] = token;
          slots[offset + ID_OFFSET] = nextId++;
        }
        lastNgramIds[size] = slots[offset + ID_OFFSET];
        if (isRequestedSize[size] && slots[offset + LAST_TEXT_OFFSET] !== textIndex + 1)
          ngramIds[count++] = lastNgramIds[size];
        slots[offset + LAST_TEXT_OFFSET] = textIndex + 1;
      }
      lastNgramIds[1] = token;
    }
    return ngramIds.subarray(start, count);
  });
  return { sets, size: nextId };
}

/** The pair's slot or the free one where it would go, by open addressing. */
function findSlot(slots: Int32Array, mask: number, prefixId: number, token: number): number {
  const hash = Math.imul(Math.imul(prefixId, 0x9e3779b1) + token, 0x85ebca6b);
  for (let slot = (hash ^ (hash >>> 15)) & mask; ; slot = (slot + 1) & mask) {
    const offset = SLOT_SIZE * slot;
    if (slots[offset + ID_OFFSET] === 0 || (slots[offset] === prefixId && slots[offset + 1] === token)) return offset;
  }
}

/** For each text, how many of its distinct n-grams no other text has. */
export function countExclusiveNgrams(texts: readonly (readonly string[])[], sizes: readonly number[]): number[] {
  const { sets, size } = findDistinctNgrams(texts, sizes);
  const textCounts = new Int32Array(size);
  for (const set of sets) for (let i = 0; i < set.length; i++) textCounts[set[i]]++;
  return sets.map((set) => countWhere(set, textCounts, 1));
}

/** How many of the ids have `value` in the table. */
export function countWhere(ids: Int32Array, table: Int32Array, value: number): number {
  let count = 0;
  for (let i = 0; i < ids.length; i++) if (table[ids[i]] === value) count++;
  return count;
}
