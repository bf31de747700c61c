// The metrics of one step's rollouts, and the warnings derived from them.
import { selectAnswers } from "../method/answers.ts";
import { passesThreshold, type RewardSettings } from "../method/reward.ts";
import { tokenizeWords } from "../method/text.ts";
import { computeTrainingDiversity } from "../metrics/lexical.ts";
import type { Metrics } from "../run/metrics.ts";
import { correlation, mean, standardDeviation, sum } from "../util/numbers.ts";
import type { RewardedRollout, RolloutGroup } from "./rollouts.ts";
import type { RlConfig } from "./settings.ts";

/** Uses TRL's name for each metric that TRL also reports. */
export function computeRolloutMetrics(groups: readonly RolloutGroup[], reward: RewardSettings): Metrics {
  const samples = groups.flatMap((group) => group.samples);
  const getValues = (key: "reward" | "quality" | "diversity", subset = samples): number[] =>
    subset.flatMap((sample) => sample[key] ?? []);
  const getFraction = (predicate: (sample: RewardedRollout) => unknown): number =>
    mean(samples.map((sample) => Number(Boolean(predicate(sample)))));
  const rewardDeviations = groups.map((group) => standardDeviation(getValues("reward", group.samples)));
  const diversitySamples = samples.filter(({ diversity, junk }) => diversity !== undefined && !junk);
  const answerLengths = diversitySamples.map(({ answer }) => tokenizeWords(answer).length);
  const answers = groups.map((group) => selectAnswers(group.samples));
  const rounds = groups.flatMap((group) => group.rounds);
  return {
    reward: mean(getValues("reward")),
    reward_std: mean(rewardDeviations),
    frac_reward_zero_std: mean(rewardDeviations.map((deviation) => Number(deviation === 0))),
    quality: mean(getValues("quality")),
    diversity: mean(getValues("diversity")),
    ead: mean(answers.filter(({ length }) => length > 1).map((texts) => computeTrainingDiversity(texts).ead)),
    above_threshold: mean(getValues("quality").map((quality) => Number(passesThreshold(quality, reward)))),
    diversity_length_correlation:
      diversitySamples.length > 0 ? correlation(getValues("diversity", diversitySamples), answerLengths) : Number.NaN,
    well_formed: getFraction(({ problem }) => !problem),
    junk: getFraction(({ junk }) => junk),
    unscored: getFraction(({ reward }) => reward === undefined),
    "completions/mean_length": mean(samples.map(({ trace }) => trace.trained.length)),
    "completions/clipped_ratio": getFraction(({ cut }) => cut),
    "branching/invalid": mean(rounds.flatMap(({ candidates }) => candidates.map(({ valid }) => Number(!valid)))),
    "branching/invalid_kept": sum(
      rounds.map(({ candidates, kept }) => kept.filter((index) => !candidates[index].valid).length),
    ),
  };
}

/** Consecutive steps with no sample scored, or none above the threshold, before that is reported. */
const MAX_CONSECUTIVE_FAILED_STEPS = 3;

/** The returned function lists a step's new warnings, and throws if the scorer fails in consecutive steps. */
export function createRolloutMonitor(settings: RlConfig, remainingSteps: number): (metrics: Metrics) => string[] {
  const { method, reward } = settings;
  const reportedWarnings = new Set<string>();
  let stepsBelowThreshold = 0;
  let stepsUnscored = 0;
  return (metrics) => {
    if (metrics.well_formed > 0) stepsUnscored = Number.isNaN(metrics.quality) ? stepsUnscored + 1 : 0;
    if (stepsUnscored >= Math.min(MAX_CONSECUTIVE_FAILED_STEPS, remainingSteps)) {
      throw new Error(`The quality scorer gave no score in ${stepsUnscored} steps. Fix it, and run the same command`);
    }
    stepsBelowThreshold = metrics.above_threshold === 0 ? stepsBelowThreshold + 1 : 0;
    const warnings = [
      metrics["completions/clipped_ratio"] === 1 &&
        "Every sample of a step reached the token limit: raise limits.responseTokens",
      metrics.well_formed === 0 &&
        "No sample of a step was well formed, so its gradient is zero: train the cold start longer",
      metrics.unscored > 0 &&
        "Some samples could not be scored. They are excluded from the loss, and counted as `unscored`",
      method === "dpwriter" &&
        reward.diversityWeight > 0 &&
        stepsBelowThreshold >= MAX_CONSECUTIVE_FAILED_STEPS &&
        `No sample has passed rl.reward.threshold for ${MAX_CONSECUTIVE_FAILED_STEPS} steps, so the diversity reward is off: set rl.reward.calibrate=true, or lower the threshold`,
    ].filter((warning): warning is string => !!warning && !reportedWarnings.has(warning));
    for (const warning of warnings) reportedWarnings.add(warning);
    return warnings;
  };
}
