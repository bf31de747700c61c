// Assigns KV slots to jobs, and finds the cached prefixes to copy instead of recomputing. It holds no tensors.
import { commonPrefixLength, findMax } from "../../../../../util/numbers.ts";
import type { SamplingLimits } from "../../../batching/decode-runner.ts";
import type { JobQueue, SamplingJob } from "../../../batching/job-queue.ts";
import { type CachedPrefix, findCachedPrefix, getCachedLength, type KvCopy, type KvSlot } from "./kv-slots.ts";

interface ManagedSlot extends KvSlot {
  /** Set until the job's entire call ends, so that the call's next stage finds the slot's contents intact. */
  job?: SamplingJob;
  /** A slot that is still prefilling the start of this slot's prefix. */
  prefillSource?: ManagedSlot;
  lastUsed: number;
}

type RunningSlot = ManagedSlot & { job: SamplingJob };

/** The shortest shared prefix for which waiting for another slot's prefill is faster than recomputing it. */
const MIN_SHARED_PREFIX_TOKENS = 16;

export class SlotAllocator {
  readonly limits: SamplingLimits;
  slots: ManagedSlot[] = [];
  private clock = 0;

  constructor(limits: SamplingLimits) {
    this.limits = limits;
  }

  /** Releases the slots of `call`, finished or not. Their contents remain available as cached prefixes. */
  release(call: object): void {
    for (const slot of this.slots) {
      if (slot.job?.call !== call) continue;
      slot.job = slot.prefillSource = undefined;
      slot.lastUsed = ++this.clock;
    }
  }

  getRunningSlots(): RunningSlot[] {
    return this.slots.filter(isRunning) as RunningSlot[];
  }

  /** The maximum cache length that any running job can reach. */
  getMaxCacheLength(): number {
    return findMax(this.getRunningSlots().map(({ job }) => getMaxJobLength(job)));
  }

  /** The running slots that are not waiting for a `prefillSource`. */
  getReadySlots(): RunningSlot[] {
    return this.getRunningSlots().filter((slot) => !slot.prefillSource);
  }

  /** Starts as many jobs as fit. All returned copies read from the cache's state before this call. */
  admit(queue: JobQueue): KvCopy[] {
    const sources = this.slots.map((slot) => ({ ...slot }));
    const copies: KvCopy[] = [];
    const startPrefill = (slot: ManagedSlot, cached?: CachedPrefix): void => {
      slot.prefilledCount = cached ? getCachedLength(cached) : 0;
      slot.prefillSource = this.findPrefillSource(slot);
      if (slot.prefillSource) slot.prefilledCount = 0;
      else if (cached) copies.push({ ...cached, targetSlotIndex: slot.index });
    };
    for (const slot of this.slots) {
      const source = slot.prefillSource;
      if (source && (!isRunning(source) || source.prefilledCount >= getSharedLength(source, slot))) {
        startPrefill(slot, findCachedPrefix(source, slot.prefix));
      }
    }

    const tryStart = (job: SamplingJob): boolean => {
      const freeSlots = this.findFreeSlots(job);
      if (freeSlots.length === 0) return false;
      const cachedPrefixes = sources.map((source) => findCachedPrefix(source, job.request.prefix));
      const cachedLengths = cachedPrefixes.map(getCachedLength);
      const maxLength = findMax(cachedLengths);
      const cachedSlot = freeSlots.find(({ index }) => cachedLengths[index] === maxLength);
      const slot =
        cachedSlot ?? freeSlots.reduce((oldest, other) => (other.lastUsed < oldest.lastUsed ? other : oldest));
      this.slots[slot.index] = Object.assign(slot, { job, prefix: job.request.prefix, sequences: job.sequences });
      startPrefill(slot, cachedPrefixes[cachedSlot?.index ?? cachedLengths.indexOf(maxLength)]);
      return true;
    };
    queue.admit(tryStart, (call) => this.slots.some((slot) => slot.job?.call === call));
    return copies;
  }

  /** All slots have the same capacity, so the longest job limits their number. */
  private findFreeSlots(job: SamplingJob): ManagedSlot[] {
    const runningSlots = this.getRunningSlots();
    const maxLength = Math.max(getMaxJobLength(job), this.getMaxCacheLength());
    const slotCount = Math.max(1, Math.min(this.limits.maxLanes, Math.floor(this.limits.cacheTokens / maxLength)));
    if (runningSlots.some(({ index }) => index >= slotCount)) return [];
    const idleSlots = this.slots.slice(0, slotCount).filter((slot) => !isRunning(slot));
    const freeSlots = idleSlots.filter((slot) => !slot.job || slot.job.call === job.call);
    if (freeSlots.length > 0) return freeSlots;
    if (this.slots.length < slotCount)
      return [{ index: this.slots.length, prefix: [], prefilledCount: 0, sequences: [], lastUsed: 0 }];
    return runningSlots.length === 0 ? idleSlots : [];
  }

  private findPrefillSource(slot: ManagedSlot): ManagedSlot | undefined {
    const candidates = this.getReadySlots().filter((other) => other !== slot);
    const lengths = candidates.map((other) => getSharedLength(other, slot));
    const maxLength = findMax(lengths);
    if (maxLength < slot.prefilledCount + MIN_SHARED_PREFIX_TOKENS) return undefined;
    return candidates[lengths.indexOf(maxLength)];
  }
}

function getMaxJobLength({ request, sequences }: SamplingJob): number {
  return request.prefix.length + sequences.length * request.maxTokens;
}

function isRunning({ job, sequences }: ManagedSlot): boolean {
  return job !== undefined && sequences.some(({ done }) => !done);
}

function getSharedLength(prefillSource: KvSlot, target: KvSlot): number {
  return Math.min(commonPrefixLength(prefillSource.prefix, target.prefix), target.prefix.length - 1);
}
