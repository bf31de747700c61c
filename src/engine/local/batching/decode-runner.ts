// The contract between the sampler, which owns requests and stop conditions, and a back end, which owns the KV cache.
import type { SampleRequest } from "../../types.ts";
import type { ExecutionLimits } from "../settings.ts";
import type { JobQueue, SamplingJob, SequenceState } from "./job-queue.ts";

export type SamplingLimits = Pick<ExecutionLimits, "packTokens" | "maxLanes" | "cacheTokens" | "merges">;

export interface SampledToken {
  job: SamplingJob;
  sequence: SequenceState;
  token: number;
  /** At the request's temperature, before top-k, top-p and min-p. */
  probability: number;
}

export interface DecodeRunner {
  /** Tokens run through the model so far. */
  computedTokenCount: number;
  /** Whether no admitted sequence is unfinished. */
  readonly isIdle: boolean;
  /** How many of a request's continuations form one job. */
  getMaxSequencesPerJob(request: SampleRequest): number;
  /**
   * Admits the jobs that fit, runs the model, and samples a token for each sequence that is ready for one. The sampler
   * appends the tokens and sets `done` before the next step. Call it inside `Backend.withLock`.
   */
  step(queue: JobQueue): Promise<SampledToken[]>;
  /** Ends a call, finished or not, possibly during a step. Its tokens stay cached for later prefixes. */
  release(call: object): void;
  /** Drops the cache and every admitted job. The runner may be used again. */
  free(): void;
}
