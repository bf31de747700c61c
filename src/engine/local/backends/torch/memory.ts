// Predicts this back end's memory from a model's shape, and selects the limits that fit.
import { clamp, sum } from "../../../../util/numbers.ts";
import type { FloatType, MemoryPlan, TensorSpec, WeightLayout, Workload } from "../../backend.ts";
import type { SamplingLimits } from "../../batching/decode-runner.ts";
import {
  BYTES_PER_VALUE,
  computeTrainingBytes,
  computeWeightBytes,
  countParameters,
  createTooLargeError,
  getAvailableHostBytes,
  PROGRAM_BYTES,
} from "../../memory.ts";
import { isEmbeddingWeight, listWeightSpecs } from "../../model.ts";
import type { TorchAdaptedModel } from "./adapted-model.ts";
import { QUERY_CHUNK_LENGTH } from "./attention/portable.ts";
import { supportsFlashAttention } from "./attention/select.ts";
import type { TorchDevice } from "./runtime/tensor.ts";
import { getSamplingChunkLength, PREFILL_CONTEXT_FACTOR } from "./sampling/runner.ts";
import { BATCH_CONTEXT_FACTOR } from "./training/pass.ts";
import { getHeadChunkLength } from "./training/token-head.ts";

export const CUDA_CONTEXT_BYTES = 0.4e9;
/** With the kernels that load on first use, and the libraries' workspaces. */
const CUDA_RUNTIME_BYTES = CUDA_CONTEXT_BYTES + 0.8e9;
/** Beside an offloaded optimizer: the CUDA libraries, the rollouts, and the largest tensor while it is saved. */
const HOST_RESERVE_BYTES = 6e9;
/** For what the estimate of a workspace misses, and the allocator's rounding. */
const MARGIN = 1.1;
const MIN_BATCH_TOKENS = 256;

/** The embedding matrices stay unquantized: they are read by row, and dequantizing the head would double each step. */
export function getWeightSpecs(layout: WeightLayout, precision: FloatType, quantize?: "q8" | "q4"): TensorSpec[] {
  return listWeightSpecs(layout, precision, quantize).map((spec) =>
    isEmbeddingWeight(spec.name) ? { ...spec, type: precision } : spec,
  );
}

export function getWeightBytes(workload: Workload): number {
  return computeWeightBytes(workload, getWeightSpecs(workload.layout, workload.precision, workload.quantize));
}

/** The bytes of one slot of the KV cache, and those that sampling needs beside the cache. */
export function estimateSamplingCosts(
  { model, vocabSize }: TorchAdaptedModel,
  { packTokens, maxLanes }: SamplingLimits,
): { slotBytes: number; workspaceBytes: number } {
  const layout: WeightLayout = { config: model.config, baseVocabSize: vocabSize, hasHead: true };
  const costs = createCostModel({ layout, precision: model.precision, maxSequenceLength: packTokens }, model.device);
  return { slotBytes: costs.slotBytes, workspaceBytes: MARGIN * costs.getSamplingBytes(packTokens, maxLanes) };
}

/** Bytes of each kind of temporary tensor. */
function createCostModel(
  workload: Pick<Workload, "layout" | "precision" | "quantize" | "maxSequenceLength">,
  device: TorchDevice,
) {
  const { layout, precision, maxSequenceLength } = workload;
  const { config } = layout;
  const { layerCount, hiddenSize, intermediateSize, headCount, kvHeadCount, headDim } = config;
  const queryWidth = headCount * headDim;
  const keyWidth = kvHeadCount * headDim;
  const elementBytes = BYTES_PER_VALUE[precision];
  const scoreBytes = supportsFlashAttention({ device, precision, config })
    ? 0
    : 16 * headCount * QUERY_CHUNK_LENGTH * maxSequenceLength;
  const dequantizedBytes = workload.quantize ? 4 * intermediateSize * hiddenSize * elementBytes : 0;
  // One layer's activations, and the rotations.
  const forwardWidth = 4 * intermediateSize + 5 * hiddenSize + 5 * queryWidth + 8 * keyWidth + headDim ** 2;
  // The norms' inputs, the projections, the rotated heads, and attention's output.
  const savedWidth = 2 * hiddenSize + 2 * intermediateSize + 3 * queryWidth + 3 * keyWidth;
  const getForwardBytes = (tokenCount: number): number =>
    tokenCount * forwardWidth * elementBytes + scoreBytes + dequantizedBytes;
  return {
    slotBytes: 2 * layerCount * keyWidth * elementBytes,
    /** For each token whose activations are kept in all layers. */
    keptTokenBytes: layerCount * (savedWidth - hiddenSize) * elementBytes,
    /** With every layer recomputed. */
    getTrainingBytes(packTokens: number): number {
      const tokenCount = Math.max(packTokens, maxSequenceLength);
      const headBytes =
        getHeadChunkLength(packTokens) * layout.baseVocabSize * (4 + (precision === "f32" ? 0 : elementBytes));
      // Each segment's copy of its prefix's keys and values, and their gradients for every query head.
      const contextBytes = BATCH_CONTEXT_FACTOR * packTokens * (4 * keyWidth + 2 * queryWidth) * elementBytes;
      const layerBytes =
        getForwardBytes(tokenCount) + Math.max(contextBytes, tokenCount * 2 * intermediateSize * elementBytes);
      return tokenCount * (layerCount + 2) * hiddenSize * elementBytes + Math.max(layerBytes, headBytes);
    },
    /** Beside the KV cache: a prefill or a scoring pass, the logits, and the temporaries of the decode step's graphs. */
    getSamplingBytes(packTokens: number, rowCount: number): number {
      const contextBytes = (PREFILL_CONTEXT_FACTOR * packTokens + maxSequenceLength) * 2 * keyWidth * elementBytes;
      const logitBytes =
        Math.max(4 * getHeadChunkLength(packTokens), 8 * getSamplingChunkLength(packTokens)) * layout.baseVocabSize;
      return (
        Math.max(getForwardBytes(Math.max(packTokens, maxSequenceLength)) + contextBytes, logitBytes) +
        2 * getForwardBytes(rowCount)
      );
    },
  };
}

/** The fastest limits within `budgetBytes`. */
export function planMemory(workload: Workload, device: TorchDevice, budgetBytes: number): MemoryPlan {
  const { layout, tuning, maxSequenceLength } = workload;
  const isGpu = device.kind === "cuda";
  const costs = createCostModel(workload, device);
  const program = isGpu ? CUDA_RUNTIME_BYTES : 2 * PROGRAM_BYTES;
  const weights = getWeightBytes(workload) + (workload.otherModelBytes ?? 0);
  const parameterCount = tuning?.mode === "full" ? countParameters(layout) : 0;
  // Gradients exist only between a backward pass and its step, when there is no KV cache.
  const gradientBytes = 4 * parameterCount;
  const optimizerBytes = 12 * parameterCount;

  // The smallest batch that keeps a GPU busy while the host launches kernels. On a CPU, larger ones are no faster.
  const maxBatchTokens = isGpu ? clamp(2 ** Math.round(Math.log2(1e7 / layout.config.hiddenSize)), 2048, 16_384) : 1024;
  const tryPlan = (offloadOptimizer: boolean, packTokens: number): MemoryPlan & { neededBytes: number } => {
    const training = computeTrainingBytes(workload) - (offloadOptimizer ? optimizerBytes : 0);
    const availableBytes = budgetBytes - program - weights - training;
    const maxLanes = isGpu ? Math.min(4096, packTokens) : 64;
    const samplingBytes = MARGIN * costs.getSamplingBytes(packTokens, maxLanes) - gradientBytes;
    const minTrainingBytes = tuning ? MARGIN * costs.getTrainingBytes(packTokens) : 0;

    const { kvHeadCount, headDim } = layout.config;
    const cacheTokens = Math.floor(
      clamp(
        (availableBytes - samplingBytes) / MARGIN / costs.slotBytes,
        maxSequenceLength,
        2 ** 30 / (kvHeadCount * headDim),
      ),
    );
    const keptTokens = Math.floor(
      clamp((availableBytes - minTrainingBytes) / MARGIN / costs.keptTokenBytes, 0, 2 ** 24),
    );
    const usedSlotCount = Math.min(
      cacheTokens,
      Math.min(workload.concurrentSequenceCount, maxLanes) * maxSequenceLength,
    );
    const keptBytes = tuning ? Math.min(keptTokens, Math.max(packTokens, maxSequenceLength)) * costs.keptTokenBytes : 0;
    const workspace = Math.max(minTrainingBytes + keptBytes, samplingBytes + usedSlotCount * costs.slotBytes);
    const parts = { program, weights, training, workspace };
    const minWorkspace = Math.max(
      minTrainingBytes,
      samplingBytes + Math.min(usedSlotCount, maxSequenceLength) * costs.slotBytes,
    );
    return {
      limits: {
        packTokens,
        keptTokens,
        maxLanes,
        cacheTokens,
        offloadOptimizer,
        plannedFor: `torch ${device.kind}` as const,
      },
      parts,
      peak: sum(Object.values(parts)),
      neededBytes: program + weights + training + minWorkspace,
    };
  };

  const canOffload = isGpu && optimizerBytes > 0 && optimizerBytes + HOST_RESERVE_BYTES <= getAvailableHostBytes();
  const candidates = [];
  for (let packTokens = maxBatchTokens; packTokens >= MIN_BATCH_TOKENS; packTokens /= 2) {
    const resident = tryPlan(false, packTokens);
    // Offloading adds seconds to a step. That is less than RL loses to a KV cache that is too small for its rollouts.
    const isCacheTooSmall =
      resident.limits.cacheTokens < Math.min(workload.concurrentSequenceCount, 64) * maxSequenceLength;
    const offloaded = canOffload ? [tryPlan(true, packTokens)] : [];
    candidates.push(...(isCacheTooSmall ? [...offloaded, resident] : [resident, ...offloaded]));
  }
  const fitting = candidates.find(({ neededBytes }) => neededBytes <= budgetBytes);
  if (!fitting)
    throw createTooLargeError(workload, budgetBytes, Math.min(...candidates.map(({ neededBytes }) => neededBytes)));
  const { limits: sizes, parts, peak } = fitting;
  return { limits: sizes, parts, peak };
}
