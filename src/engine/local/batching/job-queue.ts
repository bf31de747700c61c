// The order in which waiting jobs are offered to the KV cache. No tensors.
import type { Random } from "../../../util/random.ts";
import type { Continuation, SampleRequest } from "../../types.ts";

/** One continuation while it is decoded. */
export interface SequenceState extends Continuation {
  /** An index into its request's `seeds`. */
  index: number;
  /** Gives one uniform value for each token. */
  random: Random;
  /** How many of `tokens` are in the KV cache. */
  cachedCount: number;
  done: boolean;
}

/** Continuations of one request that are admitted together. */
export interface SamplingJob {
  /** Identifies the call of `Sampler.sample` that it belongs to. */
  call: object;
  request: SampleRequest;
  sequences: SequenceState[];
}

export class JobQueue {
  private waiting: SamplingJob[] = [];
  private arrived: SamplingJob[] = [];

  get length(): number {
    return this.arrived.length + this.waiting.length;
  }

  add(job: SamplingJob): void {
    this.arrived.push(job);
  }

  remove(call: object): void {
    this.arrived = this.arrived.filter((job) => job.call !== call);
    this.waiting = this.waiting.filter((job) => job.call !== call);
  }

  /**
   * Offers jobs to `tryStart`, and removes those that it accepts. New jobs go first, as they usually extend a prefix that
   * is still cached. After a rejection only calls that `holdsCache` are served, so that the rejected job cannot starve.
   */
  admit(tryStart: (job: SamplingJob) => boolean, holdsCache: (call: object) => boolean = () => false): void {
    let rejected = false;
    this.waiting = this.arrived
      .splice(0)
      .concat(this.waiting)
      .filter((job) => {
        if (rejected && !holdsCache(job.call)) return true;
        if (tryStart(job)) return false;
        rejected = true;
        return true;
      });
  }
}
