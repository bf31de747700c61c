// Reverse-mode autodiff. Each op adds its forward nodes to the graph and, if it requires a gradient, records a function
// that adds its backward nodes. Sampling and scoring use the same ops on a tape without `gradients`.
import { computeRopeDivisors } from "../../../../model/config/model-config.ts";
import type { GgmlAdaptedModel } from "./adapted-model.ts";
import { MatmulOps } from "./matmul.ts";
import type { Graph } from "./runtime/graph.ts";
import type { DeviceTensorStore } from "./runtime/store.ts";
import { countElements, type Tensor } from "./runtime/tensor.ts";

export interface Variable {
  readonly tensor: Tensor;
  /** Whether it depends on a trainable parameter. */
  readonly requiresGrad: boolean;
  gradient?: Tensor;
  /** Recomputes the tensor from activations that are already saved, where that is cheaper than saving it. */
  recompute?: () => Tensor;
}

export class Tape {
  readonly g: Graph;
  readonly adaptedModel: GgmlAdaptedModel;
  readonly gradients?: DeviceTensorStore;
  readonly matmul: MatmulOps;
  private readonly backwardFunctions: (() => void)[] = [];

  /** `gradients` has one tensor per trainable parameter, under the parameter's name. */
  constructor(g: Graph, adaptedModel: GgmlAdaptedModel, gradients?: DeviceTensorStore) {
    this.g = g;
    this.adaptedModel = adaptedModel;
    this.gradients = gradients;
    this.matmul = new MatmulOps(g, adaptedModel.model.precision);
  }

  /** Calls the backward functions in reverse order. The outputs' gradients must already be set. */
  backward(): void {
    this.g.buildBackward(() => {
      for (const backwardFunction of this.backwardFunctions.splice(0).reverse()) backwardFunction();
    });
  }

  /** Records an op's output. If it requires a gradient, `prepareBackward` is called now to save activations. */
  record(tensor: Tensor, requiresGrad: boolean, prepareBackward: () => (gradient: Tensor) => void): Variable {
    return this.recordAll([tensor], requiresGrad, () => {
      const backwardFunction = prepareBackward();
      return ([gradient]) => backwardFunction(gradient);
    })[0];
  }

  /** `record` for an op with several outputs. An unused output gets a zero gradient. */
  recordAll(
    tensors: readonly Tensor[],
    requiresGrad: boolean,
    prepareBackward: () => (gradients: Tensor[]) => void,
  ): Variable[] {
    const isRecorded = requiresGrad && this.gradients !== undefined;
    const variables: Variable[] = tensors.map((tensor) => ({ tensor, requiresGrad: isRecorded }));
    if (!isRecorded) return variables;
    const backwardFunction = prepareBackward();
    this.backwardFunctions.push(() => {
      if (!variables.some(({ gradient }) => gradient)) return;
      backwardFunction(variables.map(({ tensor, gradient }) => gradient ?? this.g.zeros(tensor.shape)));
    });
    return variables;
  }

  addGradient(variable: Variable, gradient: () => Tensor): void {
    if (!variable.requiresGrad) return;
    variable.gradient = this.g.addRoot(variable.gradient ? this.g.add(variable.gradient, gradient()) : gradient());
  }

  isTrainable(name: string): boolean {
    return this.gradients?.tensors.has(name) ?? false;
  }

  addParameterGradient(name: string, gradient: () => Tensor): void {
    const accumulator = this.gradients?.tensors.get(name);
    if (accumulator) this.g.addRoot(this.g.op("add_inplace", accumulator, gradient()));
  }

  /** Saves an activation in the compute type (16 bits if the model uses them). Returns a getter for it as f32. */
  saveForBackward(tensor: Tensor): () => Tensor {
    const saved = this.g.addRoot(this.matmul.toOperand(tensor));
    return () => this.matmul.restoreF32(saved);
  }

  /** Activation checkpointing: saves only the input of `layer`, and runs it again in the backward pass. */
  checkpoint<T extends Record<string, Variable>>(layer: (tape: Tape) => T): T {
    const outputs = Object.entries(layer(new Tape(this.g, this.adaptedModel)));
    const variables: Record<string, Variable> = {};
    for (const [name, { tensor }] of outputs) variables[name] = { tensor: this.g.addRoot(tensor), requiresGrad: true };
    this.backwardFunctions.push(() => {
      const layerTape = new Tape(this.g, this.adaptedModel, this.gradients);
      for (const [name, variable] of Object.entries(layer(layerTape))) variable.gradient = variables[name].gradient;
      layerTape.backward();
    });
    return variables as T;
  }

  add(a: Variable, b: Variable): Variable {
    return this.record(this.g.add(a.tensor, b.tensor), a.requiresGrad || b.requiresGrad, () => (dy) => {
      this.addGradient(a, () => dy);
      this.addGradient(b, () => dy);
    });
  }

  reshape(x: Variable, shape: readonly number[]): Variable {
    return this.record(this.g.reshape(x.tensor, shape), x.requiresGrad, () => (dy) => {
      this.addGradient(x, () => this.g.reshape(dy, x.tensor.shape));
    });
  }

  /** y = weight · x / rms(x), along axis 0. */
  rmsNorm(name: string, x: Variable): Variable {
    const { g } = this;
    const { weights, config } = this.adaptedModel.model;
    const weight = weights.get(`${name}.weight`);
    const [size] = x.tensor.shape;
    const normalize = (input: Tensor): Tensor => g.op("rms_norm", input, config.normEps);
    const computeMean = (values: Tensor): Tensor => g.scale(g.op("sum_rows", values), 1 / size);
    if (!this.gradients) return { tensor: g.multiply(normalize(x.tensor), weight), requiresGrad: false };

    // The residual stream can overflow f16.
    const getInput = this.matmul.type === "f16" ? () => x.tensor : this.saveForBackward(x.tensor);
    const getNormalized = (): Tensor => g.memoize(`normalized ${x.tensor.pointer}`, () => normalize(getInput()));
    const requiresGrad = x.requiresGrad || this.isTrainable(`${name}.weight`);
    const y = this.record(g.multiply(normalize(x.tensor), weight), requiresGrad, () => (dy) => {
      this.addParameterGradient(`${name}.weight`, () =>
        this.matmul.sumOverRows(g.reshape(g.multiply(getNormalized(), dy), [size, countElements(dy) / size])),
      );
      this.addGradient(x, () => {
        const dn = g.multiply(dy, weight);
        return g.withFallback(g.op("rms_norm_back", dn, getInput(), config.normEps), () => {
          const n = getNormalized();
          const rms = g.op("sqrt", g.scale(computeMean(g.op("sqr", getInput())), 1, config.normEps));
          return g.op("div", g.op("sub", dn, g.multiply(n, computeMean(g.multiply(dn, n)))), rms);
        });
      });
    });
    y.recompute = () => g.multiply(getNormalized(), weight);
    return y;
  }

  /** y = silu(gate) · up */
  swiglu(gate: Variable, up: Variable): Variable {
    const { g } = this;
    const tensor = g.op("swiglu_split", gate.tensor, up.tensor);
    if (!this.gradients) return { tensor, requiresGrad: false };

    const getGate = this.saveForBackward(gate.tensor);
    const getUp = this.saveForBackward(up.tensor);
    // With s = silu(z), silu′ = s · (1 + (1 − s) / z). ggml's own ops for it and for the sigmoid are not vectorized.
    const z = g.scale(getGate(), 1, 1e-20);
    const s = g.op("silu", z);
    const y = this.record(tensor, gate.requiresGrad || up.requiresGrad, () => (dy) => {
      const dUp = g.multiply(dy, s);
      const factor = g.scale(g.op("div", g.scale(s, -1, 1), z), 1, 1);
      this.addGradient(up, () => dUp);
      this.addGradient(gate, () => g.multiply(g.multiply(factor, getUp()), dUp));
    });
    y.recompute = () => g.multiply(s, getUp());
    return y;
  }

  /** Rotates x [headDim, heads, tokens] by position. The gradient is rotated back. */
  rope(x: Variable, positions: Positions): Variable {
    return this.record(rotate(this, x.tensor, positions.forward), x.requiresGrad, () => (dy) => {
      this.addGradient(x, () => rotate(this, dy, positions.backward as Tensor));
    });
  }
}

/** i32 [tokens]; `backward` holds their negatives, and only training needs it. */
export interface Positions {
  forward: Tensor;
  backward?: Tensor;
}

function rotate({ g, adaptedModel }: Tape, x: Tensor, positions: Tensor): Tensor {
  const { headDim, ropeTheta, ropeScaling } = adaptedModel.model.config;
  const frequencyDivisors =
    ropeScaling &&
    g.memoize("rope", () => g.input("f32", [headDim / 2], computeRopeDivisors(adaptedModel.model.config)));
  const ROPE_TYPE_NEOX = 2;
  return g.op("rope_ext", x, positions, frequencyDivisors, headDim, ROPE_TYPE_NEOX, 0, ropeTheta, 1, 0, 1, 0, 0);
}
