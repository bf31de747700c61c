export function sum(values: Iterable<number>): number {
  let total = 0;
  for (const value of values) total += value;
  return total;
}

/** NaN for no values. */
export function mean(values: ArrayLike<number> & Iterable<number>): number {
  // By index, which is several times as fast as an iterator that meets many kinds of array.
  let total = 0;
  for (let i = 0; i < values.length; i++) total += values[i];
  return total / values.length;
}

/** The sample standard deviation, which divides by n − 1; 0 for fewer than two values. */
export function standardDeviation(values: readonly number[]): number {
  if (values.length < 2) return 0;
  const center = mean(values);
  return Math.sqrt(sum(values.map((value) => (value - center) ** 2)) / (values.length - 1));
}

/** With linear interpolation, as NumPy's default. */
export function quantile(values: readonly number[], fraction: number): number {
  const sorted = Float64Array.from(values).sort();
  const position = fraction * (sorted.length - 1);
  const below = sorted[Math.floor(position)];
  const above = sorted[Math.ceil(position)];
  return below + (above - below) * (position % 1);
}

/** Pearson's; 0 where either side is constant. */
export function correlation(xs: readonly number[], ys: readonly number[]): number {
  const spread = standardDeviation(xs) * standardDeviation(ys);
  if (spread === 0) return 0;
  const meanX = mean(xs);
  const meanY = mean(ys);
  return sum(xs.map((value, i) => (value - meanX) * (ys[i] - meanY))) / (xs.length - 1) / spread;
}

/** The highest value, or −∞ for none. Unlike `Math.max(...values)`, it takes any number of them. */
export function findMax(values: Iterable<number>): number {
  let best = Number.NEGATIVE_INFINITY;
  for (const value of values) if (value > best) best = value;
  return best;
}

/** The lowest value, or ∞ for none. */
export function findMin(values: readonly number[]): number {
  return values.reduce((lowest, value) => Math.min(lowest, value), Number.POSITIVE_INFINITY);
}

export function clamp(value: number, low: number, high: number): number {
  return Math.min(Math.max(value, low), high);
}

export function roundUp(value: number, multiple: number): number {
  return Math.ceil(value / multiple) * multiple;
}

/** `length` integers, counting up from `start`. */
export function range(length: number, start = 0): number[] {
  const values = new Array<number>(length >= 1 ? Math.floor(length) : 0);
  for (let i = 0; i < values.length; i++) values[i] = start + i;
  return values;
}

/** Where each item starts if items of these lengths lie end to end, followed by their total length. */
export function computeOffsets(lengths: readonly number[]): number[] {
  const offsets = [0];
  for (const length of lengths) offsets.push(offsets[offsets.length - 1] + length);
  return offsets;
}

/** Consecutive slices of `size` items; the last may be shorter. */
export function splitIntoChunks<T>(items: readonly T[], size: number): T[][] {
  return range(Math.ceil(items.length / size)).map((i) => items.slice(i * size, (i + 1) * size));
}

export function dot(a: ArrayLike<number>, b: ArrayLike<number>): number {
  let total = 0;
  for (let i = 0; i < a.length; i++) total += a[i] * b[i];
  return total;
}

export function commonPrefixLength(a: ArrayLike<number>, b: ArrayLike<number>): number {
  const limit = Math.min(a.length, b.length);
  let length = 0;
  while (length < limit && a[length] === b[length]) length++;
  return length;
}

/** Transposes a row-major matrix whose rows have `width` values. */
export function transpose(values: Float32Array, width: number): Float32Array {
  const height = values.length / width;
  return values.map((_, i) => values[(i % height) * width + Math.floor(i / height)]);
}

/** The index that divides the sizes, in their order, into the two most even parts. */
export function findBalancedSplitIndex(sizes: readonly number[]): number {
  let splitIndex = 0;
  for (let imbalance = sum(sizes); splitIndex < sizes.length && imbalance > sizes[splitIndex]; splitIndex++)
    imbalance -= 2 * sizes[splitIndex];
  return splitIndex;
}
