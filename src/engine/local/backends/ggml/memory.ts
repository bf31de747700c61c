// Estimates this back end's memory use from a model's shape, and selects limits that fit the budget.
import { clamp, sum } from "../../../../util/numbers.ts";
import type { MemoryPlan, Workload } from "../../backend.ts";
import {
  BYTES_PER_VALUE,
  computeTrainingBytes,
  computeWeightBytes,
  createTooLargeError,
  PROGRAM_BYTES,
} from "../../memory.ts";
import { MAX_SAVED_KEYS } from "./training/attention.ts";

type GgmlWorkload = Workload & { gpu: boolean };

/** Safety factor for the workspace estimate. */
const SAFETY_FACTOR = 1.1;
const CPU_BATCH_TOKENS = 512;

function estimateWorkspaceBytes(workload: GgmlWorkload, tokenCount: number, recompute: boolean): number {
  const { layerCount, hiddenSize, intermediateSize, headCount, kvHeadCount, headDim, qkNorm } = workload.layout.config;
  const querySize = headCount * headDim;
  const keySize = kvHeadCount * headDim;
  const vocabSize = workload.layout.baseVocabSize;
  const operandBytes = workload.gpu ? 4 : BYTES_PER_VALUE[workload.precision];
  const forwardBytes = tokenCount * 4 * (4 * intermediateSize + 4 * hiddenSize + 3 * querySize);
  const logitBytes = (workload.gpu || workload.tuning?.mode === "full" ? 256 : 96) * vocabSize * 4;
  if (!workload.tuning) {
    const fullBytes = Math.max(forwardBytes, logitBytes);
    // Each CPU partition may hold a short batch, and copies of two weights to concatenate with LoRA matrices.
    const partitionBytes =
      Math.max(forwardBytes * Math.min(1, CPU_BATCH_TOKENS / tokenCount), logitBytes) +
      2 * intermediateSize * hiddenSize * operandBytes;
    return workload.gpu ? fullBytes : Math.max(fullBytes, 2 * partitionBytes);
  }

  // Saved per token and layer: the inputs of the norms, the gate and attention, and attention's weights and output.
  const length = clamp(tokenCount, 1, workload.maxSequenceLength);
  const savedKeyCount = Math.min(length, MAX_SAVED_KEYS);
  const attentionSize = ((savedKeyCount / 2 + 64) * headCount * savedKeyCount) / length;
  const normBytes =
    (workload.precision === "f16" ? 4 : operandBytes) * (2 * hiddenSize + (qkNorm ? querySize + keySize : 0));
  const layerBytes = normBytes + operandBytes * (2 * querySize + 2 * keySize + 2 * intermediateSize + attentionSize);
  const savedBytes = tokenCount * (recompute ? layerCount * 4 * hiddenSize + layerBytes : layerCount * layerBytes);
  const headBytes = logitBytes + vocabSize * hiddenSize * operandBytes;
  return savedBytes + Math.max(1.1 * forwardBytes + intermediateSize * hiddenSize * 10, headBytes);
}

/** The fastest limits within `budgetBytes`. If nothing fits, throws an error that lists the settings to change. */
export function planMemory(workload: GgmlWorkload, budgetBytes: number): MemoryPlan {
  const { layerCount, kvHeadCount, headDim } = workload.layout.config;
  const kvBytesPerToken = 2 * layerCount * kvHeadCount * headDim * BYTES_PER_VALUE[workload.precision];
  const maxLanes = workload.gpu ? 128 : 32;
  const fixedBytes = {
    program: workload.gpu ? 0 : PROGRAM_BYTES,
    weights: computeWeightBytes(workload) + (workload.otherModelBytes ?? 0),
    training: computeTrainingBytes(workload),
  };
  const availableBytes = budgetBytes - sum(Object.values(fixedBytes));
  const targetCacheBytes =
    Math.min(workload.concurrentSequenceCount, maxLanes) * workload.maxSequenceLength * kvBytesPerToken;
  const minCacheBytes = Math.min(targetCacheBytes, workload.maxSequenceLength * kvBytesPerToken);

  // Candidates are ordered from the fastest to the smallest. On a CPU, larger batches are no faster.
  const batchSizes = workload.gpu ? [8192, 4096, 2048, 1024, 512, 256] : [CPU_BATCH_TOKENS, 256];
  const plans = [
    ...batchSizes.map((packTokens) => ({
      packTokens,
      keptTokens: Math.max(packTokens, workload.maxSequenceLength) + 512,
    })),
    ...batchSizes.map((packTokens) => ({ packTokens, keptTokens: packTokens + 128 })),
    { packTokens: 256, keptTokens: 0 },
  ].map((sizes) => {
    const tokenCount = Math.max(sizes.packTokens, workload.maxSequenceLength);
    const workspace = Math.max(
      estimateWorkspaceBytes(workload, Math.min(tokenCount, sizes.keptTokens), false),
      tokenCount > sizes.keptTokens ? estimateWorkspaceBytes(workload, tokenCount, true) : 0,
    );
    return { ...sizes, workspace };
  });
  // Sampling and training alternate, so they share the available memory.
  const plan = plans.find(({ workspace }) => SAFETY_FACTOR * workspace <= availableBytes);
  const stepBytes = estimateWorkspaceBytes({ ...workload, tuning: undefined }, 512, false);
  const minBytes = Math.max(SAFETY_FACTOR * plans[plans.length - 1].workspace, stepBytes + minCacheBytes);
  if (!plan || minBytes > availableBytes)
    throw createTooLargeError(workload, budgetBytes, budgetBytes - availableBytes + minBytes);

  // One copy of the frozen linear weights: merged for sampling, or transposed for training.
  const canCopy = workload.tuning?.mode !== "full" && !workload.quantize;
  const copyBytes = canCopy ? computeWeightBytes(workload) - computeEmbeddingBytes(workload) : 0;
  // While the KV cache grows, the old and the new one are both allocated.
  const mergedBytes = SAFETY_FACTOR * (copyBytes + stepBytes) + 2 * targetCacheBytes;
  const merges = workload.concurrentSequenceCount > 0 && copyBytes > 0 && mergedBytes <= availableBytes;
  const reservedBytes = stepBytes + (merges ? copyBytes : 0);
  const tokenCapacity = (availableBytes - SAFETY_FACTOR * reservedBytes) / 2 / kvBytesPerToken;
  const cacheTokens = Math.floor(clamp(tokenCapacity, workload.maxSequenceLength, 2 ** 30 / (kvHeadCount * headDim)));
  const samplingBytes = reservedBytes + 2 * Math.min(targetCacheBytes, cacheTokens * kvBytesPerToken);
  const copyFits = copyBytes > 0 && SAFETY_FACTOR * (plan.workspace + copyBytes) <= availableBytes;
  const transposes = !workload.gpu && !!workload.tuning && copyFits;
  const parts = { ...fixedBytes, workspace: Math.max(plan.workspace + (transposes ? copyBytes : 0), samplingBytes) };
  const { packTokens, keptTokens } = plan;
  return {
    limits: { packTokens, keptTokens, maxLanes, cacheTokens, merges, transposes },
    parts,
    peak: sum(Object.values(parts)),
  };
}

function computeEmbeddingBytes({ layout: { config, baseVocabSize }, precision }: Workload): number {
  return (config.tiedEmbeddings ? 1 : 2) * baseVocabSize * config.hiddenSize * BYTES_PER_VALUE[precision];
}
