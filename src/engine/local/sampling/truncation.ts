import type { SamplingSettings } from "../../../clients/types.ts";

/** The filters on the sampling distribution. A disabled filter is ∞, 1 and 0 respectively. */
export interface SamplingFilters {
  topK: number;
  topP: number;
  minP: number;
}

/** Undefined if every token is kept. Greedy decoding is a top-k of 1. */
export function getSamplingFilters({
  temperature,
  topK,
  topP = 1,
  minP = 0,
}: SamplingSettings): SamplingFilters | undefined {
  const truncation = { topK: temperature === 0 ? 1 : topK || Number.POSITIVE_INFINITY, topP, minP };
  return Number.isFinite(truncation.topK) || topP < 1 || minP > 0 ? truncation : undefined;
}
