// Attention from plain operators in f32, a chunk of queries at a time, for the devices and types that flash lacks.
import * as aten from "../runtime/aten.ts";
import { defineTupleOperator } from "../runtime/dispatcher.ts";
import { withScope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { AttendToSegments, Segments } from "./segments.ts";

/** Scores exist for this many queries at a time, so memory is linear in a segment's length. */
export const QUERY_CHUNK_LENGTH = 128;

/** The output and the log-sum-exp, for tensors [batch, heads, rows, headDim]. */
const attendOnCpu = defineTupleOperator(
  "_scaled_dot_product_flash_attention_for_cpu",
  "Tensor Tensor Tensor float bool Tensor? float?",
  2,
);

interface Chunk {
  firstQuery: number;
  queryCount: number;
  firstKey: number;
  /** If attention is causal, up to the last query's own. */
  keyCount: number;
}

function listChunks({ queryOffsets, keyOffsets, keyLengths, isCausal }: Segments): Chunk[] {
  const chunks: Chunk[] = [];
  for (let segment = 0; segment + 1 < queryOffsets.host.length; segment++) {
    const queryEnd = queryOffsets.host[segment + 1];
    const firstKey = keyOffsets.host[segment];
    const keyLength = keyLengths?.host[segment] ?? keyOffsets.host[segment + 1] - firstKey;
    for (let firstQuery = queryOffsets.host[segment]; firstQuery < queryEnd; firstQuery += QUERY_CHUNK_LENGTH) {
      const queryCount = Math.min(QUERY_CHUNK_LENGTH, queryEnd - firstQuery);
      const laterCount = isCausal ? queryEnd - firstQuery - queryCount : 0;
      chunks.push({ firstQuery, queryCount, firstKey, keyCount: keyLength - laterCount });
    }
  }
  return chunks;
}

export const attendPortably: AttendToSegments = (query, key, value, segments) => {
  const { device, dtype } = query;
  const [rowCount, headCount, headDim] = query.shape;
  const kvHeadCount = key.shape[1];
  const groupSize = headCount / kvHeadCount;
  const scale = headDim ** -0.5;
  const chunks = listChunks(segments);

  /** [KV heads, groupSize, queries, headDim] */
  const viewQueries = (rows: Tensor, { firstQuery, queryCount }: Chunk): Tensor =>
    rows.narrow(0, firstQuery, queryCount).unflatten(1, groupSize).permute(1, 2, 0, 3);
  /** The heads that share a KV head become rows of one matrix: [KV heads, groupSize · queries, headDim]. */
  const readQueries = (rows: Tensor, chunk: Chunk): Tensor =>
    aten.copy(viewQueries(rows, chunk), "f32").view(kvHeadCount, -1, headDim);
  const writeQueries = (rows: Tensor, chunk: Chunk, matrices: Tensor): void =>
    aten.copyInto(viewQueries(rows, chunk), matrices.unflatten(1, chunk.queryCount));
  /** [KV heads, keys, headDim] */
  const viewKeys = (rows: Tensor, { firstKey, keyCount }: Chunk): Tensor =>
    rows.narrow(0, firstKey, keyCount).permute(1, 0, 2);
  const readKeys = (rows: Tensor, chunk: Chunk): Tensor => aten.cast(viewKeys(rows, chunk), "f32");

  function computeScores(scaledQueries: Tensor, keys: Tensor, chunk: Chunk): Tensor {
    const { queryCount, keyCount } = chunk;
    const scores = aten.batchMatmul(scaledQueries, readKeys(keys, chunk).transpose());
    if (!segments.isCausal || queryCount === 1) return scores;
    const mask = aten.upperTriangle(aten.full(device, "f32", [queryCount, queryCount], Number.NEGATIVE_INFINITY), 1);
    aten.addInto(scores.unflatten(1, queryCount).narrow(3, keyCount - queryCount, queryCount), mask);
    return scores;
  }
  const scaleQueries = (queries: Tensor): Tensor => aten.multiply(aten.cast(queries, "f32"), scale);

  const output = aten.empty(device, dtype, query.shape);
  const logSumExp = aten.empty(device, "f32", [headCount, rowCount]);
  const scaledQueries = scaleQueries(query);
  // A decode step has many short segments, for which the number of calls matters most.
  const usesFusedKernel = device.kind === "cpu" && !segments.isCausal;
  for (const chunk of chunks) {
    withScope(() => {
      if (usesFusedKernel) {
        const [queries, target] = [query, output].map((rows) => viewQueries(rows, chunk));
        const [keys, values] = [key, value].map((rows) =>
          viewKeys(rows, chunk).unflatten(1, chunk.keyCount).expand(1, groupSize),
        );
        const results = attendOnCpu(queries, keys, values, 0, false);
        aten.copyInto(target, results[0]);
        aten.copyInto(logSumExp.narrow(1, chunk.firstQuery, chunk.queryCount).unflatten(0, groupSize), results[1]);
        return;
      }
      const scores = computeScores(readQueries(scaledQueries, chunk), key, chunk);
      writeQueries(output, chunk, aten.batchMatmul(aten.softmax(scores, -1), readKeys(value, chunk)));
      // Only the parts of a decode step are merged by it.
      if (segments.isCausal) return;
      const target = logSumExp.narrow(1, chunk.firstQuery, chunk.queryCount);
      aten.copyInto(target, aten.logSumExp(scores, [-1]).view(headCount, -1));
    });
  }

  function backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor): Tensor[] {
    const queryGradient = aten.empty(device, dtype, query.shape);
    const [keyGradient, valueGradient] = [key, value].map(({ shape }) => aten.full(device, "f32", shape, 0));
    const scaled = scaleQueries(query);
    for (const chunk of chunks) {
      withScope(() => {
        const queries = readQueries(scaled, chunk);
        const outputGradient = readQueries(gradient, chunk);
        const weights = aten.softmax(computeScores(queries, key, chunk), -1);
        aten.addInto(viewKeys(valueGradient, chunk), aten.batchMatmul(weights.transpose(), outputGradient));
        const weightGradient = aten.batchMatmul(outputGradient, readKeys(value, chunk).transpose());
        const scoreGradient = aten.softmaxBackward(weightGradient, weights, -1, "f32");
        aten.addInto(viewKeys(keyGradient, chunk), aten.batchMatmul(scoreGradient.transpose(), queries));
        writeQueries(queryGradient, chunk, aten.multiply(aten.batchMatmul(scoreGradient, readKeys(key, chunk)), scale));
      });
    }
    return [queryGradient, aten.cast(keyGradient, dtype), aten.cast(valueGradient, dtype)];
  }
  return { output, logSumExp, saved: [], backward };
};
