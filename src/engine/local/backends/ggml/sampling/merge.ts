// Decoding is bound by reading weights, and an adapter's many small matmuls add 20% to it. If memory allows, the
// sampler uses a copy of the weights with the adapter merged in.
import { createRandom } from "../../../../../util/random.ts";
import type { GgmlAdaptedModel } from "../adapted-model.ts";
import { MatmulOps } from "../matmul.ts";
import { Graph } from "../runtime/graph.ts";
import { DeviceTensorStore } from "../runtime/store.ts";

/** Each type's approximate relative rounding step. */
const RELATIVE_ROUNDING_STEP = { f32: 0, f16: 2 ** -11, bf16: 2 ** -8 };

/** Call it inside `device.withLock`. Returns undefined if there is nothing to merge. */
export async function mergeAdapter({ model, adapter }: GgmlAdaptedModel): Promise<DeviceTensorStore | undefined> {
  if (!adapter) return undefined;
  const { device, weights, precision } = model;
  const specs = [...adapter.tensors.tensors.keys()]
    .filter((name) => name.endsWith(".lora_A"))
    .map((name) => name.replace(/lora_A$/, "weight"))
    .map((name) => ({ name, ...weights.get(name) }))
    .filter(({ type }) => type === precision);
  if (specs.length === 0) return undefined;
  const merged = new DeviceTensorStore(device, specs, { zeroed: false });
  try {
    const g = new Graph(device, model.threadCount);
    const matmul = new MatmulOps(g, precision);
    for (const [name, target] of merged.tensors) {
      const [a, b] = ["lora_A", "lora_B"].map((suffix) => adapter.tensors.get(name.replace(/weight$/, suffix)));
      const update = matmul.matmulLowRank(a, g.copy(g.transpose(g.scale(b, adapter.scale))));
      // Rounding would drop every update below half a step. Dithering preserves such updates on average.
      const [inputSize] = a.shape;
      const dither = g.memoize(`dither ${inputSize}`, () => {
        const random = createRandom("dither");
        const step = RELATIVE_ROUNDING_STEP[precision];
        const factors = Float32Array.from({ length: inputSize }, () => 1 + step * (2 * random() - 1));
        return g.input("f32", [inputSize], factors);
      });
      g.addRoot(g.copyInto(target, g.add(update, g.multiply(g.cast(weights.get(name), "f32"), dither))));
    }
    await g.run();
    return merged;
  } catch (error) {
    merged.free();
    throw error;
  }
}
