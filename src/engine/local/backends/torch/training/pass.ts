// One pass of whole sequences through a decoder: forward, and backward if there are gradients to fill.
import type { BackendPassOptions } from "../../../backend.ts";
import {
  groupByPrefix,
  listOutputs,
  mergeSmallPrefixGroups,
  type OutputPosition,
  type PackableSequence,
  type PackedBatch,
  type PrefixGroup,
  padBatch,
} from "../../../batching/packing.ts";
import { SCORE_HEAD } from "../../../model.ts";
import type { TorchAdaptedModel } from "../adapted-model.ts";
import { createPackedAttention, SharedPrefix } from "../attention/packed.ts";
import { ROW_ALIGNMENT, runDecoder } from "../decoder.ts";
import { matmulToFloat } from "../ops/float-matmul.ts";
import * as aten from "../runtime/aten.ts";
import { Scope, withScope } from "../runtime/scope.ts";
import { downloadRows, uploadIndices } from "../runtime/transfer.ts";
import type { TorchStore } from "../store.ts";
import { Tape, type Variable } from "../tape.ts";

/** Attention copies a prefix's keys for each sequence. A batch's copies have at most this many times `packTokens` rows. */
export const BATCH_CONTEXT_FACTOR = 4;

export type TorchRunOptions = BackendPassOptions & { gradients?: TorchStore };

/** Reads the last hidden state [tokens, hiddenSize] of a micro-batch. In training it gives `hidden` its gradient. */
export type Head = (tape: Tape, hidden: Variable, outputs: readonly OutputPosition[]) => Promise<void>;

export async function runPass(
  adaptedModel: TorchAdaptedModel,
  sequences: readonly PackableSequence[],
  head: Head,
  options: TorchRunOptions,
): Promise<void> {
  const { model } = adaptedModel;
  const { gradients, packTokens, keptTokens, signal } = options;

  async function runPrefixGroup({ prefix, batches }: PrefixGroup): Promise<void> {
    const prefixLength = prefix?.tokens.length ?? 0;
    // `keptTokens` is how many tokens' activations fit for all layers, so a longer pass keeps that fraction of its layers.
    const tokenCount = prefixLength + Math.max(...batches.map(({ tokens }) => tokens.length));
    const keptFraction = gradients ? Math.min(1, keptTokens / tokenCount) : 1;
    const recomputedLayerCount = Math.ceil(model.config.layerCount * (1 - keptFraction));
    using shared = prefix && new SharedPrefix(prefixLength);

    function runForward(tape: Tape, owner: Scope, unpadded: PackedBatch): Promise<Variable> {
      signal?.throwIfAborted();
      const batch = padBatch(unpadded, ROW_ALIGNMENT);
      const [tokenIds, positions] = owner.run(() =>
        [batch.tokens, batch.positions].map((ids) => uploadIndices(model.device, ids)),
      );
      const attend =
        shared && unpadded === prefix
          ? shared.wrapAttention(createPackedAttention(model, batch, owner))
          : createPackedAttention(model, batch, owner, shared);
      return runDecoder(tape, { tokenIds, positions, attend, recomputedLayerCount }, owner, signal);
    }

    using prefixOwner = new Scope();
    using prefixTape = new Tape(adaptedModel, gradients);
    const prefixHidden = prefix && (await runForward(prefixTape, prefixOwner, prefix));
    for (const batch of batches) {
      using owner = new Scope();
      using tape = new Tape(adaptedModel, gradients);
      await head(tape, await runForward(tape, owner, batch), listOutputs(batch, sequences));
      await tape.backward(signal);
    }
    if (!prefixHidden?.requiresGrad) return;
    // No head reads the prefix. Its gradient enters through each layer's keys and values.
    withScope(() =>
      prefixTape.addGradient(prefixHidden, aten.full(model.device, model.precision, prefixHidden.tensor.shape, 0)),
    );
    await prefixTape.backward(signal);
  }

  const maxPrefixTokens = BATCH_CONTEXT_FACTOR * packTokens;
  const groups = groupByPrefix(sequences, packTokens, maxPrefixTokens);
  for (const group of mergeSmallPrefixGroups(groups, packTokens, maxPrefixTokens)) {
    await model.backend.withLock(() => runPrefixGroup(group));
  }
}

export async function computeOutputStates(
  adaptedModel: TorchAdaptedModel,
  sequences: readonly PackableSequence[],
  options: TorchRunOptions,
): Promise<Float32Array[]> {
  const { device, weights } = adaptedModel.model;
  const states: Float32Array[] = [];
  const head: Head = async (_, hidden, outputs) =>
    withScope(() => {
      const rowIndices = outputs.map(({ row }) => row);
      const rows = aten.indexSelect(hidden.tensor, 0, uploadIndices(device, rowIndices));
      const scoreHead = weights.find(SCORE_HEAD);
      const results = downloadRows(scoreHead ? matmulToFloat(rows, scoreHead.transpose()) : rows);
      for (const [i, { sequence }] of outputs.entries()) states[sequence] = results[i];
    });
  await runPass(adaptedModel, sequences, head, options);
  return states;
}
