export interface Extent {
  start: number;
  length: number;
}

/** A first-fit allocator of contiguous index ranges. */
export class ExtentAllocator {
  /** Ascending, and never adjacent. */
  private readonly freeExtents: Extent[] = [];

  /** The start of `length` indices, or undefined if no free extent is that long. */
  allocate(length: number): number | undefined {
    const index = this.freeExtents.findIndex((extent) => extent.length >= length);
    if (index < 0) return undefined;
    const extent = this.freeExtents[index];
    if (extent.length === length) this.freeExtents.splice(index, 1);
    else this.freeExtents[index] = { start: extent.start + length, length: extent.length - length };
    return extent.start;
  }

  /** Also how new indices are added. */
  free(start: number, length: number): void {
    if (length === 0) return;
    const { freeExtents } = this;
    const following = freeExtents.findIndex((extent) => extent.start > start);
    let [index, mergedCount] = [following < 0 ? freeExtents.length : following, 0];
    const merged = { start, length };
    if (freeExtents[index]?.start === start + length) {
      merged.length += freeExtents[index].length;
      mergedCount++;
    }
    const previous = freeExtents[index - 1];
    if (previous && previous.start + previous.length === start) {
      [merged.start, merged.length] = [previous.start, merged.length + previous.length];
      [index, mergedCount] = [index - 1, mergedCount + 1];
    }
    freeExtents.splice(index, mergedCount, merged);
  }
}
