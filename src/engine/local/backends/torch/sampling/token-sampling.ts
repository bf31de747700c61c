// Samples on the device, by inverting the cumulative distribution at a uniform value that the host supplies. A seed
// therefore gives the same token in any batch, and on either back end, up to rounding.

import type { SamplingSettings } from "../../../../../clients/types.ts";
import { findMax, range, splitIntoChunks } from "../../../../../util/numbers.ts";
import { VOCAB_BLOCK_SIZE } from "../../../model.ts";
import { getSamplingFilters, type SamplingFilters } from "../../../sampling/truncation.ts";
import * as aten from "../runtime/aten.ts";
import { withScope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { downloadInto, upload, uploadIndices } from "../runtime/transfer.ts";

export interface TokenChoice {
  token: number;
  probability: number;
}

/** Top-p and min-p almost always keep fewer tokens than this. The rows where they do not are sorted in full. */
const CANDIDATE_COUNT = 256;
/** Over all rows. Each takes about 75 bytes of temporaries. */
const MAX_CANDIDATES_AT_ONCE = 2 ** 22;

/** `probabilities` are f32 [rows, a multiple of the block size], and `uniforms` f64 [rows, 1] on the device. */
export function sampleTokens(
  probabilities: Tensor,
  uniforms: Tensor,
  settings: readonly SamplingSettings[],
): TokenChoice[] {
  const truncations = settings.map(getSamplingFilters);
  const choices: TokenChoice[] = [];
  /** Has `sample` fill the choices of some rows, and returns the rows that it could not decide. */
  function sampleRows(rowIndices: readonly number[], sample: (rows: Tensor, uniforms: Tensor) => Tensor): number[] {
    if (rowIndices.length === 0) return [];
    return withScope(() => {
      const indices = rowIndices.length < settings.length && uploadIndices(probabilities.device, rowIndices);
      const [rows, rowUniforms] = [probabilities, uniforms].map((tensor) =>
        indices ? aten.indexSelect(tensor, 0, indices) : tensor,
      );
      const results = downloadInto(new Float64Array(2 * rowIndices.length), sample(rows, rowUniforms));
      return rowIndices.filter((rowIndex, i) => {
        choices[rowIndex] = { token: results[2 * i], probability: results[2 * i + 1] };
        return results[2 * i] < 0;
      });
    });
  }
  function sampleTruncatedRows(rowIndices: readonly number[], minCandidateCount: number): number[] {
    const getLimits = (rowIndex: number): SamplingFilters => truncations[rowIndex] as SamplingFilters;
    const neededCount = findMax([
      minCandidateCount,
      ...rowIndices.map((i) => getLimits(i).topK).filter(Number.isFinite),
    ]);
    const candidateCount = Math.min(neededCount, probabilities.shape[1]);
    return splitIntoChunks(rowIndices, Math.ceil(MAX_CANDIDATES_AT_ONCE / candidateCount)).flatMap((chunk) =>
      sampleRows(chunk, (rows, rowUniforms) =>
        sampleTruncated(rows, rowUniforms, chunk.map(getLimits), candidateCount),
      ),
    );
  }

  const { plain = [], truncated = [] } = Object.groupBy(range(settings.length), (i) =>
    truncations[i] ? "truncated" : "plain",
  );
  sampleRows(plain, samplePlain);
  sampleTruncatedRows(sampleTruncatedRows(truncated, CANDIDATE_COUNT), Number.POSITIVE_INFINITY);
  if (!choices.every(({ probability }) => probability > 0)) {
    throw new Error("The model's probabilities are not finite: its weights are damaged or diverged");
  }
  return choices;
}

/** For each row, the index at which the running sum passes `uniforms` of the total, and how far into that weight it does. */
function invertCumulativeSum(weights: Tensor, uniforms: Tensor): { index: Tensor; getFraction(): Tensor } {
  const count = weights.shape[1];
  const cumulative = aten.cumulativeSum(weights, 1, "f64");
  const target = aten.multiply(uniforms, cumulative.narrow(1, count - 1, 1));
  // The minimum keeps the index in range if the weights are NaN.
  const index = aten.minimum(aten.searchSorted(cumulative, target, false, true), count - 1);
  function getFraction(): Tensor {
    const overshoot = aten.divide(
      aten.add(target, aten.gather(cumulative, 1, index), -1),
      aten.gather(weights, 1, index),
    );
    return aten.minimum(aten.maximum(aten.add(overshoot, 1), 0), 1 - 1e-12);
  }
  return { index, getFraction };
}

/** f64 [rows, 2]: the token and its probability. It picks a block of tokens first, which avoids a scan of the whole row. */
function samplePlain(probabilities: Tensor, uniforms: Tensor): Tensor {
  const blocks = probabilities.unflatten(1, VOCAB_BLOCK_SIZE);
  const block = invertCumulativeSum(aten.sum(blocks, [2]), uniforms);
  const members = aten
    .gather(blocks, 1, block.index.view(-1, 1, 1).expand(2, VOCAB_BLOCK_SIZE))
    .view(-1, VOCAB_BLOCK_SIZE);
  const { index } = invertCumulativeSum(members, block.getFraction());
  const token = aten.add(aten.cast(index, "f64"), block.index, VOCAB_BLOCK_SIZE);
  return aten.concatenate([token, aten.gather(members, 1, index)], 1);
}

/** As `samplePlain`, with truncation. The token is negative if more than `candidateCount` tokens might be kept. */
function sampleTruncated(
  probabilities: Tensor,
  uniforms: Tensor,
  limits: readonly SamplingFilters[],
  candidateCount: number,
): Tensor {
  const { device } = probabilities;
  // A top-p of 1 must keep every token despite rounding, and one of 0 the first.
  const values = limits.flatMap(({ topK, topP, minP }) => [topK, topP < 1 ? Math.max(topP, 1e-30) : 2, minP]);
  const parameters = upload(device, Float64Array.from(values)).view(-1, 3);
  const [topK, topP, minP] = range(3).map((column) => parameters.narrow(1, column, 1));
  const ranks = uploadIndices(device, range(candidateCount));

  const [candidates, tokens] = aten.topK(probabilities, candidateCount, 1, true, true);
  const inTopK = aten.multiply(aten.cast(candidates, "f64"), aten.lessThan(ranks, topK));
  const cumulative = aten.cumulativeSum(inTopK, 1);
  // Top-p takes its fraction of what top-k leaves.
  const hasNoTopK = aten.lessThan(aten.full(device, "f64", [1, 1], candidateCount), topK);
  const mass = aten.where(hasNoTopK, aten.full(device, "f64", [1, 1], 1), cumulative.narrow(1, candidateCount - 1, 1));
  const inTopP = aten.lessThan(aten.add(cumulative, inTopK, -1), aten.multiply(topP, mass));
  const inMinP = aten.atLeast(inTopK, aten.multiply(minP, candidates.narrow(1, 0, 1)));
  const kept = aten.multiply(aten.multiply(inTopK, inTopP), inMinP);

  const { index } = invertCumulativeSum(kept, uniforms);
  let token = aten.cast(aten.gather(tokens, 1, index), "f64");
  if (candidateCount < probabilities.shape[1]) {
    const keepsLast = aten.atLeast(kept.narrow(1, candidateCount - 1, 1), 1e-300);
    token = aten.add(token, aten.multiply(keepsLast, hasNoTopK), -probabilities.shape[1]);
  }
  return aten.concatenate([token, aten.gather(candidates, 1, index)], 1);
}
