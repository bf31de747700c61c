// The back end for NVIDIA GPUs. It also runs on libtorch's CPU kernels, which is how it is tested without one.
import pLimit from "p-limit";
import type { Pooling } from "../../../../model/config/embedder-config.ts";
import type {
  AdamWState,
  AdamWUpdate,
  Backend,
  FloatType,
  MemoryPlan,
  TensorSpec,
  TokenHead,
  WeightLayout,
  Workload,
} from "../../backend.ts";
import type { DecodeRunner, SamplingLimits } from "../../batching/decode-runner.ts";
import type { PackableSequence } from "../../batching/packing.ts";
import { getAvailableHostBytes } from "../../memory.ts";
import type { EncoderInput } from "../../nn/ops.ts";
import type { TorchAdaptedModel, TorchModel } from "./adapted-model.ts";
import { CacheBudget } from "./cache-budget.ts";
import { packInputs, runEncoderBatch, type TorchEncoderModel } from "./encoder.ts";
import { CUDA_CONTEXT_BYTES, estimateSamplingCosts, getWeightBytes, getWeightSpecs, planMemory } from "./memory.ts";
import { emptyAllocatorCache } from "./runtime/cuda.ts";
import { CPU, type TorchDevice } from "./runtime/tensor.ts";
import { TorchDecodeRunner } from "./sampling/runner.ts";
import { measureSpeed } from "./speed.ts";
import { TorchStore } from "./store.ts";
import { yieldAndCheckSignal } from "./tape.ts";
import { applyAdamW, computeSquaredNorm } from "./training/adamw.ts";
import { computeOutputStates, runPass, type TorchRunOptions } from "./training/pass.ts";
import { createTokenHead, getHeadChunkLength } from "./training/token-head.ts";

export class TorchBackend implements Backend {
  readonly device: TorchDevice;
  readonly halfType: FloatType;
  private readonly lock = pLimit(1);
  private readonly cacheBudget: CacheBudget;

  constructor(device: TorchDevice) {
    this.device = device;
    // Older GPUs and most CPUs emulate bf16, and a bf16 model's activations can overflow f16.
    this.halfType = device.computeCapability >= 8 ? "bf16" : "f32";
    this.cacheBudget = new CacheBudget(device);
  }

  withLock<T>(action: () => T | Promise<T>): Promise<T> {
    return this.lock(action);
  }

  /** Vectors take the type of the first tensor, which is a matrix. */
  createStore(specs: readonly TensorSpec[], { offload = false } = {}): TorchStore {
    return new TorchStore(offload ? CPU : this.device, specs[0].type as FloatType, specs);
  }

  createModel(layout: WeightLayout, precision: FloatType, quantize?: "q8" | "q4"): TorchModel {
    const weights = this.createStore(getWeightSpecs(layout, precision, quantize));
    return { backend: this, device: this.device, config: layout.config, weights, precision };
  }

  createDecodeRunner(adaptedModel: TorchAdaptedModel, limits: SamplingLimits): DecodeRunner {
    return new TorchDecodeRunner(adaptedModel, limits, this.cacheBudget, estimateSamplingCosts(adaptedModel, limits));
  }

  runTokenPass(
    adaptedModel: TorchAdaptedModel,
    sequences: readonly PackableSequence[],
    head: TokenHead,
    options: TorchRunOptions,
  ): Promise<void> {
    if (options.gradients) this.cacheBudget.freeIdleCaches();
    const tokenHead = createTokenHead(head, getHeadChunkLength(options.packTokens), options.signal);
    return runPass(adaptedModel, sequences, tokenHead, options);
  }

  readonly computeLastHiddenStates = computeOutputStates;

  async runEncoder(
    model: TorchEncoderModel,
    inputs: readonly EncoderInput[],
    output: Pooling | "logits",
    signal?: AbortSignal,
  ): Promise<Float32Array[]> {
    const results: Float32Array[] = new Array(inputs.length);
    for (const batch of packInputs(model, inputs)) {
      await yieldAndCheckSignal(signal);
      const packed = batch.map((index) => inputs[index]);
      const rows = await this.withLock(() => runEncoderBatch(model, packed, output));
      for (const [i, index] of batch.entries()) results[index] = rows[i];
    }
    return results;
  }

  measureSpeed(): Promise<{ gigaflops: number; weightsPerSecond: number }> {
    return this.withLock(() => measureSpeed(this.device, this.halfType));
  }

  async computeSquaredNorm(_model: TorchModel, gradients: TorchStore): Promise<number> {
    return computeSquaredNorm(gradients);
  }

  applyAdamW(model: TorchModel, state: AdamWState<TorchStore>, update: AdamWUpdate): Promise<void> {
    return applyAdamW(model, state, update);
  }

  releaseWorkspace(): void {
    if (this.device.kind === "cuda") emptyAllocatorCache(this.device);
  }

  planMemory(workload: Workload, budgetBytes?: number): MemoryPlan {
    return planMemory(workload, this.device, budgetBytes ?? this.measureBudget(workload));
  }

  /** What is free, and what the plan counts but is already in use. */
  private measureBudget(workload: Workload): number {
    if (this.device.kind === "cpu") return getAvailableHostBytes();
    return this.cacheBudget.reclaimMemory() + CUDA_CONTEXT_BYTES + (workload.isLoaded ? getWeightBytes(workload) : 0);
  }
}
