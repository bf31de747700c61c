import { SettingError } from "../../util/errors.ts";
import type {
  Continuation,
  PassOptions,
  Policy,
  SampleRequest,
  Sequence,
  Step,
  StepResult,
  TokenGradient,
} from "../types.ts";
import type { AdaptedModel } from "./backend.ts";
import type { PassLimits } from "./batching/packing.ts";
import { type CheckpointHeader, saveCheckpoint } from "./checkpoint.ts";
import type { LocalSampler } from "./sampling/sampler.ts";
import type { Optimizer } from "./training/optimizer.ts";
import { computeLogprobs, runForwardBackward } from "./training/passes.ts";

export interface PolicyParts {
  adaptedModel: AdaptedModel;
  reference?: AdaptedModel;
  sampler: LocalSampler;
  optimizer: Optimizer;
  limits: PassLimits;
  /** Frees all of the above. */
  close(): Promise<void>;
}

export class LocalPolicy implements Policy, AsyncDisposable {
  readonly parts: PolicyParts;

  constructor(parts: PolicyParts) {
    this.parts = parts;
  }

  sample(requests: readonly SampleRequest[], signal?: AbortSignal): Promise<Continuation[][]> {
    return this.parts.sampler.sample(requests, signal);
  }

  forget(): Promise<void> {
    return this.parts.sampler.reset();
  }

  async logprobs(
    sequences: readonly Sequence[],
    { under = "policy", ...options }: PassOptions & { under?: "policy" | "reference" } = {},
  ): Promise<Float32Array[]> {
    const adaptedModel = under === "policy" ? this.parts.adaptedModel : this.parts.reference;
    if (!adaptedModel) throw new Error("This policy was opened without a reference");
    return computeLogprobs(adaptedModel, sequences, { ...this.parts.limits, ...options });
  }

  async backward(sequences: readonly Sequence[], gradient: TokenGradient, options?: PassOptions): Promise<void> {
    const { adaptedModel, sampler, optimizer, limits } = this.parts;
    await sampler.reset();
    try {
      await runForwardBackward(adaptedModel, sequences, gradient, {
        ...limits,
        ...options,
        gradients: optimizer.gradients,
      });
    } catch (error) {
      // Discard the partial gradient, so that the next step does not apply it.
      await adaptedModel.model.backend.withLock(() => optimizer.gradients.clear());
      throw error;
    }
  }

  async step(step: Step): Promise<StepResult> {
    const { adaptedModel, sampler, optimizer } = this.parts;
    for (const name of ["learningRate", "tokenLearningRate", "weightDecay", "epsilon"] as const) {
      if (!Number.isFinite(step[name])) throw new SettingError(`${name} must be finite; received ${step[name]}`);
    }
    await sampler.reset();
    return adaptedModel.model.backend.withLock(() => optimizer.step(step, !adaptedModel.adapter));
  }

  save(directory: string): Promise<void> {
    const { model, adapter } = this.parts.adaptedModel;
    const header: CheckpointHeader = adapter
      ? { version: 1, mode: "lora", scale: adapter.scale, tokens: [...adapter.tokens] }
      : { version: 1, mode: "full" };
    return model.backend.withLock(() => saveCheckpoint(directory, header, this.parts.optimizer));
  }

  close(): Promise<void> {
    return this.parts.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
