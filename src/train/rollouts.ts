// Generates one prompt's rollout group, with its quality scores, rewards and advantages.
import { normalizeDraft } from "../method/answers.ts";
import type { Round } from "../method/branching.ts";
import { type Calibration, calibrate } from "../method/calibration.ts";
import { advantagesOf, computeGroupRewards, type Method, type Preset } from "../method/group.ts";
import type { Prompt } from "../method/prompt.ts";
import type { RewardSettings } from "../method/reward.ts";
import type { DraftSettings, PlanSettings, Rollout, RolloutGenerator, Trace } from "../rollout/generator.ts";
import type { LoggedGroup, RewardedDraft } from "../run/rollout-log.ts";
import type { Scorer } from "../scoring/types.ts";
import { mean } from "../util/numbers.ts";

export interface RewardedRollout extends Rollout, RewardedDraft {}

export interface RolloutGroup {
  prompt: Prompt;
  /** Every candidate of every aspect; empty without branching. */
  rounds: Round[];
  samples: RewardedRollout[];
  /** Rejected candidates whose wrong closing tag has been corrected. */
  formatCorrections: Trace[];
}

export interface RewardContext {
  scorer: Scorer;
  calibration: Calibration;
  method: Method;
  preset: Preset;
  version?: RewardSettings["version"];
}

export interface RolloutSettings extends DraftSettings {
  groupSize: number;
  /** Absent for unbranched sampling. */
  branching?: Omit<PlanSettings, "groupSize">;
}

export async function generateRolloutGroup(
  generator: RolloutGenerator,
  prompt: Prompt,
  rewardContext: RewardContext,
  settings: RolloutSettings,
): Promise<RolloutGroup> {
  const { groupSize, branching, signal } = settings;
  const generated = branching
    ? await generator.branch(prompt, { ...branching, groupSize }, settings)
    : { drafts: await generator.sample(prompt, groupSize, settings), rounds: [], formatCorrections: [] };

  const drafts = normalizeDrafts(generated.drafts, rewardContext);
  const scores = await scoreDrafts(rewardContext.scorer, prompt, drafts, signal);
  const scoredDrafts = drafts.map((draft, index) => {
    const score = scores[index];
    const quality = score === undefined ? undefined : calibrate(score, rewardContext.calibration);
    return { ...draft, score, quality, logprob: mean(draft.trace.logprobs) };
  });
  const rewards = await computeGroupRewards(prompt, scoredDrafts, rewardContext.method.reward, rewardContext.preset);
  const advantages = advantagesOf(
    rewards.map((value) => value?.reward),
    rewardContext.method.scalesAdvantages,
  );
  return {
    prompt,
    rounds: generated.rounds,
    formatCorrections: generated.formatCorrections,
    samples: scoredDrafts.map((sample, index) => ({ ...sample, ...rewards[index], advantage: advantages[index] })),
  };
}

export function toLoggedGroup({ prompt, rounds, samples }: RolloutGroup): LoggedGroup {
  const loggedSamples = samples.map(({ trace, ...sample }) => ({ ...sample, tokens: trace.trained.length }));
  return { version: 1, prompt, rounds, samples: loggedSamples };
}

/** Version 1 of the reward uses answers as they were decoded. */
export function normalizeDrafts(drafts: Rollout[], { version }: Pick<RewardSettings, "version">): Rollout[] {
  return version === 1 ? drafts : drafts.map(normalizeDraft);
}

/** Scores the answers of well-formed drafts. A malformed draft's score is undefined. */
export async function scoreDrafts(
  scorer: Scorer,
  prompt: Prompt,
  drafts: readonly Pick<Rollout, "answer" | "problem">[],
  signal?: AbortSignal,
): Promise<(number | undefined)[]> {
  const wellFormedDrafts = drafts.filter(({ problem }) => !problem);
  const scores = await scorer.score(
    wellFormedDrafts.map(({ answer }) => ({ prompt, answer })),
    signal,
  );
  return drafts.map((draft) => scores[wellFormedDrafts.indexOf(draft)]);
}
