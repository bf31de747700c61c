// The back end for CPUs, Metal and Vulkan.
import type { Pooling } from "../../../../model/config/embedder-config.ts";
import type {
  AdamWState,
  AdamWUpdate,
  Backend,
  BackendPassOptions,
  EncoderModel,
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
import { listWeightSpecs } from "../../model.ts";
import type { EncoderInput } from "../../nn/ops.ts";
import type { ExecutionLimits } from "../../settings.ts";
import type { GgmlAdaptedModel, GgmlModel } from "./adapted-model.ts";
import { runEncoder } from "./encoder.ts";
import { planMemory } from "./memory.ts";
import { computeOutputStates } from "./output-states.ts";
import type { Device } from "./runtime/device.ts";
import { GgmlDecodeRunner } from "./sampling/runner.ts";
import { measureGigaflops, measureWeightsPerSecond } from "./speed.ts";
import { GgmlStore } from "./store.ts";
import { applyAdamW, computeSquaredNorm } from "./training/adamw.ts";
import { runPass } from "./training/pass.ts";
import { createTokenHead } from "./training/token-head.ts";
import { TransposedWeightCache } from "./transposed-weights.ts";

export class GgmlBackend implements Backend {
  readonly device: Device;
  readonly halfType: FloatType;

  constructor(device: Device) {
    this.device = device;
    this.halfType = device.halfType;
  }

  withLock<T>(action: () => T | Promise<T>): Promise<T> {
    return this.device.withLock(action);
  }

  createStore(specs: readonly TensorSpec[]): GgmlStore {
    return new GgmlStore(this.device, specs);
  }

  createModel(layout: WeightLayout, precision: FloatType, quantize?: "q8" | "q4"): GgmlModel {
    const { config } = layout;
    const threadCount = config.hiddenSize < 256 ? 1 : undefined;
    const weights = new GgmlStore(this.device, listWeightSpecs(layout, precision, quantize), threadCount);
    return { backend: this, device: this.device, config, weights, precision, threadCount };
  }

  createTrainingCache(
    adaptedModel: GgmlAdaptedModel,
    { transposes }: ExecutionLimits,
  ): TransposedWeightCache | undefined {
    const { model, adapter } = adaptedModel;
    if (!transposes || !adapter || this.device.kind !== "cpu") return undefined;
    adaptedModel.transposedWeights = new TransposedWeightCache(this.device, model, adapter.tensors);
    return adaptedModel.transposedWeights;
  }

  createDecodeRunner(adaptedModel: GgmlAdaptedModel, limits: SamplingLimits): DecodeRunner {
    return new GgmlDecodeRunner(adaptedModel, limits);
  }

  runTokenPass(
    adaptedModel: GgmlAdaptedModel,
    sequences: readonly PackableSequence[],
    head: TokenHead,
    options: BackendPassOptions & { gradients?: GgmlStore },
  ): Promise<void> {
    return runPass(adaptedModel, sequences, createTokenHead(head), options);
  }

  computeLastHiddenStates(
    adaptedModel: GgmlAdaptedModel,
    sequences: readonly PackableSequence[],
    options: BackendPassOptions,
  ): Promise<Float32Array[]> {
    return computeOutputStates(adaptedModel, sequences, options);
  }

  runEncoder(
    model: EncoderModel & { weights: GgmlStore },
    inputs: readonly EncoderInput[],
    output: Pooling | "logits",
    signal?: AbortSignal,
  ): Promise<Float32Array[]> {
    return runEncoder(this.device, model, inputs, output, signal);
  }

  async measureSpeed(): Promise<{ gigaflops: number; weightsPerSecond: number }> {
    const gigaflops = await measureGigaflops(this.device);
    return { gigaflops, weightsPerSecond: await measureWeightsPerSecond(this.device) };
  }

  computeSquaredNorm(model: GgmlModel, gradients: GgmlStore): Promise<number> {
    return computeSquaredNorm(model, gradients);
  }

  applyAdamW(model: GgmlModel, state: AdamWState<GgmlStore>, update: AdamWUpdate): Promise<void> {
    return applyAdamW(model, state, update);
  }

  releaseWorkspace(): void {
    this.device.releaseWorkspace();
  }

  planMemory(workload: Workload, budgetBytes?: number): MemoryPlan {
    const gpu = this.device.kind !== "cpu";
    budgetBytes ??= gpu ? this.device.getFreeBytes() : getAvailableHostBytes();
    return planMemory({ ...workload, gpu }, budgetBytes);
  }
}
