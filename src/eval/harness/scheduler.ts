import { setMaxListeners } from "node:events";
import pLimit from "p-limit";
import { range } from "../../util/numbers.ts";
import type { JobOptions } from "../../util/progress.ts";

const MAX_CONCURRENT_PROMPTS = 64;

export interface PromptScheduler {
  /** Aborts when the caller's signal does, or when a `mapPrompts` callback throws. */
  signal: AbortSignal;
  /** Maps `items` concurrently, and reports progress under the name `task`. */
  mapPrompts<Item, T>(task: string, items: readonly Item[], callback: (item: Item) => Promise<T>): Promise<T[]>;
}

export function createScheduler({ signal: callerSignal, onProgress }: JobOptions): PromptScheduler {
  const controller = new AbortController();
  const signal = AbortSignal.any([controller.signal, callerSignal ?? controller.signal]);
  // Every pending request adds a listener.
  setMaxListeners(0, signal);
  return {
    signal,
    async mapPrompts(task, items, callback) {
      let done = 0;
      try {
        return await pLimit(MAX_CONCURRENT_PROMPTS).map(items, async (item) => {
          signal.throwIfAborted();
          const result = await callback(item);
          onProgress?.({ type: "progress", task, done: ++done, total: items.length, unit: "steps" });
          return result;
        });
      } catch (error) {
        controller.abort(error);
        throw error;
      }
    },
  };
}

/** At most `limit` evenly spaced items. Benchmarks are sorted by topic, so a prefix would not be representative. */
export function subsample<Item>(items: readonly Item[], limit = items.length): Item[] {
  const count = Math.min(limit, items.length);
  return range(count).map((i) => items[Math.floor((i * items.length) / count)]);
}
