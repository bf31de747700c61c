// Runs one step's tokens through the model, and samples the next token of each sequence whose prefix is complete.
import { findBalancedSplitIndex, sum } from "../../../../../util/numbers.ts";
import type { SampledToken } from "../../../batching/decode-runner.ts";
import type { SamplingJob } from "../../../batching/job-queue.ts";
import type { GgmlAdaptedModel } from "../adapted-model.ts";
import { type Device, isBalancedSplit } from "../runtime/device.ts";
import { groupSlots } from "./attention-groups.ts";
import { DecodeGraph } from "./decode-graph.ts";
import type { KvCache } from "./kv-cache.ts";
import type { ScheduledToken } from "./kv-slots.ts";
import { sampleTokens } from "./token-sampling.ts";

/** The tokens scheduled for one slot in one step. */
export interface SlotBatch {
  job: SamplingJob;
  tokens: ScheduledToken[];
}

export class DecodeStepRunner {
  private readonly adaptedModel: GgmlAdaptedModel;
  private readonly graphs = new Map<Device, DecodeGraph>();

  constructor(adaptedModel: GgmlAdaptedModel) {
    this.adaptedModel = adaptedModel;
  }

  /** `batches` is sorted by slot index. Call it inside `device.withLock`. */
  async run(cache: KvCache, batches: readonly SlotBatch[]): Promise<SampledToken[]> {
    const { device, precision, threadCount } = this.adaptedModel.model;
    const tokenCounts = batches.map(({ tokens }) => tokens.length);
    const splitIndex = findBalancedSplitIndex(tokenCounts);
    const firstCount = sum(tokenCounts.slice(0, splitIndex));
    const totalCount = sum(tokenCounts);
    // Each partition reads all the weights, so it needs enough tokens per thread; twice as many in the faster bf16.
    const hasEnoughTokens = totalCount >= device.threadCount * (precision === "bf16" ? 8 : 4);
    const isBalanced = isBalancedSplit([firstCount, totalCount - firstCount], totalCount);
    const shouldPartition = device.canPartition && threadCount !== 1 && hasEnoughTokens && isBalanced;
    if (!shouldPartition) return this.runOnDevice(device, cache, batches);
    const parts = [batches.slice(0, splitIndex), batches.slice(splitIndex)];
    return (await device.runPartitioned((partition, i) => this.runOnDevice(partition, cache, parts[i]))).flat();
  }

  private async runOnDevice(device: Device, cache: KvCache, batches: readonly SlotBatch[]): Promise<SampledToken[]> {
    const tokensBySlot = batches.map(({ tokens }) => tokens);
    const tokens = tokensBySlot.flat();
    // The prefix's last token predicts the first token of every sequence; after that, each has its own output.
    const outputs = batches.flatMap(({ job, tokens: slotTokens }) =>
      slotTokens.flatMap((token) => {
        if (token.sequenceIndex === undefined && token.position < job.request.prefix.length - 1) return [];
        const sequences = token.sequenceIndex === undefined ? job.sequences : [job.sequences[token.sequenceIndex]];
        return { tokenIndex: tokens.indexOf(token), temperature: job.request.temperature || 1, job, sequences };
      }),
    );
    const input = { tokens, outputs, groups: groupSlots(tokensBySlot, device.kind === "cpu" ? 2000 : 100_000) };
    let graph = this.graphs.get(device);
    if (!graph?.canReuse(cache, input)) graph = new DecodeGraph(device, this.adaptedModel, cache, input);
    this.graphs.set(device, graph);
    const distributions = await graph.run(input);
    if (!distributions) return [];

    const requests = outputs.flatMap(({ job, sequences }, rowIndex) =>
      sequences.map((sequence) => ({ rowIndex, job, sequence, settings: job.request, uniform: sequence.random() })),
    );
    const sampled = await sampleTokens(distributions, requests);
    return requests.map(({ job, sequence }, i) => ({ job, sequence, ...sampled[i] }));
  }
}
