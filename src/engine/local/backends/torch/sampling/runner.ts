// Each step either prefills the jobs that it admits, or decodes one token of every running sequence. When the cache is
// full, the newest sequence is preempted: it goes back to the queue, and is later prefilled with its tokens so far.
import { range, splitIntoChunks, sum } from "../../../../../util/numbers.ts";
import type { SampleRequest } from "../../../../types.ts";
import type { DecodeRunner, SampledToken, SamplingLimits } from "../../../batching/decode-runner.ts";
import type { JobQueue, SamplingJob, SequenceState } from "../../../batching/job-queue.ts";
import type { TorchAdaptedModel } from "../adapted-model.ts";
import type { CacheBudget, CacheOwner } from "../cache-budget.ts";
import { computeLogits } from "../ops/vocabulary.ts";
import * as aten from "../runtime/aten.ts";
import { Scope, withScope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { upload, uploadIndices } from "../runtime/transfer.ts";
import { createDecodeBatch, type DecodeRow } from "./decode-batch.ts";
import { MAX_SEGMENT_QUERIES } from "./decode-step.ts";
import { KvPool } from "./kv-pool.ts";
import { getPrefillStart, type Prefill, runPrefills } from "./prefill.ts";
import { type CacheNode, MAX_NODE_TOKENS, PrefixTree } from "./prefix-tree.ts";
import { DecodeStepCache } from "./step-cache.ts";
import { sampleTokens } from "./token-sampling.ts";

interface RunningSequence {
  job: SamplingJob;
  sequence: SequenceState;
  leaf: CacheNode;
}

/** A prefill costs about two decode steps however small it is, so new jobs wait up to this many steps to be batched. */
const ADMISSION_INTERVAL = 8;
/** After a call ends, its nodes are worth growing the cache for during this many steps: its next stage extends them. */
const RETENTION_STEPS = 3 * ADMISSION_INTERVAL;
/** A step's prefixes may have this many times `packTokens` in all, cached tokens included. */
export const PREFILL_CONTEXT_FACTOR = 16;

/** Rows whose logits exist at a time. */
export function getSamplingChunkLength(packTokens: number): number {
  return Math.min(512, Math.ceil(packTokens / 8));
}

export class TorchDecodeRunner implements DecodeRunner, CacheOwner {
  private readonly adaptedModel: TorchAdaptedModel;
  private readonly limits: SamplingLimits;
  private readonly budget: CacheBudget;
  /** The bytes of one slot, and those that a step needs beside the cache. */
  private readonly costs: { slotBytes: number; workspaceBytes: number };
  computedTokenCount = 0;
  /** Oldest first. */
  private running: RunningSequence[] = [];
  private tree: PrefixTree;
  private readonly pool: KvPool;
  private readonly decodeSteps: DecodeStepCache;
  private readonly callEndSteps = new WeakMap<object, number>();
  private lastSlotCount = 0;
  private stepCount = 0;
  private stepsUntilAdmission = 0;
  private isPrefilling = false;

  constructor(
    adaptedModel: TorchAdaptedModel,
    limits: SamplingLimits,
    budget: CacheBudget,
    costs: { slotBytes: number; workspaceBytes: number },
  ) {
    this.adaptedModel = adaptedModel;
    this.limits = limits;
    this.budget = budget;
    this.costs = costs;
    this.tree = this.createTree();
    this.pool = new KvPool(adaptedModel.model);
    this.decodeSteps = new DecodeStepCache(adaptedModel, this.pool);
  }

  get isIdle(): boolean {
    return this.running.every((running) => this.hasEnded(running));
  }

  getMaxSequencesPerJob(): number {
    return this.limits.maxLanes;
  }

  async step(queue: JobQueue): Promise<SampledToken[]> {
    this.stepCount++;
    for (const running of this.running) if (this.hasEnded(running)) this.tree.release(running.leaf);
    this.running = this.running.filter((running) => !this.hasEnded(running));

    if (queue.length > 0 && (this.running.length === 0 || --this.stepsUntilAdmission <= 0)) {
      const sampled = await this.prefill(queue);
      if (sampled.length > 0) return sampled;
      this.stepsUntilAdmission = ADMISSION_INTERVAL;
    }
    return this.decode(queue);
  }

  release(call: object): void {
    this.callEndSteps.set(call, this.stepCount);
  }

  freeIfIdle(): void {
    if (this.isIdle && !this.isPrefilling) this.free();
  }

  free(): void {
    this.budget.owners.delete(this);
    this.decodeSteps.free();
    this.pool.free();
    // Each growth costs new CUDA graphs, and the next rollout will need about what this one did.
    this.lastSlotCount = Math.max(this.lastSlotCount, this.tree.slotCount);
    this.tree = this.createTree();
    this.running = [];
    this.stepsUntilAdmission = 0;
  }

  private hasEnded({ job, sequence }: RunningSequence): boolean {
    return sequence.done || this.callEndSteps.has(job.call);
  }

  private createTree(): PrefixTree {
    const isStale = ({ call }: CacheNode): boolean =>
      this.stepCount - (this.callEndSteps.get(call as object) ?? this.stepCount) > RETENTION_STEPS;
    const { slotBytes, workspaceBytes } = this.costs;
    const grantSlots = (slotCount: number): number =>
      Math.floor(this.budget.requestGrowth(this, slotCount * slotBytes, workspaceBytes) / slotBytes);
    return new PrefixTree(this.limits.cacheTokens, { isStale, grantSlots }, this.lastSlotCount);
  }

  /** Admits what fits, and samples the first token of each new sequence. */
  private async prefill(queue: JobQueue): Promise<SampledToken[]> {
    const { tree, limits, running } = this;
    const prefills: Prefill[] = [];
    const admitted: RunningSequence[] = [];
    const prefillIndices: number[] = [];
    // Slots for each sequence's next node, so that admitting a job does not soon preempt another.
    let reservedSlotCount = sum(
      running.map(({ job, sequence, leaf }) =>
        getNextCapacity(job.request, sequence.cachedCount + leaf.capacity - leaf.tokens.length),
      ),
    );
    let [computedCount, contextCount, isStepFull] = [0, 0, false];

    queue.admit((job) => {
      const { request, sequences, call } = job;
      // Only a preempted job has tokens already, and it has one sequence.
      const tokens = request.prefix.concat(sequences[0].tokens);
      const neededSlotCount = sequences.length * getNextCapacity(request, sequences[0].tokens.length);
      const isAlone = running.length === 0;
      isStepFull = computedCount >= limits.packTokens || contextCount >= PREFILL_CONTEXT_FACTOR * limits.packTokens;
      const fits =
        running.length + sequences.length <= limits.maxLanes &&
        tree.usedSlotCount + reservedSlotCount + tokens.length + neededSlotCount <= tree.maxSlotCount;
      const inserted = !isStepFull && (isAlone || fits) && tree.insertPrefix(tokens, call, isAlone);
      if (!inserted) return false;

      const prefill = { ...inserted, tokens };
      computedCount += tokens.length - getPrefillStart(prefill);
      contextCount += tokens.length;
      reservedSlotCount += neededSlotCount;
      for (const sequence of sequences) {
        sequence.cachedCount = sequence.tokens.length;
        tree.acquire(inserted.leaf);
        admitted.push({ job, sequence, leaf: inserted.leaf });
        running.push(admitted[admitted.length - 1]);
        prefillIndices.push(prefills.length);
      }
      tree.release(inserted.leaf);
      prefills.push(prefill);
      return true;
    });
    if (prefills.length === 0) return [];
    this.stepsUntilAdmission = isStepFull ? 0 : ADMISSION_INTERVAL;
    this.computedTokenCount += computedCount;

    this.resizePool();
    using owner = new Scope();
    this.isPrefilling = true;
    const computeLastHiddenStates = await runPrefills(
      this.adaptedModel,
      this.pool,
      prefills,
      limits.packTokens,
      owner,
    ).finally(() => {
      this.isPrefilling = false;
    });
    for (const { leaf } of prefills)
      for (let node = leaf; node.isPending; node = node.parent as CacheNode) node.isPending = false;
    return this.sample(admitted, () =>
      aten.indexSelect(computeLastHiddenStates, 0, uploadIndices(computeLastHiddenStates.device, prefillIndices)),
    );
  }

  private decode(queue: JobQueue): SampledToken[] {
    const { tree, running } = this;
    const rows: DecodeRow[] = [];
    while (rows.length < running.length) {
      const current = running[rows.length];
      const { job, sequence } = current;
      if (current.leaf.tokens.length === current.leaf.capacity) {
        const capacity = getNextCapacity(job.request, sequence.cachedCount);
        const node = tree.appendNode(current.leaf, capacity, job.call, running.length === 1);
        if (!node) {
          const preempted = running.pop() as RunningSequence;
          tree.release(preempted.leaf);
          queue.add({ ...preempted.job, sequences: [preempted.sequence] });
          continue;
        }
        current.leaf = node;
      }
      const token = sequence.tokens[sequence.cachedCount];
      const position = job.request.prefix.length + sequence.cachedCount;
      rows.push({ token, position, slot: tree.appendToken(current.leaf, token), leaf: current.leaf });
      sequence.cachedCount++;
    }
    if (rows.length === 0) return [];
    this.computedTokenCount += rows.length;

    this.resizePool();
    const { headCount, kvHeadCount } = this.adaptedModel.model.config;
    const batch = createDecodeBatch(rows, Math.max(1, Math.floor((MAX_SEGMENT_QUERIES * kvHeadCount) / headCount)));
    return this.sample(running, () => this.decodeSteps.run(batch));
  }

  private resizePool(): void {
    if (this.pool.slotCount === this.tree.slotCount) return;
    this.decodeSteps.free();
    this.pool.growTo(this.tree.slotCount);
  }

  /** `computeHidden` gives one row for each sequence. It runs after the uploads, each of which waits for the device. */
  private sample(sequences: readonly RunningSequence[], computeHidden: () => Tensor): SampledToken[] {
    const { adaptedModel } = this;
    const inputs = new Float64Array(2 * sequences.length);
    sequences.forEach(({ job, sequence }, i) => {
      inputs[i] = sequence.random();
      inputs[sequences.length + i] = 1 / (job.request.temperature || 1);
    });
    const sampled: SampledToken[] = [];
    withScope(() => {
      const uploaded = upload(adaptedModel.model.device, inputs).view(2, -1, 1);
      const hidden = computeHidden();
      const scaled = aten.cast(aten.multiply(hidden, aten.cast(uploaded.select(0, 1), "f32")), hidden.dtype);
      for (const rowIndices of splitIntoChunks(
        range(sequences.length),
        getSamplingChunkLength(this.limits.packTokens),
      )) {
        withScope(() => {
          const [rows, uniforms] = [scaled, uploaded.select(0, 0)].map((tensor) =>
            tensor.narrow(0, rowIndices[0], rowIndices.length),
          );
          const settings = rowIndices.map((rowIndex) => sequences[rowIndex].job.request);
          const probabilities = withScope(() => aten.softmax(computeLogits(adaptedModel, rows), 1));
          for (const { token, probability } of sampleTokens(probabilities, uniforms, settings)) {
            const { job, sequence } = sequences[sampled.length];
            sampled.push({ job, sequence, token, probability });
          }
        });
      }
    });
    return sampled;
  }
}

/** Slots for a sequence's next node. Its last token never runs through the model. */
function getNextCapacity({ maxTokens }: SampleRequest, cachedCount: number): number {
  return Math.min(MAX_NODE_TOKENS, Math.ceil(maxTokens) - 1 - cachedCount);
}
