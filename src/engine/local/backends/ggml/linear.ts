// Forward and backward rules for linear layers: y = W x + bias + scale · B A x. Layers that share the input x compute
// its gradient in one matmul.
import type { Tensor } from "./runtime/tensor.ts";
import type { Tape, Variable } from "./tape.ts";

interface LinearLayer {
  name: string;
  weight: Tensor;
  /** `lowRank` is scale · A x. */
  lora?: { a: Tensor; b: Tensor; lowRank: Tensor };
  y: Tensor;
}

export function applyLinearLayers(tape: Tape, names: readonly string[], x: Variable): Variable[] {
  const layers = names.map((name) => runForward(tape, name, x.tensor));
  const isTrainable = names.some((name) => tape.isTrainable(`${name}.weight`) || tape.isTrainable(`${name}.lora_A`));
  return tape.recordAll(
    layers.map(({ y }) => y),
    x.requiresGrad || isTrainable,
    () => {
      const getInput = x.recompute ?? (isTrainable ? tape.saveForBackward(x.tensor) : () => x.tensor);
      return (dys) => runBackward(tape, layers, x, getInput(), dys);
    },
  );
}

function runForward({ g, matmul, adaptedModel }: Tape, name: string, x: Tensor): LinearLayer {
  const { model, adapter } = adaptedModel;
  const merged = adaptedModel.mergedWeights?.tensors.get(`${name}.weight`);
  const weight = merged ?? model.weights.get(`${name}.weight`);
  const bias = model.weights.tensors.get(`${name}.bias`);
  const loraWeights = merged ? undefined : adapter?.tensors.tensors;
  const a = loraWeights?.get(`${name}.lora_A`);
  const b = loraWeights?.get(`${name}.lora_B`);
  const lora = adapter && a && b && { a, b, lowRank: g.scale(g.matmul(a, x), adapter.scale) };
  const y = lora ? matmul.linearWithLora(weight, x, lora.b, lora.lowRank) : matmul.linear(weight, x);
  return { name, weight, lora, y: bias ? g.add(y, bias) : y };
}

function runBackward(
  tape: Tape,
  layers: readonly LinearLayer[],
  x: Variable,
  input: Tensor,
  dys: readonly Tensor[],
): void {
  const { g, matmul, adaptedModel } = tape;
  const scale = adaptedModel.adapter?.scale ?? 1;
  const loraLayers = layers.flatMap(({ name, lora }, i) =>
    lora ? { name, ...lora, dy: dys[i], dLowRank: g.scale(g.matmul(lora.b, dys[i]), scale) } : [],
  );
  tape.addGradient(x, () => {
    const weights = layers.map(({ weight }) => weight);
    const loraAs = loraLayers.map(({ a }) => a);
    const transposed = adaptedModel.transposedWeights?.getOrCreate(g, matmul, layers[0].name, weights, loraAs);
    const outputGradients = [...dys, ...loraLayers.map(({ dLowRank }) => dLowRank)];
    return matmul.computeInputGradient([...weights, ...loraAs], outputGradients, transposed);
  });
  layers.forEach(({ name }, i) => {
    tape.addParameterGradient(`${name}.weight`, () => matmul.computeWeightGradient(input, dys[i]));
    tape.addParameterGradient(`${name}.bias`, () => matmul.sumOverRows(dys[i]));
  });
  for (const { name, lowRank, dy, dLowRank } of loraLayers) {
    tape.addParameterGradient(`${name}.lora_B`, () => matmul.computeWeightGradient(dy, lowRank));
    tape.addParameterGradient(`${name}.lora_A`, () => matmul.computeWeightGradient(input, dLowRank));
  }
}
