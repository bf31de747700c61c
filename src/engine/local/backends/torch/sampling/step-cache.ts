// Capturing a CUDA graph takes as long as several decode steps, so one graph serves a range of batch shapes.
import { roundUp } from "../../../../../util/numbers.ts";
import type { TorchAdaptedModel } from "../adapted-model.ts";
import { supportsFlashAttention } from "../attention/select.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { DecodeBatch, DecodeShape } from "./decode-batch.ts";
import { DecodeStep } from "./decode-step.ts";
import type { KvPool } from "./kv-pool.ts";

const MAX_GRAPH_COUNT = 32;

export class DecodeStepCache {
  private readonly adaptedModel: TorchAdaptedModel;
  private readonly pool: KvPool;
  /** Most recently used last. */
  private readonly steps: DecodeStep[] = [];
  private readonly usesGraphs: boolean;

  constructor(adaptedModel: TorchAdaptedModel, pool: KvPool) {
    this.adaptedModel = adaptedModel;
    this.pool = pool;
    // Portable attention reads the segments on the host, so its kernels differ from step to step.
    this.usesGraphs = supportsFlashAttention(adaptedModel.model);
  }

  /** The rows' last hidden states, which are valid until the next run. */
  run(batch: DecodeBatch): Tensor {
    const { steps, usesGraphs } = this;
    const index = steps.findLastIndex(({ shape }) => canServe(shape, batch.shape, usesGraphs));
    const step =
      index >= 0
        ? steps.splice(index, 1)[0]
        : new DecodeStep(this.adaptedModel, this.pool, padShape(batch.shape, usesGraphs), usesGraphs);
    if (steps.push(step) > MAX_GRAPH_COUNT) steps.shift()?.free();
    return step.run(batch);
  }

  /** Call it when the pool moves. */
  free(): void {
    for (const step of this.steps.splice(0)) step.free();
  }
}

/** Up to 32 rows, a GPU's matmuls take as long as reading the weights. Above, buckets waste at most a third. */
function padRowCount(rowCount: number, usesGraphs: boolean): number {
  if (!usesGraphs) return rowCount;
  return rowCount <= 8 ? 8 : roundUp(rowCount, Math.max(32, 2 ** (Math.floor(Math.log2(rowCount - 1)) - 1)));
}

/** With headroom for each sequence to grow by a node or more. */
function padShape(
  { rowCount, segmentCount, partCount, maxPartsPerRow }: DecodeShape,
  usesGraphs: boolean,
): DecodeShape {
  const paddedRowCount = padRowCount(rowCount, usesGraphs);
  const addHeadroom = (count: number): number => Math.ceil(1.25 * count) + paddedRowCount;
  return {
    rowCount: paddedRowCount,
    segmentCount: addHeadroom(segmentCount),
    partCount: addHeadroom(partCount),
    maxPartsPerRow: Math.ceil(1.25 * maxPartsPerRow) + 1,
  };
}

function canServe(shape: DecodeShape, needed: DecodeShape, usesGraphs: boolean): boolean {
  const padded = padShape(needed, usesGraphs);
  const sizes = ["segmentCount", "partCount", "maxPartsPerRow"] as const;
  return (
    shape.rowCount === padded.rowCount &&
    sizes.every((size) => shape[size] >= needed[size] && shape[size] <= 2 * padded[size])
  );
}
