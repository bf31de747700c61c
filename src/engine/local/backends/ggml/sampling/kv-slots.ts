// KV cache bookkeeping, without tensors. A slot holds one prefix followed by its continuations, interleaved: token t of
// sequence s is at cache index prefix.length + t · sequences.length + s.
import { commonPrefixLength, findMax, range } from "../../../../../util/numbers.ts";
import type { SequenceState } from "../../../batching/job-queue.ts";

export interface KvSlot {
  index: number;
  prefix: readonly number[];
  /** The number of prefix tokens that are in the cache. */
  prefilledCount: number;
  sequences: SequenceState[];
}

/** Cached tokens of a slot: `prefixLength` of its prefix, then `sequenceLength` of one of its sequences. */
export interface CachedPrefix {
  /** The source slot's index. */
  sourceSlotIndex: number;
  prefixLength: number;
  sequenceLength: number;
  /** The cache index of the sequence's first token, and the stride between its tokens. */
  sequenceStart: number;
  sequenceStride: number;
}

/** Copies cached tokens to the start of the slot with index `to`. */
export type KvCopy = CachedPrefix & { targetSlotIndex: number };

/** One token to run through the model. */
export interface ScheduledToken {
  slot: KvSlot;
  token: number;
  position: number;
  cacheIndex: number;
  /** Undefined for a prefix token. */
  sequenceIndex?: number;
}

function getCacheIndex({ prefix, sequences }: KvSlot, sequenceIndex: number, tokenIndex: number): number {
  return prefix.length + tokenIndex * sequences.length + sequenceIndex;
}

/** One past the highest cache index in use. */
export function getUsedLength(slot: KvSlot): number {
  const ends = slot.sequences.map(({ cachedCount }, sequenceIndex) =>
    cachedCount > 0 ? getCacheIndex(slot, sequenceIndex, cachedCount - 1) + 1 : 0,
  );
  return findMax([slot.prefilledCount, ...ends]);
}

export function getCachedLength(cached: CachedPrefix): number {
  return cached.prefixLength + cached.sequenceLength;
}

/** The longest start of `tokens` that `slot` has cached. The last token is excluded: its logits must be computed. */
export function findCachedPrefix(slot: KvSlot, tokens: readonly number[]): CachedPrefix {
  const prefixLength = Math.min(commonPrefixLength(slot.prefix, tokens), slot.prefilledCount, tokens.length - 1);
  const sequenceStride = slot.sequences.length;
  const cached = { sourceSlotIndex: slot.index, prefixLength, sequenceLength: 0, sequenceStart: 0, sequenceStride };
  if (prefixLength < slot.prefix.length) return cached;
  const suffix = tokens.slice(prefixLength, -1);
  const lengths = slot.sequences.map((sequence) =>
    Math.min(commonPrefixLength(sequence.tokens, suffix), sequence.cachedCount),
  );
  const sequenceLength = Math.max(0, ...lengths);
  return { ...cached, sequenceLength, sequenceStart: getCacheIndex(slot, lengths.indexOf(sequenceLength), 0) };
}

/** Up to `limit` prefix tokens or, once the prefix is cached, the newest token of each unfinished sequence. */
export function scheduleTokens(slot: KvSlot, limit: number): ScheduledToken[] {
  const { prefix, prefilledCount } = slot;
  if (prefilledCount < prefix.length) {
    const positions = range(Math.min(limit, prefix.length - prefilledCount), prefilledCount);
    return positions.map((position) => ({ slot, token: prefix[position], position, cacheIndex: position }));
  }
  return slot.sequences.flatMap(({ tokens, cachedCount, done }, sequenceIndex): ScheduledToken | [] => {
    if (done) return [];
    const cacheIndex = getCacheIndex(slot, sequenceIndex, cachedCount);
    return { slot, token: tokens[cachedCount], position: prefix.length + cachedCount, cacheIndex, sequenceIndex };
  });
}

/** Writes 0 at the cache indices that a token attends to. `mask` must be initialized to −∞. */
export function unmaskToken(mask: Float32Array, offset: number, token: ScheduledToken): void {
  const { slot, cacheIndex, sequenceIndex } = token;
  mask.fill(0, offset, offset + (sequenceIndex === undefined ? cacheIndex + 1 : slot.prefix.length));
  if (sequenceIndex === undefined) return;
  for (let index = getCacheIndex(slot, sequenceIndex, 0); index <= cacheIndex; index += slot.sequences.length)
    mask[offset + index] = 0;
}
