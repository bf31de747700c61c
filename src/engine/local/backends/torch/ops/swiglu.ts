import * as aten from "../runtime/aten.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { Tape, Variable } from "../tape.ts";
import { createMatrix } from "./linear.ts";

function splitColumns(matrix: Tensor): Tensor[] {
  const halfWidth = matrix.shape[1] / 2;
  return [0, halfWidth].map((start) => matrix.narrow(1, start, halfWidth));
}

/** silu(gate) · up, from the two side by side. The output has their memory layout. */
export function swiglu(tape: Tape, input: Variable): Variable {
  const [gate, up] = splitColumns(input.tensor);
  const product = aten.silu(gate);
  aten.multiplyInto(product, up, product);

  let getActivation: () => Tensor;
  const output = tape.record(product, input.requiresGrad, (saved) => {
    saved.hold(input.tensor);
    let activation: Tensor | undefined;
    getActivation = () => {
      activation ??= saved.run(() => aten.silu(gate));
      return activation;
    };
    return (gradient) => {
      const inputGradient = createMatrix(input.tensor, input.tensor.shape[1], !input.tensor.isContiguous);
      const [gateGradient, upGradient] = splitColumns(inputGradient);
      aten.multiplyInto(gradient, getActivation(), upGradient);
      aten.multiplyInto(gradient, up, gateGradient);
      aten.siluBackwardInto(gateGradient, gate, gateGradient);
      tape.addGradient(input, inputGradient);
    };
  });
  if (output.requiresGrad) output.recompute = () => aten.multiply(getActivation(), up);
  return output;
}
