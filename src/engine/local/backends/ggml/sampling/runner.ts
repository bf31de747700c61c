// Each step decodes one token of every unfinished sequence, and prefills a chunk of any new prefix.
import { findMax, roundUp } from "../../../../../util/numbers.ts";
import type { SampleRequest } from "../../../../types.ts";
import type { DecodeRunner, SampledToken, SamplingLimits } from "../../../batching/decode-runner.ts";
import type { JobQueue } from "../../../batching/job-queue.ts";
import type { GgmlAdaptedModel } from "../adapted-model.ts";
import { KERNEL_BLOCK } from "../matmul.ts";
import type { DeviceTensorStore } from "../runtime/store.ts";
import { DecodeStepRunner, type SlotBatch } from "./decode-step.ts";
import { KvCache } from "./kv-cache.ts";
import { getUsedLength, type KvCopy, type ScheduledToken, scheduleTokens } from "./kv-slots.ts";
import { mergeAdapter } from "./merge.ts";
import { SlotAllocator } from "./slot-allocator.ts";

/** Attention spans a whole slot and masks the other sequences' entries. That work is wasted, so only short ones share. */
const MAX_SEQUENCES_PER_SLOT = 4;
const MAX_SHARED_SLOT_TOKENS = 192;
const MAX_PREFILL_TOKENS = 512;

export class GgmlDecodeRunner implements DecodeRunner {
  private readonly adaptedModel: GgmlAdaptedModel;
  private readonly limits: SamplingLimits;
  computedTokenCount = 0;
  private readonly allocator: SlotAllocator;
  private mergedWeights?: DeviceTensorStore;
  private cache?: KvCache;
  private stepRunner?: DecodeStepRunner;

  constructor(adaptedModel: GgmlAdaptedModel, limits: SamplingLimits) {
    this.adaptedModel = adaptedModel;
    this.limits = limits;
    this.allocator = new SlotAllocator(limits);
  }

  get isIdle(): boolean {
    return this.allocator.getRunningSlots().length === 0;
  }

  getMaxSequencesPerJob({ maxTokens }: SampleRequest): number {
    return maxTokens <= MAX_SHARED_SLOT_TOKENS ? MAX_SEQUENCES_PER_SLOT : 1;
  }

  async step(queue: JobQueue): Promise<SampledToken[]> {
    if (!this.cache) {
      // Free the last training pass's activations and transposed weights for the KV cache and the merged weights.
      this.adaptedModel.transposedWeights?.free();
      this.adaptedModel.model.device.releaseWorkspace();
      if (this.limits.merges !== false) this.mergedWeights ??= await mergeAdapter(this.adaptedModel);
    }
    // Do not await between here and sizing the cache: an abort would change which slots are running.
    const copies = this.allocator.admit(queue);
    const slots = this.allocator.getReadySlots();
    let prefillBudget = MAX_PREFILL_TOKENS;
    const batches = slots.flatMap((slot): SlotBatch | [] => {
      const tokens = scheduleTokens(slot, prefillBudget);
      if (slot.prefilledCount < slot.prefix.length) prefillBudget -= tokens.length;
      return tokens.length > 0 ? { job: slot.job, tokens } : [];
    });
    if (batches.length === 0) return [];
    const tokens = batches.flatMap((batch) => batch.tokens);
    const cache = await this.prepareCache(copies, tokens);
    this.stepRunner ??= new DecodeStepRunner({ ...this.adaptedModel, mergedWeights: this.mergedWeights });
    const sampled = await this.stepRunner.run(cache, batches);

    this.computedTokenCount += tokens.length;
    for (const { slot, sequenceIndex } of tokens) {
      if (sequenceIndex === undefined) slot.prefilledCount++;
      else slot.sequences[sequenceIndex].cachedCount++;
    }
    return sampled;
  }

  release(call: object): void {
    this.allocator.release(call);
  }

  free(): void {
    this.cache?.free();
    this.mergedWeights?.free();
    this.cache = this.mergedWeights = this.stepRunner = undefined;
    this.allocator.slots = [];
  }

  /** Applies `copies`, in a larger cache if this step needs one. The cache grows on demand, not to the token limit. */
  private async prepareCache(copies: KvCopy[], tokens: readonly ScheduledToken[]): Promise<KvCache> {
    const oldCache = this.cache;
    const { slots, limits } = this.allocator;
    const running = this.allocator.getRunningSlots();
    const usedLength = findMax([...running.map(getUsedLength), ...tokens.map(({ cacheIndex }) => cacheIndex + 1)]);
    const slotCount = findMax(running.map(({ index }) => index)) + 1;
    const minCapacity = roundUp(usedLength, KERNEL_BLOCK);
    if (oldCache && slotCount <= oldCache.shape.slotCount && minCapacity <= oldCache.shape.capacity) {
      await oldCache.copyFrom(oldCache, copies);
      return oldCache;
    }

    const grownCapacity = Math.min(minCapacity * 1.25 + 256, this.allocator.getMaxCacheLength());
    const preferredCapacity = Math.max(grownCapacity, oldCache?.shape.capacity ?? 0);
    const maxCapacity = limits.cacheTokens / slotCount;
    const capacity = roundUp(Math.max(minCapacity, Math.min(preferredCapacity, maxCapacity)), KERNEL_BLOCK);
    slots.length = Math.max(slotCount, Math.min(slots.length, Math.floor(limits.cacheTokens / capacity)));
    for (const slot of slots)
      if (getUsedLength(slot) > capacity) Object.assign(slot, { prefilledCount: 0, sequences: [] });
    const retainedCopies = slots
      .filter(({ index }) => !copies.some(({ targetSlotIndex: to }) => to === index))
      .map((slot) => ({
        sourceSlotIndex: slot.index,
        targetSlotIndex: slot.index,
        prefixLength: getUsedLength(slot),
        sequenceLength: 0,
        sequenceStart: 0,
        sequenceStride: 1,
      }));
    const cache = new KvCache(this.adaptedModel.model, { slotCount: slots.length, capacity });
    this.cache = cache;
    try {
      if (oldCache) await cache.copyFrom(oldCache, [...retainedCopies, ...copies]);
    } finally {
      oldCache?.free();
    }
    return cache;
  }
}
