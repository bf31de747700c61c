// The cold start: supervised training on plan, reasoning, answer and the end of turn.
import type { Sequence, Step, StepResult, TokenGradient, Trainer } from "../engine/types.ts";
import { computeCrossEntropy } from "../method/loss.ts";
import { type Checkpoint, findCheckpoint } from "../model/checkpoint/metadata.ts";
import { isQuarantined } from "../run/checkpoint-recovery.ts";
import { ConflictError } from "../util/errors.ts";
import { sum } from "../util/numbers.ts";
import { deriveSeed } from "../util/random.ts";
import type { TrainingContext } from "./context.ts";
import type { Dataset } from "./datasets.ts";
import { createBatches, getLearningRateScale, getOptimizerOptions } from "./schedule.ts";
import type { SftConfig } from "./settings.ts";
import { runStage, warnIfUpdateSkipped } from "./stage.ts";

/** One update on the mean loss over all of the batch's trained tokens. */
export async function sftUpdate(
  trainer: Trainer,
  batch: readonly Sequence[],
  optimizerOptions: Omit<Step, "divisor">,
  signal?: AbortSignal,
): Promise<StepResult & { loss: number; tokens: number }> {
  const tokenCount = sum(batch.map(({ trained }) => trained.length));
  let totalLoss = 0;
  const computeGradient: TokenGradient = (_sequence, _index, logprob) => {
    const { loss, gradient } = computeCrossEntropy(logprob);
    totalLoss += loss;
    return gradient;
  };
  await trainer.backward(batch, computeGradient, { signal });
  return {
    ...(await trainer.step({ ...optimizerOptions, divisor: tokenCount })),
    loss: totalLoss / tokenCount,
    tokens: tokenCount,
  };
}

/** With `requireFinished`, it trains nothing and throws if the stage has steps left. */
export async function runSftStage(
  context: TrainingContext,
  settings: SftConfig,
  data: Dataset<Sequence>,
  { start, requireFinished }: { start?: Checkpoint; requireFinished: boolean },
): Promise<Checkpoint> {
  const { paths, spec, signal } = context;
  const { stepCount, getBatch } = createBatches(
    data.rows,
    settings.batchSize,
    settings,
    deriveSeed(context.seed, "sft"),
  );
  const completedSteps = (await findCheckpoint(paths.sft))?.metadata.step ?? 0;
  // A damaged last checkpoint is trained again. RL then resumes only if the result has the same digest.
  const isUsedByRl = (await findCheckpoint(paths.rl)) && !isQuarantined(paths.sft, stepCount);
  if (completedSteps < stepCount && (isUsedByRl || requireFinished)) {
    const advice = isUsedByRl
      ? "RL has already started from its last checkpoint. Change sft back, or set output to a new directory"
      : 'run "dpwriter sft" first';
    throw new ConflictError(`${paths.root}: the cold start is at step ${completedSteps} of ${stepCount}: ${advice}`);
  }
  return runStage(context, {
    name: "sft",
    settings,
    stepCount,
    dataDigest: data.digest,
    start,
    prepare: async (policy) => async (step) => {
      const scale = getLearningRateScale(step - 1, stepCount, settings);
      const optimizerOptions = getOptimizerOptions("sft", settings, spec.tuning.mode, scale);
      const { loss, tokens, gradientNorm, applied } = await sftUpdate(policy, getBatch(step), optimizerOptions, signal);
      warnIfUpdateSkipped(context, step, applied);
      return { loss, tokens, grad_norm: gradientNorm, learning_rate: optimizerOptions.learningRate };
    },
  });
}
