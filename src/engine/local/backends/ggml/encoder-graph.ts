// The encoder's operations, over concatenated sequences without padding.
import type { EncoderConfig } from "../../../../model/config/encoder-config.ts";
import { range, roundUp } from "../../../../util/numbers.ts";
import type { FloatType } from "../../backend.ts";
import type { EncoderInput, EncoderOps, RelativePositions } from "../../nn/ops.ts";
import { MatmulOps } from "./matmul.ts";
import type { Graph } from "./runtime/graph.ts";
import type { DeviceTensorStore } from "./runtime/store.ts";
import type { Tensor } from "./runtime/tensor.ts";

/** Consecutive sequences of equal length, which share one batched attention op. `start` is a token index. */
interface SequenceGroup {
  start: number;
  length: number;
  sequenceCount: number;
}

/** A fit of p(x²), highest power first, such that x·σ(x·p) is within 4e-6 of GELU. It stays above 1.5. */
const GELU_POLYNOMIAL = [2.23822493e-6, -6.1163009e-5, -2.49718596e-4, 7.29375756e-2, 1.59565627];

/** From this length on, the CPU's flash attention is tiled, and faster than separate matmuls. */
const MIN_FLASH_ATTENTION_LENGTH = 64;

export class EncoderGraph implements EncoderOps<Tensor> {
  readonly g: Graph;
  readonly inputs: readonly EncoderInput[];
  readonly config: EncoderConfig;
  private readonly headSize: number;
  private readonly weights: DeviceTensorStore;
  private readonly matmul: MatmulOps;
  private readonly groups: SequenceGroup[] = [];

  constructor(
    g: Graph,
    model: { config: EncoderConfig; weights: DeviceTensorStore; precision: FloatType },
    inputs: readonly EncoderInput[],
  ) {
    this.g = g;
    this.inputs = inputs;
    this.config = model.config;
    this.weights = model.weights;
    this.headSize = this.config.hiddenSize / this.config.headCount;
    this.matmul = new MatmulOps(g, model.precision);
    let start = 0;
    for (const { tokens } of inputs) {
      const lastGroup = this.groups.at(-1);
      if (lastGroup?.length === tokens.length) lastGroup.sequenceCount++;
      else this.groups.push({ start, length: tokens.length, sequenceCount: 1 });
      start += tokens.length;
    }
  }

  embed(name: string, ids: readonly number[]): Tensor {
    return this.selectRows(this.weights.get(`${name}.weight`), ids);
  }

  selectRows(x: Tensor, rowIndices: readonly number[]): Tensor {
    return this.g.gatherRows(x, this.g.indices(rowIndices));
  }

  add(left: Tensor, right: Tensor): Tensor {
    return this.g.add(left, right);
  }

  linear(name: string, x: Tensor): Tensor {
    return this.g.add(this.matmul.linear(this.weights.get(`${name}.weight`), x), this.weights.get(`${name}.bias`));
  }

  layerNorm(name: string, x: Tensor): Tensor {
    const { g } = this;
    const scaled = g.multiply(g.op("norm", x, this.config.normEps), this.weights.get(`${name}.weight`));
    return g.add(scaled, this.weights.get(`${name}.bias`));
  }

  /** On the CPU, ggml's exact GELU is scalar but its SiLU is vectorized, so use x·σ(xp) = silu(xp) ÷ p. */
  gelu(x: Tensor): Tensor {
    const { g } = this;
    if (g.device.kind !== "cpu") return g.op("gelu_erf", x);
    const square = g.op("sqr", x);
    const [highest, next, ...rest] = GELU_POLYNOMIAL;
    const p = rest.reduce((sum, term) => g.scale(g.multiply(sum, square), 1, term), g.scale(square, highest, next));
    return g.op("div", g.op("silu", g.multiply(x, p)), p);
  }

  /** Rows of x [hiddenSize, tokens] as [headSize, length, heads, sequenceCount]. */
  private splitHeads(x: Tensor, start: number, length: number, sequenceCount: number): Tensor {
    const { g, headSize } = this;
    const rows = g.slice(x, 1, start, length * sequenceCount);
    return g.permute(g.reshape(rows, [headSize, this.config.headCount, length, sequenceCount]), [0, 2, 1]);
  }

  /** Each token attends to its own sequence. All tensors are [hiddenSize, tokens]. */
  attention(query: Tensor, key: Tensor, value: Tensor, scale: number, relative?: RelativePositions<Tensor>): Tensor {
    const { g } = this;
    const attend = ({ start, length, sequenceCount }: SequenceGroup): Tensor => {
      const [q, k, v] = [query, key, value].map((x) => this.splitHeads(x, start, length, sequenceCount));
      const shape = [query.shape[0], length * sequenceCount];
      if (!relative && g.device.kind === "cpu" && length >= MIN_FLASH_ATTENTION_LENGTH) {
        return g.reshape(g.op("flash_attn_ext", q, k, v, undefined, scale, 0, 0), shape);
      }
      const queries = g.copy(q);
      const keys = g.copy(k);
      const scores = g.matmul(keys, queries);
      const bias =
        relative &&
        g.add(
          g.copy(this.scoreDistances(queries, relative.keys, -1, relative)),
          g.copy(g.transpose(this.scoreDistances(keys, relative.queries, 1, relative))),
        );
      const weights = g.softmax(bias ? g.add(scores, bias) : scores, undefined, scale);
      const attended = g.copy(g.permute(g.matmul(g.copy(g.transpose(v)), weights), [0, 2, 1]));
      return g.reshape(attended, shape);
    };
    if (this.groups.length === 1) return attend(this.groups[0]);
    return this.groups.reduce((output, group) => g.addAt(output, attend(group), 1, group.start), g.zeros(query.shape));
  }

  /**
   * Entry [j, i] is the dot product of token i of `tokens` [headSize, length, heads, sequenceCount] and the row of
   * `embeddings` for distance sign × (j − i). All distances are scored; a skewed view then selects each token's range.
   */
  private scoreDistances(
    tokens: Tensor,
    embeddings: Tensor,
    sign: 1 | -1,
    { getBucket }: RelativePositions<Tensor>,
  ): Tensor {
    const { g } = this;
    const [headSize, length, headCount, sequenceCount] = tokens.shape;
    const distanceCount = roundUp(2 * length, 4);
    const buckets = g.memoize(`buckets ${sign} ${length}`, () =>
      g.indices(range(distanceCount, 1 - length).map((distance) => getBucket(sign * distance))),
    );
    const rows = g.copy(this.splitHeads(g.gatherRows(embeddings, buckets), 0, distanceCount, 1));
    // Vulkan's matmul does not broadcast along the last axis.
    const scores = g.matmul(g.op("repeat_4d", rows, headSize, distanceCount, headCount, sequenceCount), tokens);
    const [elementStride, rowStride, headStride, sequenceStride] = scores.strides;
    const skewedStrides = [rowStride - elementStride, headStride, sequenceStride];
    return g.view(scores, [length, length, headCount, sequenceCount], skewedStrides, (length - 1) * elementStride);
  }
}
