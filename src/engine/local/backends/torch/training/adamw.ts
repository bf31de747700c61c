// libtorch's fused AdamW over ranges of the flat stores. State that lives in host memory is copied to the device in chunks.
import { range, sum } from "../../../../../util/numbers.ts";
import type { AdamWState, AdamWUpdate } from "../../../backend.ts";
import type { TorchModel } from "../adapted-model.ts";
import * as aten from "../runtime/aten.ts";
import { synchronize } from "../runtime/cuda.ts";
import { defineInPlaceOperator } from "../runtime/dispatcher.ts";
import { withScope } from "../runtime/scope.ts";
import { download } from "../runtime/transfer.ts";
import { CHUNK_ELEMENT_COUNT, type TorchStore } from "../store.ts";
import { yieldAndCheckSignal } from "../tape.ts";

const fusedAdamW = defineInPlaceOperator(
  "_fused_adamw_",
  "Tensor[] Tensor[] Tensor[] Tensor[] Tensor[] Tensor[] float float float float float bool bool Tensor? Tensor?",
  false,
);

interface Range extends ReturnType<AdamWUpdate["getRates"]> {
  start: number;
  length: number;
}

export function computeSquaredNorm({ values }: TorchStore): number {
  const [length] = values.shape;
  return withScope(() => {
    const squares = range(Math.ceil(length / CHUNK_ELEMENT_COUNT)).map((chunkIndex) => {
      const start = chunkIndex * CHUNK_ELEMENT_COUNT;
      const chunk = values.narrow(0, start, Math.min(CHUNK_ELEMENT_COUNT, length - start));
      return aten.dot(chunk, chunk).view(1);
    });
    return sum(download(aten.concatenate(squares, 0)));
  });
}

export async function applyAdamW(
  { weights }: TorchModel,
  state: AdamWState<TorchStore>,
  update: AdamWUpdate,
): Promise<void> {
  const { gradients, stepCount: steps } = state;
  const { device } = gradients;
  const stores = [state.masterWeights, state.firstMoments, state.secondMoments];
  const offloaded = stores.map((store) => store.device.kind !== device.kind);
  // Everything is allocated before any weight changes.
  for (const [i, store] of stores.entries()) await (offloaded[i] ? store.pin() : store.allocate());
  const vectors = stores.map(({ values }) => values);

  for (const { start, length, learningRate, weightDecay } of listRanges(state.masterWeights, update)) {
    withScope(() => {
      const stored = vectors.map((vector) => vector.narrow(0, start, length));
      const local = stored.map((chunk, i) => (offloaded[i] ? aten.empty(device, "f32", [length]) : chunk));
      for (const i of range(local.length)) if (offloaded[i]) aten.copyInto(local[i], stored[i], true);
      const [master, firstMoment, secondMoment] = local;
      const [stepCount, divisor] = [steps, 1 / update.gradientScale].map((value) =>
        aten.full(device, "f32", [], value),
      );
      fusedAdamW(
        ...[[master], [gradients.values.narrow(0, start, length)], [firstMoment], [secondMoment], [], [stepCount]],
        ...[learningRate, ...update.betas, weightDecay, update.epsilon, false, false, divisor],
      );
      if (update.updatesModel) aten.copyInto(weights.values.narrow(0, start, length), master);
      for (const i of range(local.length)) if (offloaded[i]) aten.copyInto(stored[i], local[i], true);
    });
    if (offloaded.includes(true)) synchronize(device);
    await yieldAndCheckSignal();
  }
  (update.updatesModel ? weights : state.masterWeights).invalidateDerived();
}

/** Adjacent tensors with the same rates form ranges of bounded length. */
function listRanges({ entries }: TorchStore, { getRates }: AdamWUpdate): Range[] {
  const ranges: Range[] = [];
  for (const { spec, start, length } of entries.values()) {
    const rates = getRates(spec.name);
    const last = ranges.at(-1);
    if (last?.learningRate === rates.learningRate && last.weightDecay === rates.weightDecay) last.length += length;
    else ranges.push({ start, length, ...rates });
  }
  const maxLength = 2 * CHUNK_ELEMENT_COUNT;
  return ranges.flatMap((mergedRange) =>
    range(Math.ceil(mergedRange.length / maxLength)).map((i) => ({
      ...mergedRange,
      start: mergedRange.start + i * maxLength,
      length: Math.min(maxLength, mergedRange.length - i * maxLength),
    })),
  );
}
