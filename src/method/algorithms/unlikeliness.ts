import type { Method } from "../group.ts";

const RANK_PENALTY = 0.25;

/**
 * He et al. 2025: the likelier a sample, the more its reward is reduced. Their q · (1 − 0.25 · rank / n) would favour the
 * likeliest where q < 0, so the penalty is a fraction of |q|.
 */
export const unlikeliness: Method = {
  branches: false,
  reward({ samples }) {
    const leastLikelyFirst = samples.toSorted((a, b) => a.logprob - b.logprob);
    return samples.map((sample) => {
      const penaltyFraction = (RANK_PENALTY * leastLikelyFirst.indexOf(sample)) / samples.length;
      return sample.quality - penaltyFraction * Math.abs(sample.quality);
    });
  },
};
