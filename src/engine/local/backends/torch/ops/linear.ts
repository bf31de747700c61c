// y = x Wᵀ + bias + scale · x Aᵀ B. Sibling layers are one matmul, whose outputs lie side by side.
import { computeOffsets } from "../../../../../util/numbers.ts";
import type { TorchAdaptedModel } from "../adapted-model.ts";
import * as aten from "../runtime/aten.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { Tape, Variable } from "../tape.ts";
import { accumulateMatmul } from "./float-matmul.ts";

/** The adapters of sibling layers, in the type of the activations. */
interface FusedLora {
  /** [ranks, inputs] */
  a: Tensor;
  /** [ranks, outputs], block diagonal. */
  b: Tensor;
  blocks: { name: string; firstRank: number; rank: number; firstOutput: number; outputCount: number }[];
}

export interface LinearOptions {
  /** Added to the output. Outside training it is overwritten. */
  residual?: Variable;
  /** Stores the output transposed, so that each sibling's part is contiguous. Elementwise kernels need that to vectorize. */
  columnMajor?: boolean;
}

export function linear(tape: Tape, names: readonly string[], input: Variable, options: LinearOptions = {}): Variable {
  const { model, adapter } = tape.adaptedModel;
  const { residual, columnMajor = false } = options;
  const [weightNames, biasNames] = ["weight", "bias"].map((kind) => names.map((name) => `${name}.${kind}`));
  const weight = model.weights.get(...weightNames);
  const bias = model.weights.find(...biasNames);
  const lora = getFusedLora(tape.adaptedModel, names);

  const addend = residual && bias ? aten.add(residual.tensor, bias) : (residual?.tensor ?? bias);
  const output =
    residual && !tape.gradients ? residual.tensor : createMatrix(input.tensor, weight.shape[0], columnMajor);
  aten.matmulInto(output, input.tensor, weight.transpose(), addend);
  const lowRank = lora && aten.matmul(input.tensor, lora.a.transpose(), adapter?.scale);
  if (lora && lowRank) aten.matmulInto(output, lowRank, lora.b, output);

  const hasTrainedWeights = tape.isTrained(weightNames[0]) || lora !== undefined;
  return tape.record(output, input.requiresGrad || hasTrainedWeights || residual?.requiresGrad === true, (saved) => {
    saved.hold([lowRank, hasTrainedWeights && !input.recompute && input.tensor]);
    return (gradient) => {
      if (residual) tape.addGradient(residual, gradient);
      const lowRankGradient = lora && aten.matmul(gradient, lora.b.transpose(), adapter?.scale);
      if (input.requiresGrad) {
        const inputGradient = createMatrix(gradient, input.tensor.shape[1], !input.tensor.isContiguous);
        aten.matmulInto(inputGradient, gradient, model.weights.get(...weightNames));
        if (lora && lowRankGradient) aten.matmulInto(inputGradient, lowRankGradient, lora.a, inputGradient);
        tape.addGradient(input, inputGradient);
      }
      if (!hasTrainedWeights || !tape.gradients) return;
      const { gradients } = tape;
      const savedInput = input.recompute?.() ?? input.tensor;
      if (lora && lowRank && lowRankGradient) {
        const total = gradients.get(...lora.blocks.map(({ name }) => `${name}.lora_A`));
        accumulateMatmul(total, lowRankGradient.transpose(), savedInput);
        for (const { name, firstRank, rank, firstOutput, outputCount } of lora.blocks) {
          const left = lowRank.narrow(1, firstRank, rank);
          const right = gradient.narrow(1, firstOutput, outputCount);
          accumulateMatmul(gradients.get(`${name}.lora_B`), left.transpose(), right);
        }
      } else {
        accumulateMatmul(gradients.get(...weightNames), gradient.transpose(), savedInput);
        if (bias) aten.addInto(gradients.get(...biasNames), aten.sum(gradient, [0], false, "f32"));
      }
    };
  });
}

/** An uninitialized matrix with the device, type and row count of `template`. */
export function createMatrix({ device, dtype, shape }: Tensor, columnCount: number, columnMajor: boolean): Tensor {
  if (columnMajor) return aten.empty(device, dtype, [columnCount, shape[0]]).transpose();
  return aten.empty(device, dtype, [shape[0], columnCount]);
}

function getFusedLora({ model, adapter }: TorchAdaptedModel, names: readonly string[]): FusedLora | undefined {
  return adapter?.tensors.memoize(names[0], () => {
    const { tensors } = adapter;
    const outputOffsets = computeOffsets(names.map((name) => model.weights.specs.get(`${name}.weight`)?.shape[0] ?? 0));
    const rankOffsets = computeOffsets(names.map((name) => tensors.specs.get(`${name}.lora_A`)?.shape[0] ?? 0));
    const blocks = names
      .map((name, i) => ({
        name,
        firstRank: rankOffsets[i],
        rank: rankOffsets[i + 1] - rankOffsets[i],
        firstOutput: outputOffsets[i],
        outputCount: outputOffsets[i + 1] - outputOffsets[i],
      }))
      .filter(({ rank }) => rank > 0);
    if (blocks.length === 0) return undefined;
    const b = aten.full(model.device, model.precision, [rankOffsets[names.length], outputOffsets[names.length]], 0);
    for (const { name, firstRank, rank, firstOutput, outputCount } of blocks) {
      aten.copyInto(b.narrow(0, firstRank, rank).narrow(1, firstOutput, outputCount), tensors.get(`${name}.lora_B`));
    }
    return { a: aten.cast(tensors.get(...blocks.map(({ name }) => `${name}.lora_A`)), model.precision), b, blocks };
  });
}
