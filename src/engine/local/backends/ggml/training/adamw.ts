import { sum } from "../../../../../util/numbers.ts";
import type { AdamWState, AdamWUpdate } from "../../../backend.ts";
import type { GgmlModel } from "../adapted-model.ts";
import { Graph } from "../runtime/graph.ts";
import { countElements } from "../runtime/tensor.ts";
import type { GgmlStore } from "../store.ts";

export async function computeSquaredNorm({ device, threadCount }: GgmlModel, gradients: GgmlStore): Promise<number> {
  const g = new Graph(device, threadCount);
  const squares = Array.from(gradients.tensors.values(), (gradient) => {
    // A GPU runs at most 65,535 matmuls per batch, and an embedding matrix has more rows.
    if (device.kind !== "cpu") {
      const sums = g.op("sum_rows", g.op("sqr", gradient));
      return g.addOutput(g.op("sum_rows", g.reshape(sums, [countElements(sums)])));
    }
    // Each row's dot product with itself, which needs no copy.
    const rows = g.reshape(gradient, [gradient.shape[0], 1, countElements(gradient) / gradient.shape[0]]);
    return g.addOutput(g.op("sum_rows", g.reshape(g.matmul(rows, rows), [rows.shape[2]])));
  });
  await g.run();
  return sum(squares.map((square) => device.read(square)[0]));
}

export async function applyAdamW(
  { device, threadCount, weights }: GgmlModel,
  { masterWeights: masters, gradients, firstMoments, secondMoments, stepCount }: AdamWState<GgmlStore>,
  { betas, epsilon, gradientScale, getRates, updatesModel }: AdamWUpdate,
): Promise<void> {
  const g = new Graph(device, threadCount);
  const biasCorrections = betas.map((beta) => 1 / (1 - beta ** stepCount));
  for (const [name, master] of masters.tensors) {
    device.ggml.set_param(master.pointer);
    const { learningRate, weightDecay } = getRates(name);
    const hyperparameters = g.memoize(`${learningRate} ${weightDecay}`, () =>
      g.input("f32", [7], Float32Array.of(learningRate, ...betas, epsilon, weightDecay, ...biasCorrections)),
    );
    const gradient = g.op("scale_inplace", gradients.get(name), gradientScale);
    g.addRoot(
      g.op("opt_step_adamw", master, gradient, firstMoments.get(name), secondMoments.get(name), hyperparameters),
    );
  }
  await g.run();
  if (updatesModel) await weights.copyFrom(masters);
}
