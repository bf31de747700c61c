// Attention is batched over groups of adjacent slots, padded to one shape. A slot joins the previous group if the extra
// padding costs less than the overhead of another group.
import { findMax, roundUp } from "../../../../../util/numbers.ts";
import { KERNEL_BLOCK } from "../matmul.ts";
import type { ScheduledToken } from "./kv-slots.ts";

export interface AttentionGroup {
  firstSlot: number;
  slotCount: number;
  /** Query tokens per slot, padding included. */
  queryCount: number;
  /** Cache entries per slot, padding included. */
  keyCount: number;
}

/** Reading a key costs about as much as multiplying it with this many queries. */
const READ_COST = 2;

function estimateCost({ slotCount, queryCount, keyCount }: AttentionGroup): number {
  return slotCount * keyCount * (queryCount + READ_COST);
}

/** `tokensBySlot` is sorted by slot index. `groupOverhead` is in queries × keys. */
export function groupSlots(tokensBySlot: readonly ScheduledToken[][], groupOverhead: number): AttentionGroup[] {
  const groups: AttentionGroup[] = [];
  for (const tokens of tokensBySlot) {
    const keyCount = roundUp(findMax(tokens.map(({ cacheIndex }) => cacheIndex)) + 1, KERNEL_BLOCK);
    const single = { firstSlot: tokens[0].slot.index, slotCount: 1, queryCount: tokens.length, keyCount };
    const previous = groups.at(-1);
    const merged = previous && {
      firstSlot: previous.firstSlot,
      slotCount: single.firstSlot - previous.firstSlot + 1,
      queryCount: Math.max(previous.queryCount, single.queryCount),
      keyCount: Math.max(previous.keyCount, keyCount),
    };
    if (merged && estimateCost(merged) <= estimateCost(previous) + estimateCost(single) + groupOverhead)
      groups[groups.length - 1] = merged;
    else groups.push(single);
  }
  return groups;
}
