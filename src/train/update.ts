// GRPO's update, on the groups of one rollout batch.

import type { Sequence, Step, TokenGradient, Trainer } from "../engine/types.ts";
import { computeCrossEntropy, computeGrpoLoss, computeSequenceWeights } from "../method/loss.ts";
import type { Trace } from "../rollout/generator.ts";
import { mean, range, splitIntoChunks, sum } from "../util/numbers.ts";
import type { RewardedRollout, RolloutGroup } from "./rollouts.ts";
import type { RlConfig } from "./settings.ts";

export type UpdateSettings = Pick<
  RlConfig,
  "clip" | "klWeight" | "aggregation" | "temperature" | "passes" | "promptsPerUpdate"
> &
  Partial<Pick<RlConfig, "formatWeight">>;

export interface UpdateResult {
  loss: number;
  kl: number;
  /** The fraction of tokens whose probability ratio was clipped. */
  clipped: number;
  /** The mean absolute difference between the sampler's log-probabilities and the trainer's, before any update. */
  mismatch: number;
  gradientNorm: number;
  /** False if an optimizer step was skipped, because its gradient was not finite. */
  applied: boolean;
}

type TrainingSample = Pick<RewardedRollout, "trace" | "advantage">;

/** Adds the format corrections: branching discards candidates with a wrong closing tag, so no reward penalizes them. */
export function buildTrainingSamples(
  { samples, formatCorrections }: RolloutGroup,
  { formatWeight }: RlConfig,
): TrainingSample[] {
  const includesCorrections = formatWeight > 0 && samples.some(({ advantage }) => advantage !== undefined);
  return [...samples, ...(includesCorrections ? formatCorrections.map((trace) => ({ trace, advantage: 0 })) : [])];
}

/** `signal` is checked only before the first optimizer update, so that a step is atomic. */
export async function grpoUpdate(
  trainer: Trainer,
  groups: readonly (readonly TrainingSample[])[],
  settings: UpdateSettings,
  optimizerOptions: Omit<Step, "divisor">,
  signal?: AbortSignal,
): Promise<UpdateResult> {
  const { temperature, klWeight, formatWeight = 0, passes, promptsPerUpdate = groups.length } = settings;
  const batches = splitIntoChunks(groups, promptsPerUpdate)
    .map((batch) => batch.flat().filter(({ advantage }) => advantage !== undefined))
    .filter(({ length }) => length > 0);
  const traces = batches.map((batch) => batch.map(({ trace }) => trace));

  // The first update runs on the sampling policy's weights, so its forward pass supplies the old log-probabilities.
  const oldLogprobs: Float32Array[][] = [];
  const referenceLogprobs: Float32Array[][] = [];
  for (const [batchIndex, sequences] of traces.entries()) {
    const options = { temperature, signal };
    if (klWeight > 0) referenceLogprobs.push(await trainer.logprobs(sequences, { ...options, under: "reference" }));
    oldLogprobs[batchIndex] =
      batchIndex > 0
        ? await trainer.logprobs(sequences, options)
        : sequences.map(({ trained }) => new Float32Array(trained.length));
  }

  const totals = { loss: 0, kl: 0, clipped: 0, tokens: 0 };
  const results = [];
  for (const updateIndex of range(passes * batches.length)) {
    const batchIndex = updateIndex % batches.length;
    const lengths = traces[batchIndex].map(({ trained }) => trained.length);
    const weights = computeSequenceWeights(lengths, settings.aggregation);
    const sequences = traces[batchIndex].map((trace) => (formatWeight > 0 ? includeForcedPositions(trace) : trace));
    const sampledIndices = sequences.map(({ trained }, sequenceIndex) =>
      findSampledIndices(traces[batchIndex][sequenceIndex].trained, trained),
    );
    const computeGradient: TokenGradient = (sequenceIndex, index, logprob) => {
      const tokenIndex = sampledIndices[sequenceIndex][index];
      if (tokenIndex === undefined) return formatWeight * computeCrossEntropy(logprob).gradient;
      if (updateIndex === 0) oldLogprobs[0][sequenceIndex][tokenIndex] = logprob;
      const oldLogprob = oldLogprobs[batchIndex][sequenceIndex][tokenIndex];
      const referenceLogprob = referenceLogprobs[batchIndex]?.[sequenceIndex][tokenIndex] ?? logprob;
      const advantage = batches[batchIndex][sequenceIndex].advantage as number;
      const tokenLoss = computeGrpoLoss({ logprob, oldLogprob, referenceLogprob, advantage }, settings);
      totals.loss += weights[sequenceIndex] * tokenLoss.loss;
      totals.kl += tokenLoss.kl;
      totals.clipped += Number(tokenLoss.clipped);
      totals.tokens++;
      return weights[sequenceIndex] * tokenLoss.gradient;
    };
    await trainer.backward(sequences, computeGradient, { temperature, signal: updateIndex === 0 ? signal : undefined });
    results.push(await trainer.step({ ...optimizerOptions, divisor: sum(lengths) }));
  }

  return {
    loss: totals.loss / totals.tokens,
    kl: klWeight > 0 ? totals.kl / totals.tokens : Number.NaN,
    clipped: totals.clipped / totals.tokens,
    mismatch: mean(
      (traces[0] ?? []).flatMap(({ logprobs }, sequenceIndex) =>
        logprobs.map((value, tokenIndex) => Math.abs(value - oldLogprobs[0][sequenceIndex][tokenIndex])),
      ),
    ),
    gradientNorm: mean(results.map(({ gradientNorm }) => gradientNorm ?? Number.NaN)),
    applied: results.every(({ applied }) => applied),
  };
}

/** Adds the forced positions to the loss: branching never samples opening tags, so no reward would preserve them. */
function includeForcedPositions({ tokens, trained, scaffold = [] }: Trace): Sequence {
  return { tokens, trained: [...trained, ...scaffold].sort((left, right) => left - right) };
}

/** The index of each of `positions` in `sampled`, or undefined. Both are sorted, and `sampled` is a subset. */
function findSampledIndices(sampled: readonly number[], positions: readonly number[]): (number | undefined)[] {
  let nextIndex = 0;
  return positions.map((position) => (position === sampled[nextIndex] ? nextIndex++ : undefined));
}
