import { mean, quantile } from "../util/numbers.ts";

/** A value with its 95% interval. */
export interface Estimate {
  value: number;
  low: number;
  high: number;
}

const RESAMPLE_COUNT = 2000;

/**
 * The same `count` draws, with replacement, of `size` indices each time. Each is valid until the next is drawn.
 * The generator is a counter put through an integer hash, since millions of indices are drawn.
 */
export function* generateResamples(size: number, count = RESAMPLE_COUNT): Generator<Int32Array> {
  const indices = new Int32Array(size);
  for (let i = 0; i < count; i++) yield sampleIndices(indices, i * size);
}

function sampleIndices(indices: Int32Array, counter: number): Int32Array {
  for (let i = 0; i < indices.length; i++) {
    let bits = Math.imul(counter + i + 1, 0x9e3779b9);
    bits = Math.imul(bits ^ (bits >>> 16), 0x21f0aaad);
    bits = Math.imul(bits ^ (bits >>> 15), 0x735a2d97);
    indices[i] = ((bits >>> 0) / 2 ** 32) * indices.length;
  }
  return indices;
}

/** The percentile interval. Resampled values that are not finite are ignored. */
export function computeEstimate(value: number, resampledValues: readonly number[]): Estimate {
  const finite = resampledValues.filter(Number.isFinite);
  if (finite.length === 0) return { value, low: value, high: value };
  return { value, low: quantile(finite, 0.025), high: quantile(finite, 0.975) };
}

/** The percentile bootstrap, with a fixed seed. Values that are not finite are left out. */
export function bootstrapMean(observations: readonly number[]): Estimate {
  const values = Float64Array.from(observations.filter(Number.isFinite));
  const means = Array.from(generateResamples(values.length), (indices) => sumAt(values, indices) / values.length);
  return computeEstimate(mean(values), means);
}

export function sumAt(values: Float64Array, indices: Int32Array): number {
  let total = 0;
  for (let i = 0; i < indices.length; i++) total += values[indices[i]];
  return total;
}
