// The graph of one decode step: runs the scheduled tokens through the model, writes their keys and values to the cache,
// and computes next-token probabilities for some. It is reused while the shapes stay the same.
import { sum } from "../../../../../util/numbers.ts";
import { VOCAB_BLOCK_SIZE } from "../../../model.ts";
import type { GgmlAdaptedModel } from "../adapted-model.ts";
import { type AttentionFunction, runDecoder } from "../decoder.ts";
import type { Device } from "../runtime/device.ts";
import { Graph, type GraphStage } from "../runtime/graph.ts";
import { countElements, type Tensor } from "../runtime/tensor.ts";
import { Tape } from "../tape.ts";
import { computeTokenProbabilities, encodeOneHot, lookUpEmbeddings } from "../vocabulary.ts";
import type { AttentionGroup } from "./attention-groups.ts";
import type { KvCache } from "./kv-cache.ts";
import { type ScheduledToken, unmaskToken } from "./kv-slots.ts";
import type { Distributions } from "./token-sampling.ts";

export interface StepInput {
  /** Sorted by slot index. */
  tokens: readonly ScheduledToken[];
  groups: readonly AttentionGroup[];
  /** The indices in `tokens` at which a next token is sampled. */
  outputs: readonly { tokenIndex: number; temperature: number }[];
}

type InputBuilder = (step: StepInput) => Float32Array | Int32Array;

/** Blocks of probabilities that one read transfers to the host, per output. */
const BLOCKS_PER_READ = 16;

/** Up to this many tokens, a step is bound by reading the weights from memory. */
const MAX_MEMORY_BOUND_TOKENS = 48;

export class DecodeGraph {
  private readonly cache: KvCache;
  private readonly g: Graph;
  private readonly shapeKey: string;
  private readonly inputBuilders: [Tensor, InputBuilder][] = [];
  private readonly forwardStage: GraphStage;
  private readonly head?: { sums: Tensor; requestedIndices: Tensor; gathered: Tensor; gatherStage: GraphStage };

  constructor(device: Device, adaptedModel: GgmlAdaptedModel, cache: KvCache, step: StepInput) {
    this.cache = cache;
    const g = new Graph(device, adaptedModel.model.threadCount, step.tokens.length <= MAX_MEMORY_BOUND_TOKENS);
    this.g = g;
    this.shapeKey = getShapeKey(step);
    const tape = new Tape(g, adaptedModel);
    const tokenCount = step.tokens.length;
    const addedTokens = adaptedModel.adapter?.tokens ?? [];
    const getTokenIds = ({ tokens }: StepInput): number[] => tokens.map(({ token }) => token);

    const ids = this.addInput("i32", [tokenCount], (next) => Int32Array.from(getTokenIds(next)));
    const selection =
      addedTokens.length > 0
        ? this.addInput("f32", [addedTokens.length, tokenCount], (next) => encodeOneHot(getTokenIds(next), addedTokens))
        : undefined;
    const positions = this.addInput("i32", [tokenCount], ({ tokens }) =>
      Int32Array.from(tokens, ({ position }) => position),
    );
    const x = { tensor: lookUpEmbeddings(tape, ids, selection), requiresGrad: false };
    const attend = this.createAttention(adaptedModel, step);
    const { hidden } = runDecoder(tape, x, { positions: { forward: positions }, attend });

    const outputCount = step.outputs.length;
    if (outputCount === 0) {
      this.forwardStage = g.endStage();
      return;
    }
    const outputIndices = this.addInput("i32", [outputCount], (next) =>
      Int32Array.from(next.outputs, ({ tokenIndex }) => tokenIndex),
    );
    const inverseTemperature = this.addInput("f32", [1, outputCount], (next) =>
      Float32Array.from(next.outputs, ({ temperature }) => 1 / temperature),
    );
    const scaledHidden = g.multiply(g.gatherRows(hidden.tensor, outputIndices), inverseTemperature);
    const probabilities = g.addOutput(computeTokenProbabilities(tape, scaledHidden));
    // The host reads each block's sum, and then only the blocks that it requests.
    const probabilityBlocks = flattenRows(g, probabilities, VOCAB_BLOCK_SIZE);
    const sums = g.addOutput(g.matmul(probabilityBlocks, g.full(1, [VOCAB_BLOCK_SIZE])));
    this.forwardStage = g.endStage();
    const requestedIndices = g.input("i32", [outputCount * BLOCKS_PER_READ]);
    const gathered = g.addOutput(g.gatherRows(probabilityBlocks, requestedIndices));
    this.head = { sums, requestedIndices, gathered, gatherStage: g.endStage() };
  }

  canReuse(cache: KvCache, step: StepInput): boolean {
    return this.g.isCurrent && cache === this.cache && getShapeKey(step) === this.shapeKey;
  }

  /** The result is valid until the device runs another graph. */
  async run(step: StepInput): Promise<Distributions | undefined> {
    const { g, head } = this;
    for (const [input, buildData] of this.inputBuilders) g.setInput(input, buildData(step));
    await g.runStage(this.forwardStage);
    if (!head) return undefined;

    const { requestedIndices, gathered, gatherStage } = head;
    async function readBlocks(blockIndices: readonly number[]): Promise<Float32Array> {
      const values = new Float32Array(blockIndices.length * VOCAB_BLOCK_SIZE);
      const indices = new Int32Array(requestedIndices.shape[0]);
      for (let start = 0; start < blockIndices.length; start += indices.length) {
        const chunk = blockIndices.slice(start, start + indices.length);
        indices.set(chunk);
        g.setInput(requestedIndices, indices);
        await g.runStage(gatherStage);
        values.set(g.device.read(gathered, chunk.length * VOCAB_BLOCK_SIZE), start * VOCAB_BLOCK_SIZE);
      }
      return values;
    }
    const sums = g.device.read(head.sums);
    const blocksPerRow = sums.length / step.outputs.length;
    return { sums, blocksPerRow, blockSize: VOCAB_BLOCK_SIZE, read: readBlocks };
  }

  private addInput(type: "f32" | "i32", shape: number[], buildData: InputBuilder): Tensor {
    const input = this.g.input(type, shape);
    this.inputBuilders.push([input, buildData]);
    return input;
  }

  /** Queries are padded to [headDim, queryCount, heads, slotCount], so heads that share a KV head share a matmul. */
  private createAttention({ model }: GgmlAdaptedModel, step: StepInput): AttentionFunction {
    const { groups } = step;
    const tokenCount = step.tokens.length;
    const { g, cache } = this;
    const { headDim, headCount, kvHeadCount } = model.config;
    const { capacity } = cache.shape;
    const paddedCounts = groups.map(({ queryCount, slotCount }) => queryCount * headCount * slotCount);

    /** The `set_rows` indices of each token, in a cache with `arrayCount` arrays of `capacity` entries per slot. */
    const createCacheIndices = (arrayCount: number): Tensor =>
      this.addInput("i32", [arrayCount * tokenCount], ({ tokens }) => {
        const indices = new Int32Array(arrayCount * tokenCount);
        tokens.forEach(({ slot, cacheIndex }, tokenIndex) => {
          for (let arrayIndex = 0; arrayIndex < arrayCount; arrayIndex++)
            indices[tokenIndex * arrayCount + arrayIndex] =
              (slot.index * arrayCount + arrayIndex) * capacity + cacheIndex;
        });
        return indices;
      });
    const keyIndices = createCacheIndices(kvHeadCount);
    const valueIndices = createCacheIndices(headDim * kvHeadCount);

    const inputs = groups.map((group, index) => ({
      queryIndices: this.addInput("i32", [paddedCounts[index]], ({ tokens }) => {
        const indices = new Int32Array(paddedCounts[index]);
        forEachGroupToken(tokens, group, (tokenIndex, slotOffset, queryOffset) => {
          for (let head = 0; head < headCount; head++)
            indices[(slotOffset * headCount + head) * group.queryCount + queryOffset] = tokenIndex * headCount + head;
        });
        return indices;
      }),
      mask: this.addInput("f32", [group.keyCount, group.queryCount, 1, group.slotCount], ({ tokens }) => {
        const maskLength = group.keyCount * group.queryCount * group.slotCount;
        const mask = new Float32Array(maskLength).fill(Number.NEGATIVE_INFINITY);
        // Every query attends to entry 0, so that the softmax of a padding query stays finite.
        for (let start = 0; start < mask.length; start += group.keyCount) mask[start] = 0;
        forEachGroupToken(tokens, group, (tokenIndex, slotOffset, queryOffset) =>
          unmaskToken(mask, (slotOffset * group.queryCount + queryOffset) * group.keyCount, tokens[tokenIndex]),
        );
        return mask;
      }),
    }));
    const resultIndices = this.addInput("i32", [headCount * tokenCount], ({ tokens }) => {
      const indices = new Int32Array(headCount * tokenCount);
      groups.forEach((group, index) => {
        const groupStart = sum(paddedCounts.slice(0, index));
        forEachGroupToken(tokens, group, (tokenIndex, slotOffset, queryOffset) => {
          for (let head = 0; head < headCount; head++)
            indices[tokenIndex * headCount + head] =
              groupStart + (slotOffset * headCount + head) * group.queryCount + queryOffset;
        });
      });
      return indices;
    });

    return (_, layer, q, k, v) => {
      const keys = cache.getKeys(layer);
      const values = cache.getValues(layer);

      g.addRoot(g.op("set_rows", flattenRows(g, keys, headDim), flattenRows(g, k.tensor, headDim), keyIndices));
      g.addRoot(g.op("set_rows", flattenRows(g, values, 1), flattenRows(g, v.tensor, 1), valueIndices));

      const queries = flattenRows(g, q.tensor, headDim);
      const parts = groups.map(({ firstSlot, slotCount, queryCount, keyCount }, index) => {
        const viewGroup = (x: Tensor, shape: number[]): Tensor =>
          g.view(x, [...shape, kvHeadCount, slotCount], x.strides.slice(1), firstSlot * x.strides[3]);
        const groupHeads = (x: Tensor): Tensor =>
          g.reshape(x, [x.shape[0], (queryCount * headCount) / kvHeadCount, kvHeadCount, slotCount]);
        const { queryIndices, mask } = inputs[index];
        const scores = g.matmul(viewGroup(keys, [headDim, keyCount]), groupHeads(g.gatherRows(queries, queryIndices)));
        const weights = g.softmax(
          g.reshape(scores, [keyCount, queryCount, headCount, slotCount]),
          mask,
          headDim ** -0.5,
        );
        return flattenRows(g, g.matmul(viewGroup(values, [keyCount, headDim]), groupHeads(weights)), headDim);
      });
      const paddedOutput =
        parts.length === 1
          ? parts[0]
          : parts.reduce(
              (total, part, i) => g.addAt(total, part, 1, sum(paddedCounts.slice(0, i))),
              g.zeros([headDim, sum(paddedCounts)]),
            );
      const tensor = g.reshape(g.gatherRows(paddedOutput, resultIndices), [headDim * headCount, tokenCount]);
      return { tensor, requiresGrad: false };
    };
  }
}

function flattenRows(g: Graph, x: Tensor, rowSize: number): Tensor {
  return g.reshape(x, [rowSize, countElements(x) / rowSize]);
}

function getShapeKey({ tokens, groups, outputs }: StepInput): string {
  return JSON.stringify([tokens.length, outputs.length, groups]);
}

/** Visits each token of `group`. `slotOffset` is relative to the group, and `queryOffset` to the slot's tokens. */
function forEachGroupToken(
  tokens: readonly ScheduledToken[],
  group: AttentionGroup,
  visit: (tokenIndex: number, slotOffset: number, queryOffset: number) => void,
): void {
  let queryOffset = 0;
  tokens.forEach(({ slot }, tokenIndex) => {
    queryOffset = tokens[tokenIndex - 1]?.slot === slot ? queryOffset + 1 : 0;
    const slotOffset = slot.index - group.firstSlot;
    if (slotOffset >= 0 && slotOffset < group.slotCount) visit(tokenIndex, slotOffset, queryOffset);
  });
}
