import { availableParallelism } from "node:os";
import { z } from "zod";
import type { DeviceName } from "../../util/device.ts";

export const localSchema = z.strictObject({
  /** Default: torch on an NVIDIA GPU, and ggml on any other device. */
  backend: z.enum(["ggml", "torch"]).optional(),
  /** Default: every core. */
  threads: z.int().min(1).max(512).optional(),
  precision: z.enum(["auto", "f32", "bf16", "f16"]).default("auto"),
  /** The quantization of the frozen base model. */
  quantize: z.enum(["q8", "q4"]).optional(),
  /** The memory budget in GB. Default: the memory that is free when the run starts. */
  memory: z.number().positive().optional(),
});

export type LocalSettings = z.output<typeof localSchema> & { device: DeviceName };

export function getThreadCount({ threads }: Pick<LocalSettings, "threads">): number {
  return threads ?? (Number(process.env.DPWRITER_THREADS) || availableParallelism());
}

/** Limits from the memory plan. They affect rounding, so run.json stores them under these keys. */
export const executionLimitsSchema = z.strictObject({
  /** The maximum number of tokens in a micro-batch. */
  packTokens: z.int().positive(),
  /** The token count above which activations are recomputed in the backward pass. */
  keptTokens: z.int().nonnegative(),
  /** The maximum number of KV cache slots. */
  maxLanes: z.int().positive(),
  /** The capacity of the KV cache. */
  cacheTokens: z.int().positive(),
  /** Whether the sampler may hold a copy of the weights with the adapter merged in. */
  merges: z.boolean().optional(),
  /** Whether training may cache the transposed frozen weights. It changes no result, so a resume plans it again. */
  transposes: z.boolean().optional(),
  /** Whether AdamW's master weights and moments stay in host memory. */
  offloadOptimizer: z.boolean().optional(),
  /** Absent for ggml. */
  plannedFor: z.enum(["torch cpu", "torch cuda"]).optional(),
});

export type ExecutionLimits = z.output<typeof executionLimitsSchema>;

/**
 * The limits for resuming a run. The `stored` ones reproduce its rounding, and are kept unless they were planned for
 * another back end, or for CUDA, whose kernels are not deterministic anyway.
 */
export function getResumeLimits(stored: ExecutionLimits, planned: ExecutionLimits): ExecutionLimits {
  const keepsStored = stored.plannedFor === planned.plannedFor && planned.plannedFor !== "torch cuda";
  return keepsStored ? { ...stored, transposes: planned.transposes } : planned;
}
