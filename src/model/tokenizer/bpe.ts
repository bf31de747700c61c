// Byte-pair merging on token ids. It replaces the tokenizer library's, which keeps two strings, an array and a JSON key
// for every merge, and so takes most of a tokenizer's loading time and memory.

/** "left right" in older files, a pair in newer ones; the first has the highest priority. */
export type Merge = string | [string, string];

const NONE = -1;
/** A candidate is one number, rank × POSITIONS + position, so that the lowest is the best merge, leftmost first. */
const POSITION_COUNT = 2 ** 30;

/** Returns a function that merges a word's characters into tokens. A character without an id is never merged. */
export function createBpe(ids: ReadonlyMap<string, number>, merges: readonly Merge[]): (word: string[]) => string[] {
  const table = new MergeTable(ids, merges);

  return (word) => {
    // A linked list: a merged token stays at its left part's position, and the right part's is emptied.
    const pieces = [...word];
    const tokens = pieces.map((piece) => ids.get(piece) ?? NONE);
    const previous = pieces.map((_, position) => position - 1);
    const next = pieces.map((_, position) => position + 1);
    const getPairRank = (left: number): number =>
      left >= 0 && next[left] < pieces.length ? table.getRank(tokens[left], tokens[next[left]]) : NONE;

    const candidates = new MinHeap();
    const pushCandidate = (left: number): void => {
      const rank = getPairRank(left);
      if (rank !== NONE) candidates.push(rank * POSITION_COUNT + left);
    };
    for (let left = 0; left < pieces.length; left++) pushCandidate(left);

    while (candidates.size > 0) {
      const candidate = candidates.pop();
      const rank = Math.floor(candidate / POSITION_COUNT);
      const left = candidate - rank * POSITION_COUNT;
      // Skip a stale candidate: a higher-priority merge has consumed one of its tokens.
      if (getPairRank(left) !== rank) continue;
      const right = next[left];
      tokens[left] = table.mergedIds[rank];
      tokens[right] = NONE;
      pieces[left] += pieces[right];
      pieces[right] = "";
      next[left] = next[right];
      if (next[left] < pieces.length) previous[next[left]] = left;
      pushCandidate(previous[left]);
      pushCandidate(left);
    }
    return pieces.filter(Boolean);
  };
}

/** A hash table from two ids to the rank of their merge, in typed arrays. */
class MergeTable {
  /** The id of the merged token, by rank. */
  readonly mergedIds: Int32Array;
  private readonly leftIds: Int32Array;
  private readonly rightIds: Int32Array;
  /** Ranks, by open addressing; never more than half full. */
  private readonly slots: Int32Array;

  constructor(ids: ReadonlyMap<string, number>, merges: readonly Merge[]) {
    this.mergedIds = new Int32Array(merges.length);
    this.leftIds = new Int32Array(merges.length);
    this.rightIds = new Int32Array(merges.length);
    this.slots = new Int32Array(2 ** Math.ceil(Math.log2(2 * merges.length + 1))).fill(NONE);
    const getTokenId = (token: string): number => {
      const id = ids.get(token);
      if (id === undefined) throw new Error(`a merge needs the token "${token}", which is not in the vocabulary`);
      return id;
    };
    merges.forEach((merge, rank) => {
      const [left, right] = typeof merge === "string" ? merge.split(" ") : merge;
      this.leftIds[rank] = getTokenId(left);
      this.rightIds[rank] = getTokenId(right);
      this.mergedIds[rank] = getTokenId(left + right);
      this.slots[this.findSlot(this.leftIds[rank], this.rightIds[rank])] = rank;
    });
  }

  getRank(left: number, right: number): number {
    return this.slots[this.findSlot(left, right)];
  }

  /** The pair's slot, or the empty one where it would go. */
  private findSlot(left: number, right: number): number {
    const mask = this.slots.length - 1;
    const hash = Math.imul(Math.imul(left, 0x9e3779b1) + right, 0x85ebca6b);
    for (let slot = (hash ^ (hash >>> 16)) & mask; ; slot = (slot + 1) & mask) {
      const rank = this.slots[slot];
      if (rank === NONE || (this.leftIds[rank] === left && this.rightIds[rank] === right)) return slot;
    }
  }
}

class MinHeap {
  private readonly values: number[] = [];

  get size(): number {
    return this.values.length;
  }

  push(value: number): void {
    const { values } = this;
    let index = values.length;
    for (; index > 0 && values[(index - 1) >> 1] > value; index = (index - 1) >> 1) {
      values[index] = values[(index - 1) >> 1];
    }
    values[index] = value;
  }

  pop(): number {
    const { values } = this;
    const lowest = values[0];
    const last = values[values.length - 1];
    let index = 0;
    for (let child = 1; child < values.length; index = child, child = 2 * child + 1) {
      if (child + 1 < values.length && values[child + 1] < values[child]) child++;
      if (values[child] >= last) break;
      values[index] = values[child];
    }
    values[index] = last;
    values.pop();
    return lowest;
  }
}
