// y = weight · x / rms(x), along the last axis.
import { range } from "../../../../../util/numbers.ts";
import * as aten from "../runtime/aten.ts";
import { defineTupleOperator } from "../runtime/dispatcher.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { Tape, Variable } from "../tape.ts";

/** It exists only for CUDA. */
const fusedBackward = defineTupleOperator("_fused_rms_norm_backward", "Tensor Tensor int[] Tensor Tensor? bool[]", 2);

export function rmsNorm(tape: Tape, name: string, input: Variable): Variable {
  const { weights, config } = tape.adaptedModel.model;
  const weight = weights.get(`${name}.weight`);
  const normalize = (): Tensor[] => aten.rmsNorm(input.tensor, [config.hiddenSize], weight, config.normEps);
  const [tensor, inverseRms] = normalize();
  const isTrained = tape.isTrained(`${name}.weight`);
  const output = tape.record(tensor, input.requiresGrad || isTrained, (saved) => {
    saved.hold([input.tensor, inverseRms]);
    return (gradient) => {
      const total = tape.gradients?.find(`${name}.weight`);
      tape.addGradient(input, backpropagateRmsNorm(gradient, input.tensor, inverseRms, weight, total));
    };
  });
  if (output.requiresGrad) output.recompute = () => normalize()[0];
  return output;
}

/** Returns the input's gradient, and adds the weight's to `weightTotal` if that is given. */
export function backpropagateRmsNorm(
  gradient: Tensor,
  input: Tensor,
  inverseRms: Tensor,
  weight?: Tensor,
  weightTotal?: Tensor,
): Tensor {
  if (input.device.kind === "cuda") {
    const outputMask = [true, weightTotal !== undefined];
    const gradients = fusedBackward(gradient, input, input.shape.slice(-1), inverseRms, weight, outputMask);
    if (weightTotal) aten.addInto(weightTotal, gradients[1]);
    return gradients[0];
  }
  const normalized = aten.multiply(aten.cast(input, "f32"), inverseRms);
  if (weightTotal)
    aten.addInto(weightTotal, aten.sum(aten.multiply(normalized, gradient), range(input.shape.length - 1)));
  const weighted = weight ? aten.multiply(aten.cast(gradient, "f32"), weight) : gradient;
  const projection = aten.multiply(normalized, aten.mean(aten.multiply(normalized, weighted), [-1], true));
  return aten.cast(aten.multiply(aten.add(weighted, projection, -1), inverseRms), input.dtype);
}
