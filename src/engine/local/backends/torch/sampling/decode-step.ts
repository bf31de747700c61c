// One token of each sequence through the model. All inputs lie in one buffer of a fixed shape, so that the step can be a
// CUDA graph, and serves any batch that fits the shape.
import { computeOffsets, range } from "../../../../../util/numbers.ts";
import type { TorchAdaptedModel } from "../adapted-model.ts";
import type { MirroredIndices, Segments } from "../attention/segments.ts";
import { selectAttention } from "../attention/select.ts";
import { runDecoderSync } from "../decoder.ts";
import type { Attend } from "../ops/attention.ts";
import * as aten from "../runtime/aten.ts";
import { CudaGraph } from "../runtime/cuda-graph.ts";
import { Scope, withScope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { uploadIndices, uploadInto } from "../runtime/transfer.ts";
import { Tape } from "../tape.ts";
import type { DecodeBatch, DecodeShape } from "./decode-batch.ts";
import type { KvPool } from "./kv-pool.ts";
import { MAX_NODE_TOKENS, SCRATCH_SLOT } from "./prefix-tree.ts";

/** The flash kernel's tile. The heads that share a KV head are rows of one segment, so that they read its keys together. */
export const MAX_SEGMENT_QUERIES = 128;

function getInputLengths({ rowCount, segmentCount, partCount, maxPartsPerRow }: DecodeShape) {
  return {
    ...{ tokenIds: rowCount, positions: rowCount, slots: rowCount },
    ...{ queryOffsets: segmentCount + 1, keyOffsets: segmentCount + 1, keyLengths: segmentCount },
    /** For each part, its row. */
    partRows: partCount,
    /** [rows, maxPartsPerRow]: each row's parts, and 0 for these or 1 for the padding after them. */
    rowParts: rowCount * maxPartsPerRow,
    isPadding: rowCount * maxPartsPerRow,
  };
}
type Inputs = Record<keyof ReturnType<typeof getInputLengths>, MirroredIndices & { host: Int32Array }>;

export class DecodeStep {
  private readonly adaptedModel: TorchAdaptedModel;
  private readonly pool: KvPool;
  readonly shape: DecodeShape;
  private readonly usesGraph: boolean;
  private readonly memory = new Scope();
  private readonly hostBuffer: Int32Array;
  private readonly deviceBuffer: Tensor;
  private readonly inputs: Inputs;
  private readonly hidden: Tensor;
  private readonly constants: Record<"headsByGroup" | "groupsByHead" | "logSumExpOffsets" | "bagOffsets", Tensor>;
  private graph?: CudaGraph;

  constructor(adaptedModel: TorchAdaptedModel, pool: KvPool, shape: DecodeShape, usesGraph: boolean) {
    this.adaptedModel = adaptedModel;
    this.pool = pool;
    this.shape = shape;
    this.usesGraph = usesGraph;
    const { device, precision, config } = adaptedModel.model;
    const { headCount, kvHeadCount } = config;
    const groupSize = headCount / kvHeadCount;
    const lengths = Object.entries(getInputLengths(shape));
    const offsets = computeOffsets(lengths.map(([, length]) => length));
    this.hostBuffer = new Int32Array(offsets[lengths.length]);

    // The model orders heads by (KV head, index in its group), and a segment's rows by (index in the group, KV head).
    const mapHeads = (compute: (kvHead: number, member: number) => number): number[] =>
      range(headCount).map((head) => compute(Math.floor(head / groupSize), head % groupSize));
    const groupsByHead = mapHeads((kvHead, member) => member * kvHeadCount + kvHead);
    [this.deviceBuffer, this.hidden, this.constants] = this.memory.run(
      () =>
        [
          aten.empty(device, "i32", [this.hostBuffer.length]),
          aten.empty(device, precision, [shape.rowCount, config.hiddenSize]),
          {
            groupsByHead: uploadIndices(device, groupsByHead),
            headsByGroup: uploadIndices(
              device,
              range(headCount).map((index) => groupsByHead.indexOf(index)),
            ),
            logSumExpOffsets: uploadIndices(
              device,
              mapHeads((kvHead, member) => kvHead * shape.partCount * groupSize + member),
            ),
            bagOffsets: uploadIndices(
              device,
              range(shape.rowCount * headCount).map((bag) => bag * shape.maxPartsPerRow),
            ),
          },
        ] as const,
    );
    this.inputs = Object.fromEntries(
      lengths.map(([name, length], i) => [
        name,
        {
          host: this.hostBuffer.subarray(offsets[i], offsets[i + 1]),
          device: this.deviceBuffer.narrow(0, offsets[i], length),
        },
      ]),
    ) as Inputs;
  }

  /** The rows' last hidden states, which the next run overwrites. */
  run(batch: DecodeBatch): Tensor {
    this.writeInputs(batch);
    if (!this.usesGraph) withScope(() => this.compute());
    else if (this.graph?.isValid) this.graph.replay();
    else {
      this.freeGraph();
      this.graph = new CudaGraph(this.adaptedModel.model.device, () => this.compute());
    }
    return this.hidden.narrow(0, 0, batch.rows.length);
  }

  free(): void {
    this.freeGraph();
    this.memory.free();
  }

  private freeGraph(): void {
    this.graph?.free();
    this.graph = undefined;
  }

  /** A padding row repeats part 0, and a padding segment has no queries. */
  private writeInputs({ rows, segments }: DecodeBatch): void {
    const { tokenIds, positions, slots, queryOffsets, keyOffsets, keyLengths, partRows, rowParts, isPadding } =
      this.inputs;
    const { headCount: heads, kvHeadCount } = this.adaptedModel.model.config;
    const { maxPartsPerRow } = this.shape;
    this.hostBuffer.fill(0);
    slots.host.fill(SCRATCH_SLOT);
    isPadding.host.fill(1, 0, rows.length * maxPartsPerRow);
    rows.forEach((row, rowIndex) => {
      tokenIds.host[rowIndex] = row.token;
      positions.host[rowIndex] = row.position;
      slots.host[rowIndex] = row.slot;
    });
    const partCounts = new Int32Array(rows.length);
    let partIndex = 0;
    segments.forEach(({ node, rowIndices }, segmentIndex) => {
      keyOffsets.host[segmentIndex] = node.start;
      keyLengths.host[segmentIndex] = node.tokens.length;
      for (const rowIndex of rowIndices) {
        const entry = rowIndex * maxPartsPerRow + partCounts[rowIndex]++;
        partRows.host[partIndex] = rowIndex;
        rowParts.host[entry] = partIndex++;
        isPadding.host[entry] = 0;
      }
      queryOffsets.host[segmentIndex + 1] = (partIndex * heads) / kvHeadCount;
    });
    queryOffsets.host.fill(queryOffsets.host[segments.length], segments.length);
    uploadInto(this.deviceBuffer, this.hostBuffer);
  }

  private compute(): void {
    const { tokenIds, positions } = this.inputs;
    using owner = new Scope();
    const input = { tokenIds: tokenIds.device, positions: positions.device, attend: this.createAttention() };
    aten.copyInto(this.hidden, runDecoderSync(new Tape(this.adaptedModel), input, owner).tensor);
  }

  private createAttention(): Attend {
    const { pool, inputs, constants } = this;
    const { model } = this.adaptedModel;
    const { headCount, kvHeadCount, headDim } = model.config;
    const { rowCount, maxPartsPerRow } = this.shape;
    const groupSize = headCount / kvHeadCount;
    const attendToSegments = selectAttention(model);
    const segments: Segments = {
      ...{ queryOffsets: inputs.queryOffsets, keyOffsets: inputs.keyOffsets, keyLengths: inputs.keyLengths },
      ...{ maxQueryLength: Math.max(groupSize, MAX_SEGMENT_QUERIES), maxKeyLength: MAX_NODE_TOKENS, isCausal: false },
    };

    // Flat indices, which all layers share. The sums are in f64 because `add` takes no integers.
    const computeIndices = (headOffsets: Tensor, items: Tensor, stride: number): Tensor =>
      aten.cast(aten.add(aten.cast(headOffsets, "f64"), items, stride), "i32").view(-1);
    const rowParts = inputs.rowParts.device.view(rowCount, 1, maxPartsPerRow);
    const outputIndices = computeIndices(constants.groupsByHead.view(-1, 1), rowParts, headCount);
    const logSumExpIndices = computeIndices(constants.logSumExpOffsets.view(-1, 1), rowParts, groupSize);
    // Queries and keys are rotated as one tensor, so a row's query heads are followed by its key heads.
    const headsPerRow = headCount + kvHeadCount;
    const queryIndices = computeIndices(constants.headsByGroup, inputs.partRows.device.view(-1, 1), headsPerRow);
    const paddingBias = aten
      .multiply(aten.cast(inputs.isPadding.device, "f32"), -1e30)
      .view(rowCount, 1, maxPartsPerRow);
    const slots = aten.cast(inputs.slots.device, "i64");

    return (layerIndex, query, key, value) => {
      pool.write(layerIndex, slots, key, value);
      const heads = query.asStrided([rowCount * headsPerRow, headDim], [headDim, 1]);
      const queries = aten.indexSelect(heads, 0, queryIndices).view(-1, kvHeadCount, headDim);
      const [keys, values] = pool.read(layerIndex);
      const parts = attendToSegments(queries, keys, values, segments);
      // A part's weight is the softmax of the parts' log-sum-exps.
      const logSumExps = aten.indexSelect(parts.logSumExp.view(-1), 0, logSumExpIndices).view(rowCount, headCount, -1);
      const partWeights = aten.cast(aten.softmax(aten.add(logSumExps, paddingBias), -1), query.dtype).view(-1);
      const merged = aten.reduceRows(
        parts.output.view(-1, headDim),
        outputIndices,
        constants.bagOffsets,
        "sum",
        partWeights,
      );
      return { output: merged.view(rowCount, headCount, headDim) };
    };
  }
}
