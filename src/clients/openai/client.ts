// The retry policy for every server: bounded concurrency, shared back-off, and aborting all tasks on a fatal error.
import { setTimeout as sleep } from "node:timers/promises";
import pLimit, { type LimitFunction } from "p-limit";
import { createSignalCombiner, raceWithAbort } from "../../util/abort.ts";
import { ServerSetupError } from "../../util/errors.ts";
import { MAX_RETRY_DELAY_MS } from "../../util/retry.ts";
import { RequestError } from "../http/request-error.ts";
import type { ChatResult } from "../types.ts";
import { createHttpClientFactory, type HttpClient } from "./http.ts";
import type { ServerSettings } from "./settings.ts";

/** One attempt, which may send several requests. It throws a `RequestError` if one fails. */
export type RequestTask<T> = (http: HttpClient) => Promise<T>;

const MAX_BACKOFF_MS = 60_000;
/** After this many `quota` errors with no requested delay and no success, the account is assumed to have no credit. */
const MAX_QUOTA_RETRY_COUNT = 3;
/** The server is considered down after this many consecutive tasks have exhausted their retries. */
const MAX_CONSECUTIVE_FAILURES = 8;

export class RetryingClient {
  readonly settings: ServerSettings;
  private readonly createHttpClient: (signal: AbortSignal) => HttpClient;
  private readonly limit: LimitFunction;
  /** Aborts the pending tasks. `abortTasks` replaces it, so that later tasks try the server again. */
  private abortController = new AbortController();
  private combineSignal = createSignalCombiner(this.abortController.signal);
  private pausedUntil = 0;
  private hasConnected = false;
  private successCount = 0;
  private consecutiveFailureCount = 0;

  constructor(settings: ServerSettings) {
    this.settings = settings;
    this.createHttpClient = createHttpClientFactory(settings);
    this.limit = pLimit(settings.concurrency);
  }

  /** Resolves with `failure` if only this task failed. An error that affects all tasks rejects every pending call. */
  run<T>(task: RequestTask<T>, callerSignal?: AbortSignal): Promise<ChatResult<T>> {
    const signal = this.combineSignal(callerSignal);
    const queued = this.limit(() => this.runWithRetries(task, signal));
    return raceWithAbort(queued, signal);
  }

  /** Like `run`, but throws on a `failure`. */
  async runOrThrow<T>(task: RequestTask<T>, signal?: AbortSignal): Promise<T> {
    const result = await this.run(task, signal);
    if (result.failure !== undefined) throw new Error(`${this.settings.url}: ${result.failure}`);
    return result.value;
  }

  async close(): Promise<void> {
    this.abortController.abort(new Error(`The client of ${this.settings.url} has been closed`));
  }

  /** A task holds its concurrency slot during back-off, so that an overloaded server gets fewer requests. */
  private async runWithRetries<T>(task: RequestTask<T>, signal: AbortSignal): Promise<ChatResult<T>> {
    const { retries, backoffSeconds } = this.settings;
    let failureCount = 0;
    let previousSuccessCount = this.successCount;
    for (;;) {
      while (performance.now() < this.pausedUntil) await sleep(this.pausedUntil - performance.now(), null, { signal });
      const outcome = await this.runAttempt(task, signal);
      if (!(outcome instanceof RequestError)) return outcome;

      signal.throwIfAborted();
      const { kind, message, retryDelayMs = 0 } = outcome;
      const isThrottled = kind === "rateLimited" || kind === "quota";
      if (kind === "unreachable" && !this.hasConnected) this.abortTasks(Error, `${message}. Is the server running?`);
      this.hasConnected = true;
      if (kind === "configuration") this.abortTasks(ServerSetupError, message);
      if (kind === "permanent") return { failure: message };
      if (retryDelayMs > MAX_RETRY_DELAY_MS)
        this.abortTasks(Error, `${message} (try again in ${Math.ceil(retryDelayMs / 60_000)} minutes)`);

      // A rate limit does not consume retries while other tasks succeed.
      failureCount = isThrottled && this.successCount > previousSuccessCount ? 1 : failureCount + 1;
      previousSuccessCount = this.successCount;
      if (kind === "quota" && failureCount > (retryDelayMs ? retries : Math.min(retries, MAX_QUOTA_RETRY_COUNT))) {
        this.abortTasks(ServerSetupError, message);
      }
      if (failureCount > retries) {
        if (kind === "unreachable") this.abortTasks(Error, `${message}. The server has gone away`);
        if (++this.consecutiveFailureCount >= MAX_CONSECUTIVE_FAILURES)
          this.abortTasks(Error, `requests keep failing: ${message}`);
        return { failure: `${message} (attempts: ${failureCount})` };
      }

      const backoffMs = Math.min(backoffSeconds * 1000 * 2 ** (failureCount - 1), MAX_BACKOFF_MS);
      // Jitter only lengthens the delay, so that the default retries span a one-minute rate limit window.
      const delayMs = retryDelayMs || backoffMs * (1 + Math.random() / 4);
      if (isThrottled || retryDelayMs) this.pausedUntil = Math.max(this.pausedUntil, performance.now() + delayMs);
      else await sleep(delayMs, null, { signal });
    }
  }

  private async runAttempt<T>(task: RequestTask<T>, signal: AbortSignal): Promise<{ value: T } | RequestError> {
    signal.throwIfAborted();
    try {
      const value = await task(this.createHttpClient(signal));
      this.hasConnected = true;
      this.successCount++;
      this.consecutiveFailureCount = 0;
      return { value };
    } catch (error) {
      signal.throwIfAborted();
      if (error instanceof RequestError) return error;
      throw error;
    }
  }

  private abortTasks(ErrorClass: new (message: string) => Error, message: string): never {
    const error = new ErrorClass(`${this.settings.url}: ${message}`);
    this.abortController.abort(error);
    this.abortController = new AbortController();
    this.combineSignal = createSignalCombiner(this.abortController.signal);
    this.hasConnected = false;
    this.consecutiveFailureCount = 0;
    throw error;
  }
}
