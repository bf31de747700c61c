// Best-fit allocator that assigns buffer offsets to a graph's tensors by lifetime. ggml's own allocator aborts the
// process at 256 free blocks, which a training graph can reach, and aligns to only half a cache line.
import { roundUp } from "../../../../../util/numbers.ts";

export interface AllocationRequest {
  bytes: number;
  /** Indices of the node that produces the tensor and of the last node that reads it. */
  firstUse: number;
  lastUse: number;
  /** An earlier request of the same size. Its allocation is reused if its `lastUse` is this `firstUse`. */
  overwrites?: AllocationRequest;
}

export interface Allocation {
  bufferIndex: number;
  offset: number;
}

interface MemoryBlock extends Allocation {
  bytes: number;
}

/** `requests` must be sorted by `firstUse`. A buffer exceeds `maxBufferBytes` only to hold one larger tensor. */
export function planAllocations(
  requests: readonly AllocationRequest[],
  alignment: number,
  maxBufferBytes: number,
): { allocations: Allocation[]; bufferSizes: number[] } {
  /** Sorted by buffer, then by offset. */
  const freeBlocks: MemoryBlock[] = [];
  const bufferSizes: number[] = [];
  const liveBlocks = new Map<AllocationRequest, MemoryBlock>();
  const requestsByLastUse = requests.toSorted((a, b) => a.lastUse - b.lastUse);
  let expiredCount = 0;

  function allocateBlock(bytes: number): MemoryBlock {
    let best: MemoryBlock | undefined;
    for (const block of freeBlocks) if (block.bytes >= bytes && (!best || block.bytes < best.bytes)) best = block;
    if (!best) {
      best = { bufferIndex: bufferSizes.push(0) - 1, offset: 0, bytes: Math.max(maxBufferBytes, bytes) };
      freeBlocks.push(best);
    }
    const allocated = { bufferIndex: best.bufferIndex, offset: best.offset, bytes };
    best.offset += bytes;
    best.bytes -= bytes;
    if (best.bytes === 0) freeBlocks.splice(freeBlocks.indexOf(best), 1);
    bufferSizes[allocated.bufferIndex] = Math.max(bufferSizes[allocated.bufferIndex], allocated.offset + bytes);
    return allocated;
  }

  function freeBlock(freed: MemoryBlock): void {
    let index = 0;
    for (let end = freeBlocks.length; index < end;) {
      const middle = (index + end) >> 1;
      if ((freeBlocks[middle].bufferIndex - freed.bufferIndex || freeBlocks[middle].offset - freed.offset) < 0)
        index = middle + 1;
      else end = middle;
    }
    freeBlocks.splice(index, 0, { ...freed });
    for (const leftIndex of [index, index - 1]) {
      const left = freeBlocks[leftIndex];
      const right = freeBlocks[leftIndex + 1];
      if (!left || left.bufferIndex !== right?.bufferIndex || left.offset + left.bytes !== right.offset) continue;
      left.bytes += right.bytes;
      freeBlocks.splice(leftIndex + 1, 1);
    }
  }

  const allocations = requests.map((request) => {
    for (; requestsByLastUse[expiredCount].lastUse < request.firstUse; expiredCount++) {
      const liveBlock = liveBlocks.get(requestsByLastUse[expiredCount]);
      if (liveBlock) freeBlock(liveBlock);
    }
    const reusedBlock =
      request.overwrites?.lastUse === request.firstUse ? liveBlocks.get(request.overwrites) : undefined;
    if (reusedBlock) liveBlocks.delete(request.overwrites as AllocationRequest);
    const liveBlock = reusedBlock ?? allocateBlock(roundUp(Math.max(request.bytes, 1), alignment));
    liveBlocks.set(request, liveBlock);
    return liveBlock;
  });
  return { allocations, bufferSizes };
}
