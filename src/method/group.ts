// What every method shares: malformed and unscored samples, and the step from rewards to advantages.
import { findMin, mean, standardDeviation } from "../util/numbers.ts";
import type { Draft } from "./format.ts";
import type { Prompt } from "./prompt.ts";

/** A well-formed sample with its score. */
export interface ScoredDraft extends Draft {
  /** q, calibrated so that the starting model's median is 10, the default threshold. */
  quality: number;
  /** The mean over its sampled tokens. */
  logprob: number;
}

export interface Group {
  prompt: Prompt;
  samples: readonly ScoredDraft[];
  /** The prompt's malformed samples. */
  broken: readonly Draft[];
}

export interface Reward {
  reward: number;
  /** d, where the method has one. */
  diversity?: number;
  /** The kind of degeneration, such as "loop", for which d is 0. */
  junk?: string;
}

/** One reward for each of `group.samples`. */
export type GroupReward = (group: Group) => (number | Reward)[] | Promise<(number | Reward)[]>;

export interface Method {
  reward: GroupReward;
  /** Whether rollouts branch inside the plan. */
  branches: boolean;
  /** Whether advantages are divided by the rewards' standard deviation. Default true. */
  scalesAdvantages?: boolean;
}

/** "paper" is the published reward exactly. docs/methods.md lists how "default" differs. */
export type Preset = "default" | "paper";

/** The reward of each sample, or undefined for one whose scoring failed. */
export async function computeGroupRewards(
  prompt: Prompt,
  drafts: readonly (Draft & { quality?: number; logprob: number })[],
  reward: GroupReward,
  preset: Preset,
): Promise<(Reward | undefined)[]> {
  const samples = drafts.filter((draft): draft is ScoredDraft => !draft.problem && draft.quality !== undefined);
  const broken = drafts.filter(({ problem }) => problem);
  const results = samples.length > 0 ? await reward({ prompt, samples, broken }) : [];
  const rewards = Array.from(results ?? [], (value) => (typeof value === "number" ? { reward: value } : value));
  if (rewards.length !== samples.length || !rewards.every((value) => Number.isFinite(value?.reward))) {
    throw new Error("A group reward must return one finite number for each sample");
  }
  // The paper gives a malformed sample −50, which shrinks the others' advantages about fourfold. The default is one
  // calibrated standard deviation, 5, below the group's lowest reward.
  const lowest = rewards.length > 0 ? findMin(rewards.map((value) => value.reward)) : 0;
  const penalty = { reward: preset === "paper" ? -50 : lowest - 5 };
  return drafts.map((draft) => (draft.problem ? penalty : rewards[samples.indexOf(draft as ScoredDraft)]));
}

/** A = (r − mean) / (s + 1e-6). Equal rewards and a group of one give exactly 0. */
export function advantagesOf(rewards: readonly (number | undefined)[], isScaled = true): (number | undefined)[] {
  const validRewards = rewards.filter((reward) => reward !== undefined);
  const allEqual = validRewards.every((reward) => reward === validRewards[0]);
  const meanReward = mean(validRewards);
  const divisor = isScaled ? standardDeviation(validRewards) + 1e-6 : 1;
  return rewards.map((reward) => (reward === undefined ? undefined : allEqual ? 0 : (reward - meanReward) / divisor));
}

/** Qualities shifted up to 0 if any is negative, so that a factor below 1 is never a gain. */
export function getNonNegativeQualities({ samples }: Group): number[] {
  const shift = Math.max(0, -findMin(samples.map(({ quality }) => quality)));
  return samples.map(({ quality }) => quality + shift);
}
