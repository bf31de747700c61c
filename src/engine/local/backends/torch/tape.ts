// Reverse-mode autodiff over eager operators. Each saved activation and each gradient is freed after its last use.
import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import type { TorchAdaptedModel } from "./adapted-model.ts";
import * as aten from "./runtime/aten.ts";
import { Scope, withScope } from "./runtime/scope.ts";
import type { Tensor } from "./runtime/tensor.ts";
import type { TorchStore } from "./store.ts";

export interface Variable {
  readonly tensor: Tensor;
  /** Whether it depends on anything that is trained. */
  readonly requiresGrad: boolean;
  /** Computes the tensor again from what is saved anyway, which costs less than keeping it. */
  recompute?: () => Tensor;
}

/** Called during the forward pass, to put what it needs into `saved`. Returns the backward step. */
export type BackwardRule = (saved: Scope) => (outputGradient: Tensor) => void;

interface Step {
  output: Variable;
  saved: Scope;
  run(outputGradient: Tensor): void;
}

/** Signals and timers get a turn after this many steps, which is about one layer. */
const STEPS_PER_TURN = 8;

export class Tape implements Disposable {
  readonly adaptedModel: TorchAdaptedModel;
  readonly gradients?: TorchStore;
  private readonly steps: Step[] = [];
  private readonly pendingGradients = new Map<Variable, { tensor: Tensor; owner: Scope }>();
  private recording: boolean;

  /** `gradients` has a tensor for each trained one, of the same name. Without it, nothing is recorded. */
  constructor(adaptedModel: TorchAdaptedModel, gradients?: TorchStore) {
    this.adaptedModel = adaptedModel;
    this.gradients = gradients;
    this.recording = gradients !== undefined;
  }

  isTrained(name: string): boolean {
    return this.gradients?.specs.has(name) ?? false;
  }

  record(tensor: Tensor, requiresGrad: boolean, rule: BackwardRule): Variable {
    const output = { tensor, requiresGrad: requiresGrad && this.recording };
    if (output.requiresGrad) {
      const saved = new Scope();
      this.steps.push({ output, saved, run: rule(saved) });
    }
    return output;
  }

  /** Saves nothing of `layer` but its input, and runs it again in the backward pass. */
  checkpoint(input: Variable, layer: (input: Variable) => Variable): Variable {
    this.recording = false;
    const { tensor } = layer(input);
    this.recording = true;
    return this.record(tensor, true, (saved) => {
      saved.hold(input.tensor);
      // The layer's steps are pushed on top, so they run next.
      return (gradient) => this.addGradient(layer(input), gradient);
    });
  }

  /** `gradient` is kept without a copy, so it must not be written to afterwards. */
  addGradient(variable: Variable, gradient: Tensor): void {
    if (!variable.requiresGrad) return;
    const pending = this.pendingGradients.get(variable);
    const owner = pending?.owner ?? new Scope();
    const tensor = owner.replace(pending ? aten.add(pending.tensor, gradient) : gradient);
    this.pendingGradients.set(variable, { tensor, owner });
  }

  /** Runs the steps in reverse, from the gradients that outputs have been given. */
  async backward(signal?: AbortSignal): Promise<void> {
    for (let stepCount = 1; this.steps.length > 0; stepCount++) {
      const { output, saved, run } = this.steps.pop() as Step;
      const gradient = this.pendingGradients.get(output);
      this.pendingGradients.delete(output);
      try {
        if (gradient) withScope(() => run(gradient.tensor));
      } finally {
        gradient?.owner.free();
        saved.free();
      }
      if (stepCount % STEPS_PER_TURN === 0) await yieldAndCheckSignal(signal);
    }
  }

  [Symbol.dispose](): void {
    for (const { saved } of this.steps.splice(0)) saved.free();
    for (const { owner } of this.pendingGradients.values()) owner.free();
  }
}

/** Operators run on the main thread, so long work calls this between its parts. */
export async function yieldAndCheckSignal(signal?: AbortSignal): Promise<void> {
  await yieldToEventLoop();
  signal?.throwIfAborted();
}
