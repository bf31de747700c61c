// Matmuls arranged for ggml's fast kernel, which reduces along the contiguous axis in multiples of 32. A reduction
// along any other axis needs a transposed copy.
import { roundUp, sum } from "../../../../util/numbers.ts";
import type { FloatType } from "../../backend.ts";
import type { Graph } from "./runtime/graph.ts";
import type { Tensor } from "./runtime/tensor.ts";

export const KERNEL_BLOCK = 32;

export class MatmulOps {
  private readonly g: Graph;
  /** The type that operands are converted to. It is f32 on a GPU, which converts inside the kernel. */
  readonly type: FloatType;
  private readonly isCpu: boolean;

  constructor(g: Graph, precision: FloatType) {
    this.g = g;
    this.isCpu = g.device.kind === "cpu";
    this.type = this.isCpu ? precision : "f32";
  }

  /** weight [k, m] and x [k, n] give [m, n]. Calls with the same x convert it only once. */
  linear(weight: Tensor, x: Tensor): Tensor {
    return this.g.matmul(weight, weight.type === this.type ? this.toOperand(x) : x);
  }

  /** weight · x + `matmulLowRank(loraB, lowRank)`. With enough tokens, one matmul on concatenated copies is faster. */
  linearWithLora(weight: Tensor, x: Tensor, loraB: Tensor, lowRank: Tensor): Tensor {
    const { g } = this;
    const [k, tokenCount] = x.shape;
    if (!this.isCpu || weight.type !== this.type || 4 * tokenCount < k) {
      return g.add(this.linear(weight, x), this.matmulLowRank(loraB, lowRank));
    }
    return g.matmul(this.concatColumns([weight, g.copy(g.transpose(loraB))]), this.concatColumns([x, lowRank]));
  }

  /** Σ weightᵀ · dy over weights [k, m] and dys [m, n]. On the CPU it is one matmul, by `transposed` if given. */
  computeInputGradient(weights: readonly Tensor[], dys: readonly Tensor[], transposed?: Tensor): Tensor {
    const { g } = this;
    if (!this.isCpu) {
      return weights
        .map((weight, i) => g.matmul(this.transposeToOperand(weight), dys[i]))
        .reduce((a, b) => g.add(a, b));
    }
    return g.matmul(transposed ?? this.transposeWeights(weights), this.concatColumns(dys, true));
  }

  toOperand(x: Tensor): Tensor {
    return x.type === this.type ? x : this.g.memoize(`operand ${x.pointer}`, () => this.g.copy(x, this.type));
  }

  /** Like `toOperand`, but may return the strided slice that `concatColumns` has already converted. */
  private toStridedOperand(x: Tensor): Tensor {
    return x.type === this.type ? x : this.g.memoize(`converted ${x.pointer}`, () => this.toOperand(x));
  }

  /** Converts an operand back to f32. `toOperand` of the result returns the original. */
  restoreF32(operand: Tensor): Tensor {
    const restored = this.g.memoize(`restored ${operand.pointer}`, () => this.g.cast(operand, "f32"));
    this.g.memoize(`operand ${restored.pointer}`, () => operand);
    return restored;
  }

  /** CPU only. Transposes weights [k, m] into one [padded Σ m, k]. `target` already holds the first `cachedCount`. */
  transposeWeights(weights: readonly Tensor[], target?: Tensor, cachedCount = 0): Tensor {
    const widths = weights.map(({ shape }) => shape[1]);
    return this.writeColumns(widths, weights[0].shape[0], target, (getSlice, i) => {
      if (i >= cachedCount) this.g.addRoot(this.transposeInto(getSlice(), weights[i]));
    });
  }

  /** The sum of `widths`, padded for the kernel, whose block size is at most 16 for types other than bf16. */
  getPaddedWidth(widths: readonly number[]): number {
    return roundUp(sum(widths), this.type === "bf16" ? KERNEL_BLOCK : KERNEL_BLOCK / 2);
  }

  /** Matrices [m, n] as one [padded Σ m, n]. `reuseSlices` offers the converted slices to `toStridedOperand`. */
  private concatColumns(parts: readonly Tensor[], reuseSlices = false): Tensor {
    const widths = parts.map(({ shape }) => shape[0]);
    return this.writeColumns(widths, parts[0].shape[1], undefined, (getSlice, i) => {
      const written = this.g.addRoot(this.g.copyInto(getSlice(), parts[i]));
      if (reuseSlices) this.g.memoize(`converted ${parts[i].pointer}`, () => written);
    });
  }

  /** Calls `writeSlice` for each column range of a matrix, and fills the padding with zeros. */
  private writeColumns(
    widths: readonly number[],
    rowCount: number,
    target: Tensor | undefined,
    writeSlice: (getSlice: () => Tensor, index: number) => void,
  ): Tensor {
    const { g } = this;
    const result = target ?? g.empty(this.type, [this.getPaddedWidth(widths), rowCount]);
    let start = 0;
    widths.forEach((width, index) => {
      writeSlice(() => g.slice(result, 0, start, width), index);
      start += width;
    });
    const padding = result.shape[0] - start;
    if (padding > 0) g.addRoot(g.copyInto(g.slice(result, 0, start, padding), g.zeros([padding, rowCount])));
    return result;
  }

  /** [k, m] of any type as an operand [m, k]. */
  transposeToOperand(matrix: Tensor): Tensor {
    const { g } = this;
    const [k, m, batch] = matrix.shape;
    if (!this.isCpu) return g.copy(g.transpose(g.cast(this.dequantize(matrix), "f32")));
    const result = g.empty(this.type, [m, k, batch]);
    g.addRoot(this.transposeInto(result, matrix));
    return result;
  }

  /**
   * ggml's transpose is scalar, and three times as fast from 16 to 32 bits as between other types. The matrix is
   * transposed in tiles of rows, so that the strided reads stay in the cache.
   */
  private transposeInto(target: Tensor, matrix: Tensor): Tensor {
    const { g } = this;
    const [k, m, batch] = matrix.shape;
    let source = this.toOperand(this.dequantize(matrix));
    if (countCacheableRows(source.strides[1]) < 32) {
      source = g.addRoot(g.copyInto(g.slice(g.empty(this.type, [k + KERNEL_BLOCK, m, batch]), 0, 0, k), source));
    }
    const [, rowStride, batchStride] = source.strides;
    const tileRowCount = [64, 32, 16].find((count) => m % count === 0 && count <= countCacheableRows(rowStride)) ?? m;
    const tileShape = [k, tileRowCount, m / tileRowCount, batch];
    const sourceTiles = g.view(source, tileShape, [rowStride, rowStride * tileRowCount, batchStride]);
    const tiles = g.copy(g.transpose(sourceTiles), "f32");
    const { strides } = target;
    return g.copyInto(g.view(target, tiles.shape, [strides[1], tileRowCount * strides[0], strides[2]]), tiles);
  }

  private dequantize(weight: Tensor): Tensor {
    return weight.type.startsWith("q") ? this.g.gatherRows(weight, this.g.arange(weight.shape[1])) : weight;
  }

  /** basis [m, rank] and coefficients [rank, n] give [m, n], for a small rank. */
  matmulLowRank(basis: Tensor, coefficients: Tensor): Tensor {
    const { g } = this;
    if (this.isCpu) return this.sumOuterProducts(basis, g.transpose(coefficients));
    return g.matmul(g.copy(g.transpose(basis)), coefficients);
  }

  /** a [m, k] and b [n, k], both f32, give [m, n]: the sum of outer products over k tokens. */
  computeWeightGradient(a: Tensor, b: Tensor): Tensor {
    const { g } = this;
    const k = a.shape[1];
    // On the CPU, an f32 transpose costs more than the slower `out_prod` kernel does.
    const alignedCount = !this.isCpu ? k : this.type === "f32" ? 0 : k - (k % KERNEL_BLOCK);
    const transposeAligned = (x: Tensor): Tensor =>
      g.memoize(`transposed ${x.pointer}`, () =>
        this.transposeToOperand(g.slice(this.toStridedOperand(x), 1, 0, alignedCount)),
      );
    const sliceRemainder = (x: Tensor): Tensor => g.slice(x, 1, alignedCount, k - alignedCount);
    if (alignedCount === 0) return this.sumOuterProducts(a, b);
    const alignedSum = g.matmul(transposeAligned(a), transposeAligned(b));
    if (alignedCount === k) return alignedSum;
    return g.add(alignedSum, this.sumOuterProducts(sliceRemainder(a), sliceRemainder(b)));
  }

  /** Each column's sum: [m, n] gives [m]. */
  sumOverRows(tensor: Tensor): Tensor {
    return this.g.matmul(this.g.copy(this.g.transpose(tensor)), this.g.full(1, [tensor.shape[1]]));
  }

  private sumOuterProducts(a: Tensor, b: Tensor): Tensor {
    const { g } = this;
    return g.withFallback(g.op("out_prod", a, b), () => g.matmul(g.copy(g.transpose(a)), g.copy(g.transpose(b))));
  }
}

/** An 8-way L1 cache holds 8 lines per address modulo 4,096, so rows with a power-of-two stride evict each other. */
function countCacheableRows(stride: number): number {
  return (8 * 4096) / Math.min(4096, stride & -stride);
}
