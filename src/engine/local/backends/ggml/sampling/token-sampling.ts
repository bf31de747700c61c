// Samples tokens without transferring full probability rows to the host. A row is split into blocks with known sums.
// Untruncated sampling selects one block and reads only that. Top-k, top-p and min-p read the blocks with the largest
// sums, since a token's probability cannot exceed its block's sum.
import type { SamplingSettings } from "../../../../../clients/types.ts";
import { findMax, sum } from "../../../../../util/numbers.ts";
import { getSamplingFilters, type SamplingFilters } from "../../../sampling/truncation.ts";

export interface Distributions {
  /** [blocksPerRow, rows] */
  sums: Float32Array;
  blocksPerRow: number;
  blockSize: number;
  /** Reads the probabilities of `blocks`, which are indices into `sums`. */
  read(blocks: readonly number[]): Promise<Float32Array>;
}

export interface TokenRequest {
  rowIndex: number;
  settings: SamplingSettings;
  /** A uniform random number in [0, 1). */
  uniform: number;
}

export interface TokenSample {
  token: number;
  probability: number;
}

/** Yields the indices of the blocks that it needs from its row, and receives their probabilities. */
type BlockSearch = Generator<number[], TokenSample, Float32Array>;

export async function sampleTokens(
  distributions: Distributions,
  requests: readonly TokenRequest[],
): Promise<TokenSample[]> {
  const { sums, blocksPerRow, blockSize } = distributions;
  const searches = requests.map(({ rowIndex, settings, uniform }) => {
    const rowSums = sums.subarray(rowIndex * blocksPerRow, (rowIndex + 1) * blocksPerRow);
    const truncation = getSamplingFilters(settings);
    if (!(sum(rowSums) > 0))
      throw new Error("The model's probabilities are not finite: its weights are corrupt or have diverged");
    if (truncation) return sampleTruncated(rowSums, blockSize, truncation, uniform);
    return sampleUntruncated(rowSums, blockSize, uniform);
  });

  // Advance all searches together, so that each round needs one device read.
  const states = searches.map((search) => search.next());
  while (states.some(({ done }) => !done)) {
    const blockIndices = states.flatMap((state, i) =>
      state.done ? [] : state.value.map((block) => requests[i].rowIndex * blocksPerRow + block),
    );
    const values = await distributions.read(blockIndices);
    let end = 0;
    states.forEach((state, i) => {
      if (state.done) return;
      const start = end;
      end += state.value.length * blockSize;
      states[i] = searches[i].next(values.subarray(start, end));
    });
  }
  return states.map(({ value }) => value as TokenSample);
}

/**
 * Inverse CDF: the index at which the cumulative sum exceeds `uniform` × total, and the fraction of that weight used.
 */
function invertCdf(weights: Float32Array | number[], uniform: number): { index: number; fraction: number } {
  let remaining = uniform * sum(weights);
  let lastPositiveIndex = 0;
  for (let index = 0; index < weights.length; index++) {
    if (remaining < weights[index]) return { index, fraction: remaining / weights[index] };
    if (weights[index] > 0) lastPositiveIndex = index;
    remaining -= weights[index];
  }
  return { index: lastPositiveIndex, fraction: 1 };
}

function* sampleUntruncated(sums: Float32Array, blockSize: number, uniform: number): BlockSearch {
  const block = invertCdf(sums, uniform);
  const probabilities = yield [block.index];
  const { index } = invertCdf(probabilities, block.fraction);
  return { token: block.index * blockSize + index, probability: probabilities[index] };
}

function* sampleTruncated(
  sums: Float32Array,
  blockSize: number,
  truncation: SamplingFilters,
  uniform: number,
): BlockSearch {
  const maxBlockMass = findMax(sums);
  let threshold = maxBlockMass / 32;
  for (; ; threshold = threshold > maxBlockMass * 1e-6 ? threshold / 16 : Number.MIN_VALUE) {
    const blocks: number[] = [];
    for (let block = 0; block < sums.length; block++) if (sums[block] >= threshold) blocks.push(block);
    const values = yield blocks;
    const candidates: TokenSample[] = [];
    values.forEach((probability, i) => {
      if (probability >= threshold)
        candidates.push({ token: blocks[Math.floor(i / blockSize)] * blockSize + (i % blockSize), probability });
    });
    candidates.sort((a, b) => b.probability - a.probability);
    const retained = truncateCandidates(candidates, truncation, sum(sums), threshold === Number.MIN_VALUE);
    if (!retained) continue;
    const probabilities = retained.map(({ probability }) => probability);
    return retained[invertCdf(probabilities, uniform).index];
  }
}

/** The tokens that pass truncation, or undefined if that depends on tokens less probable than `candidates`. */
function truncateCandidates(
  candidates: TokenSample[],
  { topK, topP, minP }: SamplingFilters,
  total: number,
  isComplete: boolean,
): TokenSample[] | undefined {
  const topTokens = candidates.slice(0, topK);
  const isTopKComplete = isComplete || topTokens.length === topK;
  // Top-p applies to the probability mass that remains after top-k.
  if (!isTopKComplete && Number.isFinite(topK) && topP < 1) return undefined;
  const targetMass =
    topP < 1
      ? topP * (isTopKComplete ? sum(topTokens.map(({ probability }) => probability)) : total)
      : Number.POSITIVE_INFINITY;
  let mass = 0;
  for (const [index, { probability }] of topTokens.entries()) {
    if (probability < minP * topTokens[0].probability) return topTokens.slice(0, index);
    mass += probability;
    if (mass >= targetMass) return topTokens.slice(0, index + 1);
  }
  return isTopKComplete ? topTokens : undefined;
}
