// Unbranched sampling on held-out prompts, rewarded as in training.
import { selectAnswers } from "../method/answers.ts";
import type { Prompt } from "../method/prompt.ts";
import { computeTrainingDiversity } from "../metrics/lexical.ts";
import type { RolloutGenerator } from "../rollout/generator.ts";
import type { LoggedGroup } from "../run/rollout-log.ts";
import { mapFailFast } from "../util/abort.ts";
import { mean } from "../util/numbers.ts";
import { deriveSeed } from "../util/random.ts";
import type { TrainingContext } from "./context.ts";
import { generateRolloutGroup, type RewardContext, toLoggedGroup } from "./rollouts.ts";
import type { HeldOutSettings } from "./settings.ts";

export const HELD_OUT_METRICS = ["reward", "quality", "ead", "distinct", "words", "wellFormed"] as const;
export type HeldOutMetric = (typeof HELD_OUT_METRICS)[number];

/** The seeds do not depend on the model, so comparisons between models are paired. */
export function sampleHeldOut(
  context: Pick<TrainingContext, "seed" | "limits" | "onProgress">,
  generator: RolloutGenerator,
  rewardContext: RewardContext,
  job: { task: string; prompts: readonly Prompt[]; settings: HeldOutSettings; signal?: AbortSignal },
): Promise<LoggedGroup[]> {
  const { samples: groupSize, temperature, topP } = job.settings;
  const sampling = { groupSize, temperature, topP, maxTokens: context.limits.responseTokens };
  const total = job.prompts.length * groupSize;
  let sampleCount = 0;
  async function sampleGroup(prompt: Prompt, signal: AbortSignal, index: number): Promise<LoggedGroup> {
    const seed = deriveSeed(context.seed, "held out", index);
    const group = await generateRolloutGroup(generator, prompt, rewardContext, { ...sampling, seed, signal });
    sampleCount += groupSize;
    context.onProgress?.({ type: "progress", task: job.task, done: sampleCount, total, unit: "samples" });
    return toLoggedGroup(group);
  }
  return mapFailFast(job.prompts, sampleGroup, job.signal);
}

/** A metric is NaN if the group has no well-formed draft to compute it from. */
export function computeGroupMetrics({ samples }: LoggedGroup): Record<HeldOutMetric, number> {
  const answers = selectAnswers(samples);
  return {
    reward: mean(samples.flatMap(({ reward }) => reward ?? [])),
    quality: mean(samples.flatMap(({ quality }) => quality ?? [])),
    ...computeTrainingDiversity(answers),
    wellFormed: answers.length / samples.length,
  };
}
