import { hash } from "node:crypto";
import { openResponseCache, type ResponseCache } from "../../clients/response-cache.ts";
import type { Closable } from "../../util/disposable.ts";

/** Stores expensive results as JSON as they are computed. An undefined result is a failure and is not stored. */
export interface ResultCache extends Closable {
  readonly store?: ResponseCache;
  getOrCompute<T>(key: unknown, compute: () => Promise<T>): Promise<T>;
  /** Calls `compute` at most once, with the distinct items that are not cached. */
  getOrComputeMany<Item, T>(
    items: readonly Item[],
    getKey: (item: Item) => unknown,
    compute: (items: Item[]) => Promise<T[]>,
  ): Promise<T[]>;
}

/** Without `path`, nothing is stored. */
export async function openResultCache(path?: string): Promise<ResultCache> {
  const store = path === undefined ? undefined : await openResponseCache(path);
  let isOpen = true;
  /** A corrupt entry is a cache miss. */
  function readEntry(digest: string): unknown {
    const text = isOpen ? store?.get(digest)?.text : undefined;
    try {
      return text ? JSON.parse(text) : undefined;
    } catch {
      return undefined;
    }
  }
  const getOrComputeMany: ResultCache["getOrComputeMany"] = async (items, getKey, compute) => {
    const digests = items.map((item) => hash("sha256", JSON.stringify(getKey(item))));
    const values = new Map(digests.map((digest) => [digest, readEntry(digest)]));
    const itemsByDigest = new Map(digests.map((digest, i) => [digest, items[i]]));
    const misses = [...itemsByDigest].filter(([digest]) => values.get(digest) === undefined);
    const results = misses.length > 0 ? await compute(misses.map(([, item]) => item)) : [];
    for (const [i, [digest]] of misses.entries()) {
      values.set(digest, results[i]);
      if (isOpen && results[i] !== undefined) store?.put(digest, { text: JSON.stringify(results[i]), stop: "stop" });
    }
    return digests.map((digest) => values.get(digest) as never);
  };
  return {
    store,
    getOrComputeMany,
    async getOrCompute(key, compute) {
      const getKey = (): unknown => key;
      const [value] = await getOrComputeMany([key], getKey, async () => [await compute()]);
      return value;
    },
    async close(): Promise<void> {
      isOpen = false;
      store?.close();
    },
  };
}
