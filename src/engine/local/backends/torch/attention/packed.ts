// Causal attention over a micro-batch, with its gradient. Each segment sees itself and its shared prefix, if any.
import { computeOffsets, range } from "../../../../../util/numbers.ts";
import type { PackedBatch } from "../../../batching/packing.ts";
import type { TorchModel } from "../adapted-model.ts";
import type { Attend, AttentionResult } from "../ops/attention.ts";
import * as aten from "../runtime/aten.ts";
import { Scope, withScope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { uploadIndices } from "../runtime/transfer.ts";
import { createCausalSegments } from "./segments.ts";
import { selectPassAttention } from "./select.ts";

/** A prefix that had a pass of its own, because the sequences that share it fill several micro-batches. */
export class SharedPrefix implements Disposable {
  readonly length: number;
  /** For each layer, the key and the value. */
  readonly layers: Tensor[][] = [];
  private readonly gradients: Tensor[][] = [];
  private readonly memory = new Scope();

  /** `length` leaves out the padding of its pass. */
  constructor(length: number) {
    this.length = length;
  }

  /** For the prefix's own pass: keeps its keys and values, and later adds the micro-batches' gradients to its own. */
  wrapAttention(attend: Attend): Attend {
    return (layerIndex, query, key, value) => {
      this.layers[layerIndex] ??= this.memory.run(() =>
        [key, value].map((rows) => aten.copy(rows.narrow(0, 0, this.length))),
      );
      const result = attend(layerIndex, query, key, value);
      const backward: AttentionResult["backward"] = (...tensors) => {
        const gradients = result.backward?.(...tensors) ?? [];
        for (const [i, total] of this.gradients[layerIndex].entries()) {
          aten.addInto(gradients[i + 1].narrow(0, 0, this.length), total);
        }
        return gradients;
      };
      return { ...result, backward };
    };
  }

  addGradients(layerIndex: number, parts: readonly Tensor[]): void {
    const totals = this.gradients[layerIndex];
    if (totals) for (const [i, part] of parts.entries()) aten.addInto(totals[i], part);
    else this.gradients[layerIndex] = this.memory.run(() => parts.map((part) => aten.copy(part, "f32")));
  }

  [Symbol.dispose](): void {
    this.memory.free();
  }
}

/** `owner` holds its index tensors. `prefix` precedes every segment of the micro-batch. */
export function createPackedAttention(
  model: TorchModel,
  batch: PackedBatch,
  owner: Scope,
  prefix?: SharedPrefix,
): Attend {
  const { device } = model;
  const prefixLength = prefix?.length ?? 0;
  // Rows of the prefix followed by the batch. Each segment gets a copy of its prefix's keys, which is cheap beside
  // computing them, and lets one causal kernel call serve the whole micro-batch.
  const keyRowsBySegment = batch.segments.map(({ start, length, prefix: inline }) => [
    ...(inline ? range(inline.length, inline.start) : range(prefixLength)),
    ...range(length, prefixLength + start),
  ]);
  const queryOffsets = computeOffsets(batch.segments.map(({ length }) => length));
  const keyOffsets = computeOffsets(keyRowsBySegment.map(({ length }) => length));
  const segments = owner.run(() => createCausalSegments(device, queryOffsets, keyOffsets));
  const attendToSegments = selectPassAttention(model, segments);
  const keyRows = keyRowsBySegment.flat();
  if (keyRows.length === batch.tokens.length) return (_, query, key, value) => attendToSegments(query, key, value);

  // For each row, its copies: their gradients are summed in a fixed order.
  const copiesByRow = range(prefixLength + batch.tokens.length).map((): number[] => []);
  for (const [copyIndex, row] of keyRows.entries()) copiesByRow[row].push(copyIndex);
  const [keyIndices, copyIndices, copyOffsets] = owner.run(() =>
    [keyRows, copiesByRow.flat(), computeOffsets(copiesByRow.map(({ length }) => length)).slice(0, -1)].map((indices) =>
      uploadIndices(device, indices),
    ),
  );

  return (layerIndex, query, key, value) => {
    const gatherRows = (packRows: Tensor, i: number): Tensor =>
      withScope(() => {
        const rows = prefix ? aten.concatenate([prefix.layers[layerIndex][i], packRows], 0) : aten.contiguous(packRows);
        return aten.indexSelect(rows.view(rows.shape[0], -1), 0, keyIndices).unflatten(1, packRows.shape[2]);
      });
    const result = attendToSegments(query, gatherRows(key, 0), gatherRows(value, 1));
    const backward = (gradient: Tensor): Tensor[] => {
      const [queryGradient, ...copied] = result.backward(
        gradient,
        query,
        gatherRows(key, 0),
        gatherRows(value, 1),
        result.output,
      );
      const totals = copied.map((copies) =>
        aten.reduceRows(copies.view(keyRows.length, -1), copyIndices, copyOffsets).unflatten(1, key.shape[2]),
      );
      prefix?.addGradients(
        layerIndex,
        totals.map((total) => total.narrow(0, 0, prefixLength)),
      );
      return [queryGradient, ...totals.map((total) => total.narrow(0, prefixLength, batch.tokens.length))];
    };
    return { ...result, backward };
  };
}
