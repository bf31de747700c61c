// Retries for downloads, and the response headers in which any server requests a delay.
import { setTimeout as sleep } from "node:timers/promises";
import type { JobOptions } from "./progress.ts";

/** A server that requests a longer delay has an hourly or daily quota, which is reported instead of awaited. */
export const MAX_RETRY_DELAY_MS = 900_000;
const CONNECTION_RETRY_DELAYS_MS = [100, 1000, 3000];
/** The delays of Python's huggingface_hub. */
const STATUS_RETRY_DELAYS_MS = [1000, 2000, 4000, 8000, 8000];

/** A connection failure, or a `response` for whose status `isTransientStatus` is true. */
export class TransientError extends Error {
  override name = "TransientError";
  readonly hasResponse: boolean;
  readonly retryDelayMs?: number;

  constructor(message: string, { response, ...options }: ErrorOptions & { response?: Response } = {}) {
    super(message, options);
    this.hasResponse = response !== undefined;
    this.retryDelayMs = response && parseRetryDelay(Object.fromEntries(response.headers));
  }
}

export function isTransientStatus(status: number): boolean {
  return status === 408 || status === 429 || status >= 500;
}

/**
 * The requested delay in milliseconds: from `Retry-After-Ms` (OpenAI and Azure), `Retry-After` (seconds or a date), or
 * the reset time of an exhausted quota in `RateLimit`, such as `"api";r=0;t=55`. Header names must be in lower case.
 */
export function parseRetryDelay(headers: Record<string, string | string[] | undefined>): number | undefined {
  const retryAfter = `${headers["retry-after"] || "none"}`;
  const exhaustedQuotas = `${headers.ratelimit}`.matchAll(/;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)/g);
  // `t` is rounded to seconds, so the quota may reset up to a second later.
  const resetDelays = Array.from(exhaustedQuotas, ([, seconds]) => (Number(seconds) + 1) * 1000);
  const delay = [
    Number(headers["retry-after-ms"]),
    Number(retryAfter) * 1000,
    Date.parse(retryAfter) - Date.now(),
    Math.max(...resetDelays),
  ].find(Number.isFinite);
  return delay === undefined ? undefined : Math.max(delay, 0);
}

export interface RetryOptions extends JobOptions {
  /** Called after a failure. If it returns true, earlier failures no longer count towards the limit. */
  hasProgressed?: () => Promise<boolean>;
}

/** Calls `action` again after each `TransientError`, until the retries are exhausted. */
export async function runWithRetries<T>(action: () => Promise<T>, options: RetryOptions): Promise<T> {
  const { signal, onProgress, hasProgressed } = options;
  for (let failureCount = 0; ; failureCount++) {
    try {
      return await action();
    } catch (error) {
      signal?.throwIfAborted();
      if (!(error instanceof TransientError)) throw error;
      if (await hasProgressed?.()) failureCount = 0;
      const defaultDelaysMs = error.hasResponse ? STATUS_RETRY_DELAYS_MS : CONNECTION_RETRY_DELAYS_MS;
      if (failureCount >= defaultDelaysMs.length) throw error;
      const delayMs = error.retryDelayMs ?? defaultDelaysMs[failureCount];
      if (delayMs > MAX_RETRY_DELAY_MS) {
        throw new Error(`${error.message} (try again in ${Math.ceil(delayMs / 60_000)} minutes)`, { cause: error });
      }
      if (error.hasResponse) {
        onProgress?.({ type: "info", message: `${error.message}. Retrying in ${Math.ceil(delayMs / 1000)} s` });
      }
      await sleep(delayMs, undefined, { signal });
    }
  }
}
