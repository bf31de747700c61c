import type { Step, StepResult } from "../../types.ts";
import { type AdamWState, getF32Specs, type Model, type TensorStore } from "../backend.ts";

/** AdamW on f32 master weights, with PyTorch's arithmetic. */
export class Optimizer implements AdamWState {
  private readonly model: Model;
  readonly masterWeights: TensorStore;
  readonly gradients: TensorStore;
  readonly firstMoments: TensorStore;
  readonly secondMoments: TensorStore;
  stepCount = 0;

  /** `offload` keeps the moments in host memory. */
  constructor(model: Model, masters: TensorStore, offload = false) {
    this.model = model;
    this.masterWeights = masters;
    const specs = getF32Specs(masters);
    this.gradients = model.backend.createStore(specs);
    this.firstMoments = model.backend.createStore(specs, { offload });
    this.secondMoments = model.backend.createStore(specs, { offload });
  }

  /** Applies the accumulated gradient, unless it is not finite, and clears it. Call it inside `Backend.withLock`. */
  async step(step: Step, updatesModel: boolean): Promise<StepResult> {
    const { model } = this;
    const gradientNorm = Math.sqrt(await model.backend.computeSquaredNorm(model, this.gradients)) / step.divisor;
    const applied = Number.isFinite(gradientNorm);
    if (applied) {
      const clipScale = step.clipNorm > 0 ? Math.min(1, step.clipNorm / (gradientNorm + 1e-6)) : 1;
      this.stepCount++;
      await model.backend.applyAdamW(model, this, {
        betas: step.betas,
        epsilon: step.epsilon,
        gradientScale: clipScale / step.divisor,
        getRates: (name) => getRates(name, step),
        updatesModel,
      });
    }
    this.gradients.clear();
    return { gradientNorm, applied };
  }

  free(): void {
    for (const store of [this.gradients, this.firstMoments, this.secondMoments]) store.free();
  }
}

/** An adapter's embedding rows use `tokenLearningRate`. They, norms and biases have no weight decay. */
function getRates(name: string, step: Step): Pick<Step, "learningRate" | "weightDecay"> {
  if (name.endsWith(".rows")) return { learningRate: step.tokenLearningRate, weightDecay: 0 };
  return { learningRate: step.learningRate, weightDecay: /(norm\.weight|\.bias)$/.test(name) ? 0 : step.weightDecay };
}
