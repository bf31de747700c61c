// Causal attention over a packed batch, with its backward rule. Each segment attends to the shared prefix and itself.
// Queries are processed in chunks against only the preceding keys; heads that share a KV head share a matmul.
import { range, roundUp } from "../../../../../util/numbers.ts";
import type { Segment } from "../../../batching/packing.ts";
import type { AttentionFunction, KeysAndValues } from "../decoder.ts";
import { KERNEL_BLOCK } from "../matmul.ts";
import type { Graph } from "../runtime/graph.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { Variable } from "../tape.ts";

/** Attention weights over more keys are recomputed instead of saved, so that memory is linear in the length. */
export const MAX_SAVED_KEYS = 768;

interface QueryChunk {
  /** The index in the batch of the chunk's first query. */
  start: number;
  queryCount: number;
  /** The number of keys that it attends to, rounded up for the kernel. */
  keyCount: number;
  mask: Tensor;
}

/** `past` holds the prefix's keys and values for each layer. */
export function createPackedAttention(
  g: Graph,
  segments: readonly Segment[],
  past?: readonly KeysAndValues[],
): AttentionFunction {
  const prefixLength = past?.[0].k.tensor.shape[2] ?? 0;
  const segmentPlans = segments.map((segment) => {
    // Indices into the concatenated prefix and batch. The padding repeats index 0 and is masked.
    const indices = range(roundUp(prefixLength + segment.length, KERNEL_BLOCK)).map((key) =>
      key < prefixLength ? key : key < prefixLength + segment.length ? segment.start + key : 0,
    );
    return { ...segment, keyIndices: g.indices(indices), chunks: splitQueries(g, segment, prefixLength) };
  });

  return (tape, layer, q, k, v) => {
    const { matmul } = tape;
    const [headDim, heads, tokenCount] = q.tensor.shape;
    const kvHeads = k.tensor.shape[1];
    const scale = 1 / Math.sqrt(headDim);
    const prefix = past?.[layer];

    const allKeys = concatPrefix(g, prefix?.k, k);
    const allValues = concatPrefix(g, prefix?.v, v);
    const gatherTokens = (source: Tensor, indices: Tensor): Tensor =>
      g.reshape(g.gatherRows(source, indices), [headDim, kvHeads, indices.shape[0]]);
    /** [headDim, keys, kvHeads] and [keys, headDim, kvHeads], respectively. */
    const toKeyMajor = (x: Tensor): Tensor => g.copy(g.permute(x, [0, 2, 1]), matmul.type);
    const toFeatureMajor = (x: Tensor): Tensor => g.copy(g.permute(x, [1, 2, 0]), matmul.type);
    /** [n, queries, heads] as [n, queries · heads / kvHeads, kvHeads], and back. */
    const groupHeads = (x: Tensor): Tensor => g.reshape(x, [x.shape[0], (x.shape[1] * heads) / kvHeads, kvHeads]);
    const ungroupHeads = (x: Tensor): Tensor => g.reshape(x, [x.shape[0], (x.shape[1] * kvHeads) / heads, heads]);
    const sliceChunk = (x: Tensor, { start, queryCount }: QueryChunk): Tensor =>
      groupHeads(g.copy(g.permute(g.slice(x, 2, start, queryCount), [0, 2, 1])));
    const toTokenMajor = (x: Tensor): Tensor => g.copy(g.permute(x, [0, 2, 1]));
    const computeWeights = (keys: Tensor, queries: Tensor, chunk: QueryChunk): Tensor => {
      const scores = matmul.linear(g.slice(keys, 1, 0, chunk.keyCount), queries);
      return groupHeads(g.softmax(ungroupHeads(scores), chunk.mask, scale));
    };

    const requiresGrad =
      tape.gradients !== undefined && [q, k, v, prefix?.k, prefix?.v].some((value) => value?.requiresGrad);
    const savedWeights = new Map<QueryChunk, () => Tensor>();
    let output = g.zeros([headDim, tokenCount, heads]);
    for (const { keyIndices, chunks } of segmentPlans) {
      const keys = toKeyMajor(gatherTokens(allKeys, keyIndices));
      const values = toFeatureMajor(gatherTokens(allValues, keyIndices));
      for (const chunk of chunks) {
        const weights = computeWeights(keys, sliceChunk(q.tensor, chunk), chunk);
        if (requiresGrad && chunk.keyCount <= MAX_SAVED_KEYS) savedWeights.set(chunk, tape.saveForBackward(weights));
        const attended = matmul.linear(g.slice(values, 0, 0, chunk.keyCount), weights);
        output = g.addAt(output, ungroupHeads(attended), 1, chunk.start);
      }
    }

    const [getQ, getKeys, getValues] = requiresGrad
      ? [q.tensor, allKeys, allValues].map((x) => tape.saveForBackward(x))
      : [];
    const result = g.reshape(toTokenMajor(output), [headDim * heads, tokenCount]);
    return tape.record(result, requiresGrad, () => (gradient) => {
      const dOutput = g.reshape(gradient, q.tensor.shape);
      let dQ = g.zeros([headDim, tokenCount, heads]);
      const kvGradients = [k, v].map(({ tensor }) => g.zeros(tensor.shape));
      for (const { start, length, keyIndices, chunks } of segmentPlans) {
        const segmentKeys = gatherTokens(getKeys(), keyIndices);
        const transposedKeys = toFeatureMajor(segmentKeys);
        const keys = toKeyMajor(segmentKeys);
        const values = toKeyMajor(gatherTokens(getValues(), keyIndices));
        let dKeys = g.zeros(values.shape);
        let dValues = g.zeros(values.shape);
        for (const chunk of chunks) {
          const queries = sliceChunk(getQ(), chunk);
          const weights = savedWeights.get(chunk)?.() ?? computeWeights(keys, queries, chunk);
          const dAttended = sliceChunk(dOutput, chunk);
          dValues = g.addAt(dValues, matmul.computeWeightGradient(dAttended, weights));
          const dWeights = matmul.linear(g.slice(values, 1, 0, chunk.keyCount), dAttended);
          const dScores = computeSoftmaxGradient(g, dWeights, weights, scale);
          dKeys = g.addAt(dKeys, matmul.computeWeightGradient(queries, dScores));
          const dQueries = matmul.linear(g.slice(transposedKeys, 0, 0, chunk.keyCount), dScores);
          dQ = g.addAt(dQ, ungroupHeads(dQueries), 1, chunk.start);
        }
        [dKeys, dValues].forEach((part, i) => {
          kvGradients[i] = g.addAt(kvGradients[i], toTokenMajor(g.slice(part, 1, prefixLength, length)), 2, start);
          if (prefix) tape.addGradient([prefix.k, prefix.v][i], () => toTokenMajor(g.slice(part, 1, 0, prefixLength)));
        });
      }
      tape.addGradient(q, () => toTokenMajor(dQ));
      tape.addGradient(k, () => kvGradients[0]);
      tape.addGradient(v, () => kvGradients[1]);
    });
  };
}

/** Returns [headDim · kvHeads, prefix length + tokens]. */
function concatPrefix(g: Graph, prefix: Variable | undefined, current: Variable): Tensor {
  const source = prefix ? g.op("concat", prefix.tensor, current.tensor, 2) : current.tensor;
  return g.reshape(source, [source.shape[0] * source.shape[1], source.shape[2]]);
}

function splitQueries(g: Graph, { start, length }: Segment, prefixLength: number): QueryChunk[] {
  // Small chunks compute few masked scores and stay in the CPU cache; a GPU is faster with few, large ones.
  const chunkCount = g.device.kind !== "cpu" ? Math.ceil(length / 512) : Math.max(1, Math.round(length / 112));
  // Every chunk but the last is a multiple of the kernel's block size.
  const getChunkOffset = (index: number): number =>
    index === chunkCount ? length : KERNEL_BLOCK * Math.round((index * length) / chunkCount / KERNEL_BLOCK);
  return range(chunkCount).map((index): QueryChunk => {
    const firstPosition = prefixLength + getChunkOffset(index);
    const queryCount = getChunkOffset(index + 1) - getChunkOffset(index);
    const keyCount = roundUp(firstPosition + queryCount, KERNEL_BLOCK);
    const mask = g.memoize(`mask ${firstPosition} ${queryCount}`, () => {
      const values = new Float32Array(keyCount * queryCount);
      for (let i = 0; i < queryCount; i++)
        values.fill(Number.NEGATIVE_INFINITY, i * keyCount + firstPosition + i + 1, (i + 1) * keyCount);
      return g.input("f32", [keyCount, queryCount], values);
    });
    return { start: start + getChunkOffset(index), queryCount, keyCount, mask };
  });
}

/** scale · y · (dy − Σ y · dy) */
function computeSoftmaxGradient(g: Graph, dy: Tensor, y: Tensor, scale: number): Tensor {
  return g.withFallback(g.op("soft_max_ext_back", dy, y, scale, 0), () =>
    g.scale(g.multiply(g.op("sub", dy, g.op("sum_rows", g.multiply(dy, y))), y), scale),
  );
}
