// Custom losses through the server's importance-sampling loss, −Σ exp(logprob − oldLogprob) × advantage. With the
// current log-probabilities as oldLogprob the ratio is 1, so advantages of −∂loss/∂logprob yield exactly our gradient.
import { InputError, RemoteStateLostError, UnsupportedError } from "../../util/errors.ts";
import type { BaseModel } from "../local/import-weights.ts";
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
import { CheckpointStore } from "./checkpoint.ts";
import { createForwardPass, createTinkerReference, type ReferenceModel } from "./reference.ts";
import type { RemoteModel } from "./remote-model.ts";
import { RemoteSampler } from "./sampler.ts";

/** Both arrays have a value for each token but the first. */
interface PendingGradient {
  tokens: readonly number[];
  logprobs: Float32Array;
  gradients: Float32Array;
}

export class RemotePolicy implements Policy {
  private readonly model: RemoteModel;
  private readonly reference?: ReferenceModel;
  private readonly sampler: RemoteSampler;
  private readonly checkpoints: CheckpointStore;
  /** Buffered until `step` supplies the divisor, so an abort never leaves a partial gradient on the server. */
  private pendingGradients: PendingGradient[] = [];

  constructor(model: RemoteModel, base: BaseModel, reference?: ReferenceModel) {
    this.model = model;
    this.reference = reference;
    this.sampler = new RemoteSampler(model);
    this.checkpoints = new CheckpointStore(model, base);
  }

  sample(requests: readonly SampleRequest[], signal?: AbortSignal): Promise<Continuation[][]> {
    return this.sampler.sample(requests, signal);
  }

  async logprobs(
    sequences: readonly Sequence[],
    { under = "policy", ...options }: PassOptions & { under?: "policy" | "reference" } = {},
  ): Promise<Float32Array[]> {
    validatePass(sequences, options);
    const source = under === "policy" ? createTinkerReference(this.model) : this.reference;
    if (!source) throw new Error("This policy was opened without a reference");
    return source.computeLogprobs(sequences, options.signal);
  }

  async backward(sequences: readonly Sequence[], gradient: TokenGradient, options: PassOptions = {}): Promise<void> {
    validatePass(sequences, options);
    const { logprobs: sequenceLogprobs } = await this.model.runPass(createForwardPass(sequences), options.signal);
    const newGradients = sequences.map(({ tokens, trained }, sequenceIndex): PendingGradient => {
      const logprobs = sequenceLogprobs[sequenceIndex];
      const gradients = new Float32Array(logprobs.length);
      for (let i = 0; i < trained.length; i++)
        gradients[trained[i] - 1] = gradient(sequenceIndex, i, logprobs[trained[i] - 1]);
      return { tokens, logprobs, gradients };
    });
    this.pendingGradients = this.pendingGradients.concat(newGradients);
  }

  async step(step: Step): Promise<StepResult> {
    const { model, pendingGradients } = this;
    const { averagesLoss, ignoredSettings, dropsNonFinite } = model.connection.profile;
    this.pendingGradients = [];
    for (const { gradients } of pendingGradients) {
      const scale = (averagesLoss ? gradients.length * pendingGradients.length : 1) / step.divisor;
      for (let i = 0; i < gradients.length; i++) gradients[i] *= -scale;
    }
    if (!pendingGradients.every(({ logprobs, gradients }) => areAllFinite(logprobs) && areAllFinite(gradients))) {
      return { gradientNorm: Number.NaN, applied: false };
    }

    await this.sampler.reset();
    const data = pendingGradients.map(({ tokens, logprobs, gradients }) => ({
      tokens,
      inputs: { logprobs, advantages: gradients },
    }));
    // Await the result before the optimizer step, which would also apply the partial gradient of a failed pass.
    await model.runPass({ loss: "importance_sampling", forwardOnly: false, data });
    const gradientNorm = await model.runOptimizerStep({
      learning_rate: step.learningRate,
      beta1: step.betas[0],
      beta2: step.betas[1],
      eps: step.epsilon,
      weight_decay: ignoredSettings.weightDecay ? 0 : step.weightDecay,
      grad_clip_norm: step.clipNorm,
    });
    const applied = !Number.isNaN(gradientNorm);
    if (!applied && !dropsNonFinite)
      throw new RemoteStateLostError("The server applied an optimizer step with a non-finite gradient");
    return { gradientNorm, applied };
  }

  save(directory: string): Promise<void> {
    return this.checkpoints.save(directory);
  }

  deleteRemoteState(checkpointDirectory: string): Promise<void> {
    return this.checkpoints.deleteRemoteState(checkpointDirectory);
  }

  async close(): Promise<void> {
    await this.sampler.close();
    await Promise.all([this.model.unload(), this.reference?.close()]);
  }
}

function areAllFinite(values: Float32Array): boolean {
  let total = 0;
  for (let i = 0; i < values.length; i++) total += values[i];
  return Number.isFinite(total);
}

function validatePass(sequences: readonly Sequence[], { temperature = 1, signal }: PassOptions): void {
  signal?.throwIfAborted();
  if (temperature !== 1)
    throw new UnsupportedError(
      `temperature must be 1 for log-probabilities on a Tinker server; received ${temperature}`,
    );
  for (const { tokens, trained } of sequences) {
    if (trained.some((position, i) => !(position > (i > 0 ? trained[i - 1] : 0) && position < tokens.length))) {
      throw new InputError(`A sequence's trained positions must ascend, from 1 to ${tokens.length - 1}`);
    }
  }
}
