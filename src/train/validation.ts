import type { Policy } from "../engine/types.ts";
import { findCheckpoint } from "../model/checkpoint/metadata.ts";
import { RolloutGenerator } from "../rollout/generator.ts";
import { saveCheckpoint } from "../run/checkpoints.ts";
import type { Metrics } from "../run/metrics.ts";
import { mean } from "../util/numbers.ts";
import type { TrainingContext } from "./context.ts";
import { loadPrompts } from "./datasets.ts";
import { computeGroupMetrics, type HeldOutMetric, sampleHeldOut } from "./held-out.ts";
import type { RewardContext } from "./rollouts.ts";
import type { RlConfig } from "./settings.ts";

/** The returned function scores the held-out prompts every `validation.every` steps, and saves the best checkpoint. */
export async function openValidation(
  context: TrainingContext,
  { validation: settings }: RlConfig,
  policy: Policy,
  rewardContext: RewardContext,
  stepCount: number,
): Promise<(step: number) => Promise<Metrics>> {
  if (!settings) return async () => ({});
  const { paths, hooks, metadata } = context;
  const { rows: prompts, digest } = await loadPrompts(settings.prompts, context);
  await hooks.onValidationOpen(digest, (await findCheckpoint(paths.best)) !== undefined);
  const generator = new RolloutGenerator(policy, context.renderer);

  // It takes no abort signal: the step has already updated the weights, so it must complete.
  return async (step): Promise<Metrics> => {
    if (step % settings.every !== 0 && step !== stepCount) return {};
    const groups = await sampleHeldOut(context, generator, rewardContext, { task: "Validation", prompts, settings });
    const groupMetrics = groups.map(computeGroupMetrics);
    const computeMean = (name: HeldOutMetric): number =>
      mean(groupMetrics.map((metrics) => metrics[name]).filter(Number.isFinite));
    const reward = computeMean("reward");
    // After a killed process, the best checkpoint may belong to a step that is now being repeated.
    const best = (await findCheckpoint(paths.best))?.metadata;
    if (reward > (best?.reward ?? Number.NEGATIVE_INFINITY) && step > (best?.step ?? 0)) {
      await saveCheckpoint(paths.best, policy, { ...metadata, step, reward }, 1);
    }
    return {
      eval_reward: reward,
      eval_quality: computeMean("quality"),
      eval_ead: computeMean("ead"),
      eval_well_formed: computeMean("wellFormed"),
    };
  };
}
