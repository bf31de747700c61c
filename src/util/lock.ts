// One writer at a time, across processes.
import { statSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { dirname } from "node:path";
import { setTimeout } from "node:timers/promises";
import { lock } from "proper-lockfile";
import { ConflictError } from "./errors.ts";
import type { JobOptions } from "./progress.ts";

/** A killed process's lock counts as abandoned after this long. */
export const STALE_MS = 10_000;
const HEARTBEAT_MS = 1000;
const POLL_MS = 100;

export interface LockOptions extends JobOptions {
  /** The locked file or directory, and its kind as messages name it, such as "run". */
  path: string;
  resourceKind: string;
  lockfilePath: string;
}

type OnLost = (error: Error) => void;
type Unlock = () => Promise<void>;

/** Tries until the lock is free. `onBusy` is called after each try that fails, and may throw. */
async function pollForLock(
  lockfilePath: string,
  onBusy: () => void,
  onLost: OnLost,
  signal?: AbortSignal,
): Promise<Unlock> {
  await mkdir(dirname(lockfilePath), { recursive: true });
  const options = { lockfilePath, realpath: false, stale: STALE_MS, update: HEARTBEAT_MS, onCompromised: onLost };
  for (; ; await setTimeout(POLL_MS)) {
    signal?.throwIfAborted();
    try {
      return await lock(lockfilePath, options);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ELOCKED") throw error;
      onBusy();
    }
  }
}

/** Makes this process the only writer, until the returned function is called. A live writer's lock is an error. */
export function acquireExclusiveLock(
  { path, resourceKind, lockfilePath, signal, onProgress }: LockOptions,
  onLost: OnLost,
): Promise<Unlock> {
  let previousMtime: number | undefined;
  // A running process updates its lock's mtime. A killed process's lock keeps its mtime until it is stale.
  function throwIfOwnerIsAlive(): void {
    const mtime = statSync(lockfilePath, { throwIfNoEntry: false })?.mtimeMs;
    if (previousMtime && mtime && mtime !== previousMtime)
      throw new ConflictError(`${path}: another process is writing this ${resourceKind}`);
    if (!previousMtime)
      onProgress?.({ type: "info", message: `${path} is locked: waiting to see if its writer is alive` });
    previousMtime = mtime;
  }
  return pollForLock(lockfilePath, throwIfOwnerIsAlive, onLost, signal);
}

/** `use` gets a signal that also aborts if the lock is lost. */
export async function withLock<T>(
  acquireLock: (onLost: OnLost) => Promise<Unlock>,
  signal: AbortSignal | undefined,
  use: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const lost = new AbortController();
  const unlock = await acquireLock((error) => lost.abort(error));
  try {
    return await use(signal ? AbortSignal.any([signal, lost.signal]) : lost.signal);
  } finally {
    if (!lost.signal.aborted) await unlock();
  }
}

/** Throws a `ConflictError` if a running process holds the lock. */
export function withExclusiveLock<T>(options: LockOptions, use: (signal: AbortSignal) => Promise<T>): Promise<T> {
  return withLock((onLost) => acquireExclusiveLock(options, onLost), options.signal, use);
}

/** Waits for the lock, and reports `waiting` once. It guards caches, so a lost lock is not an error. */
export async function withBlockingLock<T>(
  { lockfilePath, waiting, signal, onProgress }: JobOptions & { lockfilePath: string; waiting: string },
  use: () => Promise<T>,
): Promise<T> {
  let attemptCount = 0;
  function reportWaiting(): void {
    if (attemptCount++ === 0) onProgress?.({ type: "info", message: waiting });
  }
  const unlock = await pollForLock(lockfilePath, reportWaiting, () => {}, signal);
  return use().finally(() => unlock().catch(() => {}));
}
