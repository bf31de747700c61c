// Aborting for jobs with tens of thousands of waiting calls, where a signal or a listener for each would be costly.
import { setMaxListeners } from "node:events";

/** Returns a memoized function that combines a caller's signal with `baseSignal`. */
export function createSignalCombiner(baseSignal: AbortSignal): (caller?: AbortSignal) => AbortSignal {
  const combinedSignals = new WeakMap<AbortSignal, AbortSignal>();
  return (caller = baseSignal) => {
    const signal = combinedSignals.getOrInsertComputed(caller, () => AbortSignal.any([caller, baseSignal]));
    setMaxListeners(0, signal);
    return signal;
  };
}

const pendingRejects = new WeakMap<AbortSignal, Set<(reason: unknown) => void>>();

function rejectPending(this: AbortSignal): void {
  for (const reject of pendingRejects.get(this) ?? []) reject(this.reason);
}

/** Settles as `promise` does, or at once with the signal's reason. The work behind the promise goes on. */
export function raceWithAbort<T>(promise: Promise<T>, signal: AbortSignal): Promise<T> {
  const rejects = pendingRejects.getOrInsert(signal, new Set());
  return new Promise((resolve, reject) => {
    if (signal.aborted) reject(signal.reason);
    if (rejects.size === 0) signal.addEventListener("abort", rejectPending);
    rejects.add(reject);
    promise.then(resolve, reject).finally(() => {
      rejects.delete(reject);
      if (rejects.size === 0) signal.removeEventListener("abort", rejectPending);
    });
  });
}

/** `Promise.all` over tasks that share a signal, which also aborts once one of them has failed. */
export async function mapFailFast<Item, T>(
  items: readonly Item[],
  task: (item: Item, signal: AbortSignal, index: number) => Promise<T>,
  signal?: AbortSignal,
): Promise<T[]> {
  const controller = new AbortController();
  const shared = createSignalCombiner(controller.signal)(signal);
  try {
    return await Promise.all(items.map((item, index) => task(item, shared, index)));
  } catch (error) {
    controller.abort(error);
    throw error;
  }
}
