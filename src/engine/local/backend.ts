// The interface between the local engine and a tensor library. Code outside backends/ uses a library only through it.
import type { Pooling } from "../../model/config/embedder-config.ts";
import type { EncoderConfig } from "../../model/config/encoder-config.ts";
import type { ModelConfig } from "../../model/config/model-config.ts";
import type { Weights } from "../../model/safetensors/tensors.ts";
import type { Step, Tuning } from "../types.ts";
import type { DecodeRunner, SamplingLimits } from "./batching/decode-runner.ts";
import type { OutputPosition, PackableSequence, PassLimits } from "./batching/packing.ts";
import type { EncoderInput } from "./nn/ops.ts";
import type { ExecutionLimits } from "./settings.ts";

export type FloatType = "f32" | "f16" | "bf16";

export interface TensorSpec {
  name: string;
  /** A back end may keep a vector or an embedding matrix in the type of its activations instead. */
  type: FloatType | "q8_0" | "q4_0";
  /** Row-major, as in safetensors: [rows, columns], or [columns] for a vector. */
  shape: readonly number[];
}

/** Named tensors on the device, which start as zeros. Call all methods but `load` inside `Backend.withLock`. */
export interface TensorStore {
  /** Reading it throws once the store is freed. */
  readonly specs: ReadonlyMap<string, TensorSpec>;
  /** Converts the first `rowCount` rows of the file's tensor `storedName` into the tensor `name`. */
  load(name: string, file: Weights, storedName: string, rowCount: number): Promise<void>;
  /** The tensor must be f32. */
  writeRows(name: string, firstRow: number, values: Float32Array): void;
  /** The tensor must be f32. */
  read(name: string): Float32Array;
  readRows(name: string, rowIndices: readonly number[]): Promise<Float32Array>;
  /** Converts every tensor of `source`, an f32 store with the same names and shapes, into this store. */
  copyFrom(source: TensorStore): Promise<void>;
  /** Sets every value to zero. */
  clear(): void;
  free(): void;
}

/** Determines the shapes of a model's weights. */
export interface WeightLayout {
  config: ModelConfig;
  /** The tokenizer's size without added tokens. Embedding rows beyond it in the file are never read. */
  baseVocabSize: number;
  /** False for an embedder, which stops at the last hidden state. */
  hasHead: boolean;
}

export interface Model {
  backend: Backend;
  config: ModelConfig;
  weights: TensorStore;
  /** The type of matmul operands, saved activations and the KV cache. */
  precision: FloatType;
}

/**
 * LoRA. `<linear>.lora_A` is [rank, inputs] and `<linear>.lora_B` is [rank, outputs], the transpose of PEFT's.
 * `<embedding>.rows` is [tokens, hiddenSize], added to the frozen rows of `tokens`; a new token's frozen row is zero.
 */
export interface Adapter {
  tensors: TensorStore;
  /** alpha ÷ rank */
  scale: number;
  /** Ascending ids. */
  tokens: readonly number[];
}

/** A base model with an optional adapter: the weights that one pass uses. */
export interface AdaptedModel {
  model: Model;
  adapter?: Adapter;
  /** Ids at or above this have no token and zero probability. */
  vocabSize: number;
}

export interface EncoderModel {
  config: EncoderConfig;
  weights: TensorStore;
  precision: FloatType;
}

/** The output head of a language model, evaluated at given target tokens. */
export interface TokenHead {
  temperature: number;
  getTarget(output: OutputPosition): number;
  /** Receives the target's log-probability and returns ∂loss/∂log-probability, which only training uses. */
  onLogprob(output: OutputPosition, logprob: number): number;
}

export interface BackendPassOptions extends PassLimits {
  /** If given, the pass also runs backward, and accumulates into this store. */
  gradients?: TensorStore;
  signal?: AbortSignal;
}

/** Four f32 stores with the same names and shapes. */
export interface AdamWState<Store extends TensorStore = TensorStore> {
  masterWeights: Store;
  gradients: Store;
  firstMoments: Store;
  secondMoments: Store;
  /** The number of updates so far, including the one being applied. */
  stepCount: number;
}

export interface AdamWUpdate extends Pick<Step, "betas" | "epsilon"> {
  /** The gradients are multiplied by this before the update. */
  gradientScale: number;
  getRates(name: string): Pick<Step, "learningRate" | "weightDecay">;
  /** True in full fine-tuning, where the updated master weights are also copied into the model's weights. */
  updatesModel: boolean;
}

export interface Workload {
  layout: WeightLayout;
  precision: FloatType;
  quantize?: "q8" | "q4";
  /** Absent for inference. */
  tuning?: Tuning;
  reference: boolean;
  maxSequenceLength: number;
  /** The number of sequences to sample concurrently; 0 if nothing is sampled. */
  concurrentSequenceCount: number;
  /** The size of other models in the same memory, such as a reward model. */
  otherModelBytes?: number;
  /** Whether the weights are on the device already, and so are not part of its free memory. */
  isLoaded?: boolean;
}

export interface MemoryPlan {
  limits: ExecutionLimits;
  /** Peak usage in bytes: the total, and by component. */
  peak: number;
  parts: Record<"program" | "weights" | "training" | "workspace", number>;
}

/** One device of one tensor library. It accepts only the models and stores that it created. */
export interface Backend {
  /** The type in which it multiplies the weights of a 16-bit model fastest. */
  readonly halfType: FloatType;
  /** Runs `action` when no other action is using the device. It is not reentrant. */
  withLock<T>(action: () => T | Promise<T>): Promise<T>;

  /** `offload` keeps the tensors in host memory, which suits only optimizer state. */
  createStore(specs: readonly TensorSpec[], options?: { offload?: boolean }): TensorStore;
  createModel(layout: WeightLayout, precision: FloatType, quantize?: "q8" | "q4"): Model;
  /** Attaches to the model a cache that speeds up repeated backward passes. The caller frees the result. */
  createTrainingCache?(adaptedModel: AdaptedModel, sizes: ExecutionLimits): { free(): void } | undefined;
  createDecodeRunner(adaptedModel: AdaptedModel, limits: SamplingLimits): DecodeRunner;

  // These take the lock themselves.
  runTokenPass(
    adaptedModel: AdaptedModel,
    sequences: readonly PackableSequence[],
    head: TokenHead,
    options: BackendPassOptions,
  ): Promise<void>;
  /** For each sequence, the hidden state at its one output, through the score head if the model has one. */
  computeLastHiddenStates(
    adaptedModel: AdaptedModel,
    sequences: readonly PackableSequence[],
    options: BackendPassOptions,
  ): Promise<Float32Array[]>;
  /** For each input, its pooled hidden states (the mean may be left as a sum) or the classifier's logits. */
  runEncoder(
    model: EncoderModel,
    inputs: readonly EncoderInput[],
    output: Pooling | "logits",
    signal?: AbortSignal,
  ): Promise<Float32Array[]>;
  /** Runs a benchmark that takes a fraction of a second. */
  measureSpeed(): Promise<{ gigaflops: number; weightsPerSecond: number }>;

  // Call these inside `withLock`.
  computeSquaredNorm(model: Model, gradients: TensorStore): Promise<number>;
  applyAdamW(model: Model, state: AdamWState, update: AdamWUpdate): Promise<void>;
  /** Frees the memory reserved for temporary tensors. */
  releaseWorkspace(): void;

  /** `budgetBytes` defaults to the available memory. Throws a LimitError if the workload does not fit. */
  planMemory(workload: Workload, budgetBytes?: number): MemoryPlan;
}

/** f32 tensors with the names and shapes of `store`'s. */
export function getF32Specs(store: TensorStore): TensorSpec[] {
  return Array.from(store.specs.values(), (spec) => ({ ...spec, type: "f32" }));
}

/** A vector counts as one row. */
export function getMatrixShape({ shape }: Pick<TensorSpec, "shape">): [rowCount: number, columnCount: number] {
  return shape.length === 1 ? [1, shape[0]] : [shape[0], shape[1]];
}
