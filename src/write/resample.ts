import { range } from "../util/numbers.ts";

const MAX_ATTEMPTS = 4;

export interface Attempt<T> {
  value: T;
  /** 0 accepts the value. */
  penalty: number;
}

/**
 * Samples `count` values, and samples each again until it is accepted or has had MAX_ATTEMPTS. Returns the first value
 * with the lowest penalty for each index. `sample` returns one attempt for each of `indices`.
 */
export async function sampleUntilAccepted<T>(
  count: number,
  sample: (indices: number[], attempt: number) => Promise<Attempt<T>[]>,
): Promise<T[]> {
  const best: Attempt<T>[] = [];
  let pending = range(count);
  for (let attempt = 0; attempt < MAX_ATTEMPTS && pending.length > 0; attempt++) {
    const results = await sample(pending, attempt);
    for (const [position, index] of pending.entries()) {
      if (attempt === 0 || results[position].penalty < best[index].penalty) best[index] = results[position];
    }
    pending = pending.filter((index) => best[index].penalty > 0);
  }
  return best.map(({ value }) => value);
}
