import * as fc from "fast-check";
import { range, sum } from "../../../src/util/numbers.ts";

/** Sorts the row and applies top-k, top-p and min-p in transformers' order. Without a filter, tokens stay in the order of their ids. */
export function sampleByBruteForce(row: number[], { temperature, topK, topP = 1, minP = 0 }, uniform: number) {
  const sumProbabilities = (ids: number[]) => sum(ids.map((id) => row[id]));
  let ids = range(row.length);
  if (temperature === 0 || topK || topP < 1 || minP > 0) ids.sort((a, b) => row[b] - row[a]);
  ids = ids.slice(0, temperature === 0 ? 1 : topK);
  ids = ids.filter((_, i) => topP === 1 || sumProbabilities(ids.slice(0, i)) < topP * sumProbabilities(ids));
  ids = ids.filter((id) => row[id] >= minP * row[ids[0]]);
  return ids.find((_, i) => sumProbabilities(ids.slice(0, i + 1)) > uniform * sumProbabilities(ids));
}

const optional = <T>(value: fc.Arbitrary<T>) => fc.option(value, { nil: undefined, freq: 2 });
export const samplingSettings = fc.record({
  temperature: fc.constantFrom(1, 1, 1, 0),
  topK: optional(fc.integer({ min: 1, max: 100 })),
  topP: optional(fc.constantFrom(0.01, 0.5, 0.8, 0.99, 1)),
  minP: optional(fc.constantFrom(0, 1e-9, 1e-3, 0.1, 1)),
});
