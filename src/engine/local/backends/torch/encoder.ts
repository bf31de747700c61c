// Runs an encoder's inputs in micro-batches, and pools their hidden states on the device.
import type { Pooling } from "../../../../model/config/embedder-config.ts";
import type { EncoderConfig } from "../../../../model/config/encoder-config.ts";
import { computeOffsets, range, roundUp } from "../../../../util/numbers.ts";
import type { EncoderModel } from "../../backend.ts";
import { packEncoderInputs, runEncoderLayers } from "../../encoder.ts";
import type { EncoderInput, EncoderOps, RelativePositions } from "../../nn/ops.ts";
import * as aten from "./runtime/aten.ts";
import { withScope } from "./runtime/scope.ts";
import type { Tensor } from "./runtime/tensor.ts";
import { downloadRows, upload, uploadIndices } from "./runtime/transfer.ts";
import type { TorchStore } from "./store.ts";

export type TorchEncoderModel = EncoderModel & { weights: TorchStore };

/** All of a micro-batch's activations stay until its end, so its tokens times the model's total width are bounded. */
const MAX_BATCH_ELEMENTS = { cpu: 2 ** 25, cuda: 2 ** 29 };

/** Indices into `inputs`. Inputs of similar length are adjacent, so attention's padding is small. */
export function packInputs({ config, weights }: TorchEncoderModel, inputs: readonly EncoderInput[]): number[][] {
  const elementsPerToken = config.layerCount * (12 * config.hiddenSize + 2 * config.intermediateSize);
  return packEncoderInputs(inputs, MAX_BATCH_ELEMENTS[weights.device.kind] / elementsPerToken);
}

/** `inputs` are by descending length. */
export function runEncoderBatch(
  model: TorchEncoderModel,
  inputs: readonly EncoderInput[],
  output: Pooling | "logits",
): Float32Array[] {
  return withScope(() => {
    const ops = new TorchEncoderOps(model.config, model.weights, inputs);
    const hidden = runEncoderLayers(ops, output);
    return downloadRows(output === "logits" ? hidden : ops.pool(hidden, output));
  });
}

class TorchEncoderOps implements EncoderOps<Tensor> {
  readonly config: EncoderConfig;
  private readonly weights: TorchStore;
  readonly inputs: readonly EncoderInput[];
  private readonly offsets: number[];
  /** Attention runs on [inputs, paddedLength]. These index the tokens for each of its rows, and the reverse. */
  private readonly paddedLength: number;
  private readonly paddedRows: Tensor;
  private readonly tokenRows: Tensor;
  /** [inputs, 1, 1, paddedLength] */
  private readonly paddingBias: Tensor;
  private buckets?: Tensor;

  constructor(config: EncoderConfig, weights: TorchStore, inputs: readonly EncoderInput[]) {
    this.config = config;
    this.weights = weights;
    this.inputs = inputs;
    const { device, dtype } = weights;
    this.offsets = computeOffsets(inputs.map(({ tokens }) => tokens.length));
    this.paddedLength = roundUp(inputs[0].tokens.length, 16);
    const paddedRows = new Int32Array(inputs.length * this.paddedLength);
    const tokenRows = new Int32Array(this.offsets[inputs.length]);
    const bias = new Float32Array(paddedRows.length).fill(Number.NEGATIVE_INFINITY);
    inputs.forEach(({ tokens }, inputIndex) => {
      for (let position = 0; position < tokens.length; position++) {
        const paddedRow = inputIndex * this.paddedLength + position;
        const tokenRow = this.offsets[inputIndex] + position;
        [paddedRows[paddedRow], tokenRows[tokenRow], bias[paddedRow]] = [tokenRow, paddedRow, 0];
      }
    });
    [this.paddedRows, this.tokenRows] = [upload(device, paddedRows), upload(device, tokenRows)];
    this.paddingBias = upload(device, bias, dtype).view(inputs.length, 1, 1, -1);
  }

  embed(name: string, ids: readonly number[]): Tensor {
    return this.selectRows(this.weights.get(`${name}.weight`), ids);
  }

  selectRows(input: Tensor, rowIndices: readonly number[]): Tensor {
    return aten.indexSelect(input, 0, uploadIndices(input.device, rowIndices));
  }

  add(left: Tensor, right: Tensor): Tensor {
    return aten.add(left, right);
  }

  linear(name: string, input: Tensor): Tensor {
    const weight = this.weights.get(`${name}.weight`);
    const output = aten.empty(input.device, input.dtype, [input.shape[0], weight.shape[0]]);
    return aten.matmulInto(output, input, weight.transpose(), this.weights.get(`${name}.bias`));
  }

  layerNorm(name: string, input: Tensor): Tensor {
    const [weight, bias] = ["weight", "bias"].map((kind) => this.weights.get(`${name}.${kind}`));
    return aten.layerNorm(input, [this.config.hiddenSize], weight, bias, this.config.normEps)[0];
  }

  gelu(input: Tensor): Tensor {
    return aten.gelu(input, "none");
  }

  attention(query: Tensor, key: Tensor, value: Tensor, scale: number, relative?: RelativePositions<Tensor>): Tensor {
    const { hiddenSize, headCount: heads } = this.config;
    const buckets = relative && this.getBuckets(relative);
    return withScope(() => {
      const [queries, keys, values] = [query, key, value].map((rows) =>
        aten
          .indexSelect(rows, 0, this.paddedRows)
          .view(this.inputs.length, this.paddedLength, heads, -1)
          .permute(0, 2, 1, 3),
      );
      let bias = this.paddingBias;
      if (relative && buckets) {
        const byQuery = this.scoreDistances(queries, relative.keys, buckets);
        const byKey = this.scoreDistances(keys, relative.queries, buckets.transpose());
        bias = aten.contiguous(aten.add(bias, aten.add(byQuery, byKey.transpose()), scale));
      }
      const output = aten.scaledDotProductAttention(queries, keys, values, bias, 0, false, scale);
      return aten.indexSelect(aten.contiguous(output.permute(0, 2, 1, 3)).view(-1, hiddenSize), 0, this.tokenRows);
    });
  }

  /** [inputs, hiddenSize] */
  pool(hidden: Tensor, pooling: Pooling): Tensor {
    const starts = this.offsets.slice(0, -1);
    if (pooling === "cls") return this.selectRows(hidden, starts);
    if (pooling === "lasttoken")
      return this.selectRows(
        hidden,
        this.offsets.slice(1).map((end) => end - 1),
      );
    const [rows, offsets] = [range(hidden.shape[0]), starts].map((indices) => uploadIndices(hidden.device, indices));
    return aten.reduceRows(aten.cast(hidden, "f32"), rows, offsets, pooling);
  }

  /** i64 [query positions, key positions] */
  private getBuckets({ getBucket }: RelativePositions<Tensor>): Tensor {
    const length = this.paddedLength;
    if (!this.buckets) {
      const byDistance = range(2 * length, -length).map(getBucket);
      const buckets = range(length * length).map((i) => byDistance[length + Math.floor(i / length) - (i % length)]);
      this.buckets = uploadIndices(this.weights.device, buckets, "i64").view(length, length);
    }
    return this.buckets;
  }

  /** `heads` is [inputs, heads, positions, headDim]. Result [input, head, i, j] = token i · embeddings[buckets[i, j]]. */
  private scoreDistances(heads: Tensor, embeddings: Tensor, buckets: Tensor): Tensor {
    const [inputCount, headCount, length, headSize] = heads.shape;
    const rowsByHead = aten.contiguous(heads.permute(1, 0, 2, 3)).view(headCount, -1, headSize);
    const scores = aten.batchMatmul(rowsByHead, embeddings.unflatten(1, headSize).permute(1, 2, 0));
    const indices = buckets.asStrided([inputCount, headCount, length, length], [0, 0, ...buckets.strides]);
    return aten.gather(scores.unflatten(1, length).permute(1, 0, 2, 3), 3, indices);
  }
}
