// Causal segments through a kernel that takes one whole sequence, and that compiles a plan for each length. A segment is
// padded with zeros: its queries in front, up to the number of its keys, and everything behind, up to a length bucket.
// Causality hides the padding from the real queries, and the padding's own outputs get no gradient.
import { range, roundUp, sum } from "../../../../../util/numbers.ts";
import type { AttentionResult } from "../ops/attention.ts";
import * as aten from "../runtime/aten.ts";
import { withScope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { Segments } from "./segments.ts";

/** Causal attention within one sequence. Each tensor is [tokens, heads or KV heads, headDim]. */
export type AttendToSequence = (query: Tensor, key: Tensor, value: Tensor) => Required<AttentionResult>;

const BUCKET_LENGTH = 512;
/** What a call of its own for each segment costs, in pairs of a query and a key. */
const CALL_COST = 650 ** 2;

interface Bucket {
  firstQuery: number;
  queryCount: number;
  firstKey: number;
  keyCount: number;
  paddedLength: number;
}

function listBuckets({ queryOffsets: { host: queries }, keyOffsets: { host: keys } }: Segments): Bucket[] {
  return range(queries.length - 1).map((i) => ({
    ...{ firstQuery: queries[i], queryCount: queries[i + 1] - queries[i] },
    ...{
      firstKey: keys[i],
      keyCount: keys[i + 1] - keys[i],
      paddedLength: roundUp(keys[i + 1] - keys[i], BUCKET_LENGTH),
    },
  }));
}

/** Whether the segments are so long, and need so little padding, that a kernel 1.5 times as fast takes less time. */
export function shouldUseBuckets(segments: Segments): boolean {
  const buckets = listBuckets(segments);
  const work = sum(buckets.map(({ queryCount, keyCount }) => keyCount ** 2 - (keyCount - queryCount) ** 2));
  const paddedWork = sum(buckets.map(({ paddedLength }) => paddedLength ** 2 + CALL_COST));
  return paddedWork <= 1.35 * work;
}

export function attendInBuckets(
  attendToSequence: AttendToSequence,
  query: Tensor,
  key: Tensor,
  value: Tensor,
  segments: Segments,
): Required<AttentionResult> {
  const buckets = listBuckets(segments);
  const padQueries = (rows: Tensor, { firstQuery, queryCount, keyCount, paddedLength }: Bucket): Tensor =>
    padRows(rows.narrow(0, firstQuery, queryCount), keyCount - queryCount, paddedLength);
  const unpadQueries = (rows: Tensor, { queryCount, keyCount }: Bucket): Tensor =>
    rows.narrow(0, keyCount - queryCount, queryCount);
  const padKeys = (rows: Tensor, { firstKey, keyCount, paddedLength }: Bucket): Tensor =>
    padRows(rows.narrow(0, firstKey, keyCount), 0, paddedLength);

  const calls = buckets.map((bucket) =>
    withScope(() => attendToSequence(padQueries(query, bucket), padKeys(key, bucket), padKeys(value, bucket))),
  );
  return {
    output: joinRows(calls.map(({ output }, i) => unpadQueries(output, buckets[i]))),
    saved: calls.flatMap(({ saved }) => saved),
    backward(gradient, query, key, value, output) {
      const parts = buckets.map((bucket, i) =>
        withScope(() => {
          const [gradients, inputs, outputs] = [gradient, query, output].map((rows) => padQueries(rows, bucket));
          const [queries, ...others] = calls[i].backward(
            gradients,
            inputs,
            padKeys(key, bucket),
            padKeys(value, bucket),
            outputs,
          );
          return [unpadQueries(queries, bucket), ...others.map((rows) => rows.narrow(0, 0, bucket.keyCount))];
        }),
      );
      return range(3).map((i) => joinRows(parts.map((part) => part[i])));
    },
  };
}

function padRows(rows: Tensor, leadingCount: number, paddedLength: number): Tensor {
  if (rows.shape[0] === paddedLength) return rows;
  const padded = aten.full(rows.device, rows.dtype, rows.shape.with(0, paddedLength), 0);
  aten.copyInto(padded.narrow(0, leadingCount, rows.shape[0]), rows);
  return padded;
}

function joinRows(parts: Tensor[]): Tensor {
  return parts.length === 1 ? parts[0] : aten.concatenate(parts, 0);
}
