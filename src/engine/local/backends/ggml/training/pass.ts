// Runs complete sequences through a decoder: forward, and also backward if `gradients` is given.
import { findBalancedSplitIndex, splitIntoChunks, sum } from "../../../../../util/numbers.ts";
import type { BackendPassOptions } from "../../../backend.ts";
import {
  groupByPrefix,
  listOutputs,
  type OutputPosition,
  type PackableSequence,
  type PackedBatch,
  type PrefixGroup,
} from "../../../batching/packing.ts";
import type { GgmlAdaptedModel } from "../adapted-model.ts";
import { type KeysAndValues, runDecoder } from "../decoder.ts";
import { type Device, isBalancedSplit } from "../runtime/device.ts";
import { Graph } from "../runtime/graph.ts";
import type { GgmlStore } from "../store.ts";
import { Tape, type Variable } from "../tape.ts";
import { embed } from "../vocabulary.ts";
import { createPackedAttention } from "./attention.ts";

/** A prefix group's batches and their shared prefix form one graph; this bounds its size. */
const MAX_BATCHES_PER_GRAPH = 8;

/** Adds an output head on `hidden` [hiddenSize, tokens] to the graph. In training it sets the gradient of `hidden`. */
export type OutputHead = (tape: Tape, hidden: Variable, outputs: OutputPosition[]) => void;

export async function runPass(
  adaptedModel: GgmlAdaptedModel,
  sequences: readonly PackableSequence[],
  head: OutputHead,
  options: BackendPassOptions & { gradients?: GgmlStore },
): Promise<void> {
  const { device, threadCount } = adaptedModel.model;
  const { gradients, signal } = options;

  async function runGroup(targetDevice: Device, { prefix, batches }: PrefixGroup): Promise<void> {
    const prefixLength = prefix?.tokens.length ?? 0;
    const recompute = gradients && batches.some(({ tokens }) => prefixLength + tokens.length > options.keptTokens);
    const g = new Graph(targetDevice, threadCount);
    function runForward(batch: PackedBatch, past?: KeysAndValues[]): ReturnType<typeof runDecoder> & { tape: Tape } {
      const tape = new Tape(g, adaptedModel, gradients);
      const negated = batch.positions.map((position) => -position);
      const positions = { forward: g.indices(batch.positions), backward: g.indices(negated) };
      const attend = createPackedAttention(g, batch.segments, past);
      return { tape, ...runDecoder(tape, embed(tape, batch.tokens), { positions, attend, recompute }) };
    }

    const prefixPass = prefix && runForward(prefix);
    for (const batch of batches) {
      const { tape, hidden } = runForward(batch, prefixPass?.layers);
      head(tape, hidden, listOutputs(batch, sequences));
      tape.backward();
    }
    prefixPass?.tape.backward();
    await g.run(signal);
  }

  const groups = groupByPrefix(sequences, options.packTokens).flatMap(({ prefix, batches }) =>
    splitIntoChunks(batches, MAX_BATCHES_PER_GRAPH).map((graphBatches) => ({ prefix, batches: graphBatches })),
  );
  // Each partition holds its own activations, so only forward passes over short sequences are partitioned.
  const isShortForward = !gradients && sequences.every(({ tokens }) => tokens.length <= options.packTokens);
  const partitions = isShortForward && device.canPartition && threadCount !== 1 && partitionBatches(groups);
  if (partitions) {
    await device.withLock(() =>
      device.runPartitioned(async (targetDevice, i) => {
        for (const group of partitions[i]) await runGroup(targetDevice, group);
      }),
    );
    return;
  }
  for (const group of groups) {
    await device.withLock(() =>
      runGroup(device, group).catch((error) => {
        adaptedModel.transposedWeights?.free();
        throw error;
      }),
    );
  }
}

/** Splits the batches into two lists with about equal token counts. Returns undefined if they are unbalanced. */
function partitionBatches(groups: readonly PrefixGroup[]): PrefixGroup[][] | undefined {
  const allBatches = groups.flatMap(({ batches }) => batches);
  const splitIndex = findBalancedSplitIndex(allBatches.map(({ tokens }) => tokens.length));
  const firstPartition = new Set(allBatches.slice(0, splitIndex));
  const selectPartition = (isFirst: boolean): PrefixGroup[] =>
    groups
      .map(({ prefix, batches }) => ({
        prefix,
        batches: batches.filter((batch) => firstPartition.has(batch) === isFirst),
      }))
      .filter(({ batches }) => batches.length > 0);
  const partitions = [selectPartition(true), selectPartition(false)];
  return isBalancedSplit(partitions.map(countTokens), countTokens(groups)) ? partitions : undefined;
}

function countTokens(groups: readonly PrefixGroup[]): number {
  return sum(groups.flatMap(({ prefix, batches }) => [prefix, ...batches].map((batch) => batch?.tokens.length ?? 0)));
}
