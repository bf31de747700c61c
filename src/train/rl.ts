// The RL stage: sample a group for each prompt, compute its rewards and advantages, and update the policy.
import type { Policy } from "../engine/types.ts";
import type { Prompt } from "../method/prompt.ts";
import type { Checkpoint } from "../model/checkpoint/metadata.ts";
import { RolloutGenerator } from "../rollout/generator.ts";
import { writeRollouts } from "../run/rollout-log.ts";
import { mapFailFast } from "../util/abort.ts";
import { deriveSeed } from "../util/random.ts";
import { calibrateScorer, readCalibration } from "./calibrate.ts";
import { openMethod, openQualityScorer, openSelector, type ScoringContext } from "./choose-method.ts";
import type { TrainingContext } from "./context.ts";
import type { Dataset } from "./datasets.ts";
import { computeRolloutMetrics, createRolloutMonitor } from "./rollout-metrics.ts";
import {
  generateRolloutGroup,
  type RewardContext,
  type RolloutGroup,
  type RolloutSettings,
  toLoggedGroup,
} from "./rollouts.ts";
import { type Batches, createBatches, getLearningRateScale, getOptimizerOptions } from "./schedule.ts";
import { type RlConfig, shouldBranch } from "./settings.ts";
import { runStage, type StepFunction, warnIfUpdateSkipped } from "./stage.ts";
import { buildTrainingSamples, grpoUpdate } from "./update.ts";
import { openValidation } from "./validation.ts";

/** `start` is the cold-start checkpoint, which is also the reference policy. */
export function runRlStage(
  context: TrainingContext,
  scoring: ScoringContext,
  settings: RlConfig,
  prompts: Dataset<Prompt>,
  start?: Checkpoint,
): Promise<Checkpoint> {
  const { reward } = settings;
  const shuffleSeed = settings.shuffle ? deriveSeed(context.seed, "rl") : undefined;
  const batches = createBatches(prompts.rows, settings.promptsPerStep, settings, shuffleSeed);

  async function prepareStepFunction(policy: Policy, completedSteps: number): Promise<StepFunction> {
    const generator = new RolloutGenerator(policy, context.renderer);
    const method = await openMethod(scoring, settings);
    const selector = shouldBranch(settings, method) ? await openSelector(scoring, settings) : undefined;
    const scorer = await openQualityScorer(scoring);
    context.onProgress?.({ type: "info", message: `Quality: ${scorer.name}` });
    if (reward.version === 1) {
      context.onProgress?.({ type: "info", message: "Using the reward of release 0.1.0 (rl.reward.version=1)" });
    }
    if (reward.calibrate && completedSteps === 0) {
      await calibrateScorer(context, settings, { generator, scorer, prompts: prompts.rows });
    }
    const calibration = await readCalibration(context.paths, settings);
    const rewardContext = { scorer, calibration, method, preset: reward.preset, version: reward.version };
    const branching = selector && { ...settings.branching, selector };
    return createRlStep(context, settings, { policy, generator, rewardContext, branching, batches, completedSteps });
  }

  return runStage(context, {
    name: "rl",
    settings,
    stepCount: batches.stepCount,
    dataDigest: prompts.digest,
    start,
    reference: settings.klWeight > 0 ? { checkpoint: start?.directory } : undefined,
    prepare: prepareStepFunction,
  });
}

interface RlStepInputs extends Pick<RolloutSettings, "branching"> {
  policy: Policy;
  generator: RolloutGenerator;
  rewardContext: RewardContext;
  batches: Batches<Prompt>;
  completedSteps: number;
}

/** The body of the RL loop. `runStage` calls it once per step, and handles logging and checkpoints. */
async function createRlStep(context: TrainingContext, settings: RlConfig, inputs: RlStepInputs): Promise<StepFunction> {
  const { policy, generator, rewardContext, branching, batches, completedSteps } = inputs;
  const { groupSize, temperature } = settings;
  const sampling = { groupSize, branching, temperature, maxTokens: context.limits.responseTokens };
  const runValidation = await openValidation(context, settings, policy, rewardContext, batches.stepCount);
  const getRolloutWarnings = createRolloutMonitor(settings, batches.stepCount - completedSteps);

  return async (step) => {
    function generateGroup(prompt: Prompt, signal: AbortSignal, index: number): Promise<RolloutGroup> {
      const seed = deriveSeed(context.seed, "rollout", step, index);
      return generateRolloutGroup(generator, prompt, rewardContext, { ...sampling, seed, signal });
    }
    // Clear the prefixes that validation cached: a resumed process would not have them, and must give the same result.
    await policy.forget?.();
    const groups = await mapFailFast(batches.getBatch(step), generateGroup, context.signal);
    await writeRollouts(context.paths.rl, step, groups.map(toLoggedGroup));
    const metrics = computeRolloutMetrics(groups, settings.reward);
    for (const message of getRolloutWarnings(metrics)) context.onProgress?.({ type: "warning", message });

    const scale = getLearningRateScale(step - 1, batches.stepCount, settings);
    const optimizerOptions = getOptimizerOptions("rl", settings, context.spec.tuning.mode, scale);
    const samples = groups.map((group) => buildTrainingSamples(group, settings));
    const update = await grpoUpdate(policy, samples, settings, optimizerOptions, context.signal);
    warnIfUpdateSkipped(context, step, update.applied);
    return {
      ...metrics,
      loss: update.loss,
      kl: update.kl,
      "clip_ratio/region_mean": update.clipped,
      "sampling/sampling_logp_difference/mean": update.mismatch,
      grad_norm: update.gradientNorm,
      learning_rate: optimizerOptions.learningRate,
      ...(await runValidation(step)),
    };
  };
}
