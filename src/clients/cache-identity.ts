// Ties a response cache's entries to the weights that produced them, through records in the same file.
import { hash } from "node:crypto";
import type { ResponseCache } from "./response-cache.ts";

function computeRecordKey(name: unknown): string {
  return hash("sha256", JSON.stringify(["record", name]));
}

export function readCacheRecord<T>(cache: ResponseCache | undefined, name: unknown): T | undefined {
  const text = cache?.get(computeRecordKey(name))?.text;
  return text === undefined ? undefined : JSON.parse(text);
}

export function writeCacheRecord(cache: ResponseCache | undefined, name: unknown, value: unknown): void {
  cache?.put(computeRecordKey(name), { text: JSON.stringify(value), stop: "stop" });
}

/**
 * Returns the part of a cache key that identifies a model. Release 0.1.0 keyed entries by `identity` alone, so the first
 * weights seen under it inherit those entries, and all other weights get keys of their own.
 */
export function bindIdentity(
  cache: ResponseCache | undefined,
  identity: readonly unknown[],
  weightsId: string | undefined,
): readonly unknown[] {
  if (weightsId === undefined) return identity;
  const recordName = ["first weights", identity];
  const firstWeightsId = readCacheRecord<string>(cache, recordName);
  if (firstWeightsId === undefined) writeCacheRecord(cache, recordName, weightsId);
  return (firstWeightsId ?? weightsId) === weightsId ? identity : [...identity, weightsId];
}
