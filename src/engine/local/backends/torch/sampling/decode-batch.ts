// The layout of one decode step; no tensors. Attention is split by cache node: a segment is one node with the queries of
// the sequences that pass through it, so a shared prefix is read once for all its branches. A part is one sequence's query
// in one segment, and a sequence's parts are merged afterwards.
import type { CacheNode } from "./prefix-tree.ts";

/** One token to run through the model. */
export interface DecodeRow {
  token: number;
  position: number;
  /** Where its key and value go: the last filled slot of `leaf`. */
  slot: number;
  leaf: CacheNode;
}

export interface DecodeShape {
  rowCount: number;
  segmentCount: number;
  partCount: number;
  maxPartsPerRow: number;
}

export interface DecodeBatch {
  rows: readonly DecodeRow[];
  segments: { node: CacheNode; rowIndices: number[] }[];
  shape: DecodeShape;
}

export function createDecodeBatch(rows: readonly DecodeRow[], maxRowsPerSegment: number): DecodeBatch {
  const segments: DecodeBatch["segments"] = [];
  const openSegments = new Map<CacheNode, number[]>();
  let [partCount, maxPartsPerRow] = [0, 0];
  rows.forEach(({ leaf }, rowIndex) => {
    let depth = 0;
    for (let node = leaf; node.parent; node = node.parent, depth++) {
      // A leaf is being written by its one sequence, so it needs no lookup.
      let rowIndices = node === leaf ? undefined : openSegments.get(node);
      if (!rowIndices || rowIndices.length === maxRowsPerSegment) {
        rowIndices = [];
        if (node !== leaf) openSegments.set(node, rowIndices);
        segments.push({ node, rowIndices });
      }
      rowIndices.push(rowIndex);
    }
    partCount += depth;
    maxPartsPerRow = Math.max(maxPartsPerRow, depth);
  });
  return { rows, segments, shape: { rowCount: rows.length, segmentCount: segments.length, partCount, maxPartsPerRow } };
}
