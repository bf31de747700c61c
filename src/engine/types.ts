// The interfaces that every engine implements. Samplers and trainers operate on token ids only.

import type { SamplingSettings } from "../clients/types.ts";
import type { Tokenizer } from "../model/tokenizer/tokenizer.ts";
import type { Closable } from "../util/disposable.ts";
import type { JobOptions } from "../util/progress.ts";

export interface SampleRequest extends SamplingSettings {
  prefix: readonly number[];
  /** One continuation is sampled for each seed, from an independent random stream. */
  seeds: readonly number[];
  maxTokens: number;
  /** A continuation ends with the first of these ids, or with the token that completes one of these texts. */
  stops: readonly number[];
  stopTexts?: readonly string[];
  /** Called for each token as it is sampled, by engines that support streaming. */
  onToken?: (continuation: number, token: number) => unknown;
}

export interface Continuation {
  /** Includes the stop token. */
  tokens: number[];
  /** The log-probability of each token, at the request's temperature and before top-k, top-p and min-p. */
  logprobs: number[];
  stop: "stop" | "length";
}

export interface Sampler {
  /** `[request][seed]`. Calls may overlap; the sampler handles batching and prefix sharing. */
  sample(requests: readonly SampleRequest[], signal?: AbortSignal): Promise<Continuation[][]>;
}

export interface Sequence {
  tokens: readonly number[];
  /** The loss positions: ascending indices into `tokens`, each at least 1. */
  trained: readonly number[];
}

/**
 * ∂loss/∂log-probability of one trained token, before the division by `Step.divisor`, so of order 1.
 * `index` is an index into `Sequence.trained`. The function is called exactly once for each trained token.
 */
export type TokenGradient = (sequence: number, index: number, logprob: number) => number;

export interface PassOptions {
  /** Logits are divided by it. Default 1. */
  temperature?: number;
  signal?: AbortSignal;
}

/** The options of one AdamW step. */
export interface Step {
  learningRate: number;
  /** The learning rate for the embeddings of the plan tags and the end-of-turn token, under LoRA. */
  tokenLearningRate: number;
  betas: readonly [number, number];
  epsilon: number;
  weightDecay: number;
  /** The maximum gradient norm; 0 disables clipping. */
  clipNorm: number;
  /** The accumulated gradient is divided by this before clipping. */
  divisor: number;
}

export interface StepResult {
  /** Before clipping; absent if the engine does not report it. */
  gradientNorm?: number;
  /** False if the gradient was not finite and was dropped. */
  applied: boolean;
}

export interface Trainer {
  /** `[sequence][trained token]`, under the weights being trained or under the frozen reference. */
  logprobs(
    sequences: readonly Sequence[],
    options?: PassOptions & { under?: "policy" | "reference" },
  ): Promise<Float32Array[]>;
  /** Adds to the gradient that the next step applies. */
  backward(sequences: readonly Sequence[], gradient: TokenGradient, options?: PassOptions): Promise<void>;
  step(step: Step): Promise<StepResult>;
  /** Writes weights and optimizer state into an existing, empty directory. */
  save(directory: string): Promise<void>;
  /** Called before a directory that `save` may have written is deleted. Deletes what a server stores for it. */
  deleteRemoteState?(checkpointDirectory: string): Promise<void>;
}

/** A model that is sampled from and trained. */
export interface Policy extends Sampler, Trainer, Closable {
  /** Resets the prefix cache, which affects rounding, so that later results do not depend on earlier sampling. */
  forget?(): Promise<void>;
}

export type Tuning = { mode: "full" } | { mode: "lora"; rank: number; alpha: number; targets: readonly string[] };

export interface SamplerSpec extends JobOptions {
  /** The base model: its directory, and its hub id or path. */
  directory: string;
  name: string;
  tokenizer: Tokenizer;
  /** A directory that `Trainer.save` wrote. */
  checkpoint?: string;
}

export interface PolicySpec extends SamplerSpec {
  tuning: Tuning;
  /** The plan tags and the end-of-turn token, whose embeddings are trained along with a LoRA adapter. */
  trainedTokens: readonly number[];
  seed: number;
  /** Whether to restore the optimizer state from `checkpoint` too. */
  resume?: boolean;
  /** The reference model of the KL penalty: a checkpoint, or the policy before any training. */
  reference?: { checkpoint?: string };
  /** Any well-formed response, on which an engine can verify that two models give equal log-probabilities. */
  example?: Sequence;
}

export interface Engine extends Closable {
  /** Whether each plan tag is added to the vocabulary as one token. If not, tags are plain text. */
  readonly addsTokens: boolean;
  openPolicy(spec: PolicySpec): Promise<Policy>;
  openSampler(spec: SamplerSpec): Promise<Sampler & Closable>;
}
