import type { Method } from "../group.ts";
import { diversityReward, type RewardSettings } from "../reward.ts";

/** Branching inside the plan, and a reward for what each draft adds to its group: in words and, given `semantic`, in meaning. */
export function createDpwriter(
  settings: RewardSettings,
  semantic?: { weight: number; embed(texts: string[]): Promise<Float32Array[]> },
): Method {
  return {
    branches: true,
    async reward(group) {
      const answers = group.samples.map(({ answer }) => answer);
      const semanticInputs = semantic && { weight: semantic.weight, vectors: await semantic.embed(answers) };
      return diversityReward(group, settings, semanticInputs);
    },
  };
}
